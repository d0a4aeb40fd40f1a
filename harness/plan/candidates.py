"""Decides which engines take part, and gives each its GPUs."""

from collections import Counter
from dataclasses import dataclass

from msgspec import json, structs

from engines.launchers import launcher_for
from engines.settings import LAYOUT_AXES
from engines.spec import Engine, EngineError, Refusal, ServerFacts
from harness.backends.spec import Backend
from harness.errors import InputError
from harness.plan import preflight
from harness.plan.api_keys import check_keys_are_set
from harness.plan.grid import engines_of, expand_engines
from harness.suite.spec import Entry
from reports.store.records import Skipped

IMAGINED_GPUS = list(range(64))  # with these, a dry run on a machine without GPUs can show an engine that needs them


@dataclass(frozen=True)
class Candidate:
    """An engine that takes part in the run."""

    engine: Engine
    gpus: int | None  # how many it uses; None if the harness cannot know
    version: str | None = None
    facts: ServerFacts | None = None  # of a server that is already running


class UnavailableError(InputError):
    def __init__(self, label: str, reason: str, remedy: str) -> None:
        super().__init__(f"{label} cannot run: {reason.rstrip('.')}. {remedy}".strip())
        self.skipped = Skipped(label, reason, remedy)


def choose_engines(backend: Backend) -> tuple[list[Candidate], list[Skipped]]:
    """An engine asked for by name must be able to run. One that came with "all" is listed if it cannot.

    So is a layout that does not fit, as long as another layout of its engine does.
    """
    engines = expand_engines(backend)
    if not backend.dry_run:
        check_keys_are_set([engine for engine, _ in engines], backend.suite.api_key_env)
    asked = preflight.sample([engine for engine, _ in engines])
    candidates: list[Candidate] = []
    skipped: list[Skipped] = []
    misfits: list[tuple[Engine, UnavailableError]] = []
    for index, (engine, optional) in enumerate(engines):
        try:
            candidates.append(admit(engine, backend, backend.dry_run and not optional, ask=index in asked))
        except UnavailableError as error:
            if not optional:
                if not layout_is_at_fault(engine, backend):
                    raise
                misfits.append((engine, error))
            skipped.append(error.skipped)
    for engine, refusal in misfits:
        if not any(is_other_layout(engine, each.engine) for each in candidates):
            raise refusal
    skipped = list(dict.fromkeys(skipped))
    if not candidates and backend.dry_run:
        candidates = [admit(engine, backend, True) for engine in engines_of(Entry(engine="llmeng"), backend)]
    if not candidates:
        reasons = "".join(f"\n  {each.engine}: {each.reason.rstrip('.')}. {each.remedy}" for each in skipped)
        raise InputError(f"No engine can run here. Install one, or measure a running server with --url.{reasons}")
    return distinct(candidates), skipped


def layout_is_at_fault(engine: Engine, backend: Backend) -> bool:
    """It is installed, with all that it needs, and would run as one plain server."""
    plain = structs.replace(engine, settings={k: v for k, v in engine.settings.items() if k not in LAYOUT_AXES})
    if plain == engine or backend.availability(engine, backend.dry_run).reason:
        return False
    try:
        return bool(admit(plain, backend, backend.dry_run, ask=False))
    except UnavailableError:
        return False


def is_other_layout(engine: Engine, other: Engine) -> bool:
    same = (engine.name, engine.command, engine.model) == (other.name, other.command, other.model)
    return same and any(engine.settings.get(key) != other.settings.get(key) for key in LAYOUT_AXES)


def admit(engine: Engine, backend: Backend, assume_installed: bool, ask: bool = True) -> Candidate:
    """Raises UnavailableError for an engine that cannot run there. With `ask`, the engine itself has a say."""
    found = backend.availability(engine, assume_installed)
    if found.reason:
        raise UnavailableError(engine.label, found.reason, found.remedy)
    try:
        return Candidate(*with_gpus(engine, backend, backend.gpus, ask), found.version)
    except UnavailableError:
        if backend.gpus or not assume_installed:
            raise
    return Candidate(*with_gpus(structs.replace(engine, device="cuda"), backend, IMAGINED_GPUS, ask))


def with_gpus(engine: Engine, backend: Backend, pool: list[int], ask: bool) -> tuple[Engine, int | None]:
    """The engine on the first GPUs that it needs, once its settings have been checked; and how many it uses."""
    launcher = launcher_for(engine)
    try:
        if launcher.takes_all_gpus:
            needed, known = backend.gpus_of_a_command()
        else:
            needed, known = launcher.gpus_needed() if pool else 0, launcher.managed
        if needed > len(pool):
            raise Refusal(
                engine.label, f"needs {needed} GPUs and has {len(pool)}", "Choose a smaller layout, or give it more."
            )
        engine = structs.replace(engine, gpu_ids=tuple(pool[:needed]))
        launcher_for(engine).check()
    except Refusal as error:
        raise UnavailableError(engine.label, f"it {error.reason}", error.remedy) from None
    except EngineError as error:
        raise UnavailableError(engine.label, str(error), "") from None
    if ask and launcher.known_engine and (refused := preflight.refusal(engine)):
        reason, _, remedy = refused.partition("; ")
        raise UnavailableError(engine.label, reason, remedy and f"{remedy[0].upper()}{remedy[1:]}.")
    return engine, needed if known else None


def distinct(candidates: list[Candidate]) -> list[Candidate]:
    kept = list({json.encode(each.engine, order="sorted", enc_hook=repr): each for each in candidates}.values())
    for (label, _), count in Counter((each.engine.label, each.engine.model) for each in kept).items():
        if count > 1:
            raise InputError(f"Two engines are called {label!r}. Give each a 'label', or use --url NAME=URL.")
    return kept
