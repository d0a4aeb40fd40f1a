"""The settings that each engine may take: its adapter's axes, with the user's laid over them."""

import json
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from typing import Any

from msgspec import structs

from engines import catalog, redact
from engines.adapters import axes as built_in
from engines.launchers import launcher_for
from engines.launchers.managed import ManagedLauncher
from engines.redact_allowlist import is_credential
from engines.settings import COMMON, GPU_FACTORS, LAYOUT, LAYOUT_AXES, PASSED
from engines.spec import Axis, Conditions, Engine, EngineError
from harness.errors import InputError
from harness.host.machine import this_machine
from harness.job.spec import Job
from harness.loadgen.limits import usable_cores
from harness.plan.grid import spelled
from harness.plan.layouts import check_price, check_router, misfit
from harness.plan.planner import Plan
from harness.studies.study import entry_of
from harness.studies.tune.search import Grid, Point
from harness.suite.spec import Entry, Suite
from harness.suite.validate import nearest
from reports.analysis.objective import direction
from reports.metrics.slo import parse_slo
from reports.store.records import Skipped
from reports.store.study_folder import Attempt

MOST_AXES = 16
MOST_VALUES = 64
MOST_LAYOUTS = 1024
_PLAIN = re.compile(r"[A-Za-z_-]{0,24}\d{0,2}|-?\d{1,9}(\.\d{1,6})?")
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)\}")


@dataclass(frozen=True)
class Space:
    engine: Engine  # at its defaults; a command still has its placeholders
    axes: tuple[Axis, ...]
    left_out: tuple[str, ...] = ()  # why some of the user's values are not among them
    misfits: dict[Point, Skipped] = field(default_factory=dict)  # by their place on the layout's axes

    def choices(self, axis: Axis) -> tuple[Any, ...]:
        """The default comes first. For a placeholder that is its first value, and else None, which sets nothing."""
        return axis.values if _fills(self.engine, axis.key) else (None, *axis.values)

    @property
    def grid(self) -> Grid:
        advice = tuple(
            self.choices(axis).index(axis.advised) if axis.advised in axis.values else 0 for axis in self.axes
        )
        ranks = tuple(_ranks(self.choices(axis), axis.default) for axis in self.axes)
        return Grid(ranks, advice, self.layout_axes, frozenset(self.misfits))

    @property
    def layout_axes(self) -> tuple[int, ...]:
        return tuple(n for n, axis in enumerate(self.axes) if is_layout_axis(self.engine.command, axis.key))

    @property
    def unfilled(self) -> list[str]:
        """What looks like a placeholder in its command, but has no axis. The server may want those braces."""
        return [key for key in _placeholders(self.engine) if all(key != axis.key for axis in self.axes)]

    def values(self, point: Point) -> dict[str, Any]:
        chosen = {axis.key: self.choices(axis)[index] for axis, index in zip(self.axes, point, strict=True)}
        return {key: value for key, value in chosen.items() if value is not None}

    def entry(self, point: Point, label: str, suite: Suite) -> Entry:
        """The engine with these values, as a suite lists it."""
        return entry_of(_with_values(self.engine, self.values(point)), label, suite)

    def attempt(self, point: Point) -> Attempt:
        shown = {key: self.shown(key, value) for key, value in self.values(point).items()}
        return Attempt(label=self.engine.label, model=self.engine.model, point=point, settings=shown)

    def hidden(self, key: str, value: Any) -> list[str]:
        """What results must not show of this value."""
        before, after = (
            redact.hidden_values(engine.command, engine.settings, engine.model)
            for engine in (self.engine, _with_values(self.engine, {key: value}))
        )
        return [each for each in after if each not in before]

    def shown(self, key: str, value: Any) -> Any:
        """Besides the values that any command may show, a placeholder shows plain words and numbers."""
        if not _fills(self.engine, key):
            return redact.redact_settings({key: value})[key]
        words = pairwise(("", *shlex.split(self.engine.command or "")))
        names = [
            key,
            *(
                name
                for pair in words
                if f"{{{key}}}" in pair[1]
                for name in pair
                if name.startswith("-") or name is pair[1]
            ),
        ]
        plain = _PLAIN.fullmatch(str(value)) and not any(map(is_credential, names))
        in_clear = not any(f"{{{key}}}" in each for each in redact.hidden_values(self.engine.command, {}))
        return value if plain or (in_clear and not self.hidden(key, value)) else redact.MASK

    def shown_entry(self, point: Point, label: str, suite: Suite) -> Entry:
        """`entry` without what may be secret."""
        entry, engine = self.entry(point, label, suite), self.engine
        if entry.command and engine.command:
            masked = structs.replace(engine, command=redact.redact_command(engine.command, engine.model))
            both = (
                redact.redact_command(entry.command, engine.model),
                _with_values(masked, self.attempt(point).settings).command or "",
            )
            entry = structs.replace(entry, command=min(both, key=lambda command: command.count(redact.MASK)))
        return structs.replace(entry, settings=redact.redact_settings(entry.settings))

    def secrets(self) -> list[str]:
        found = []
        for axis in self.axes:
            for value in axis.values:
                if self.shown(axis.key, value) != value:
                    found += [str(value)] if _fills(self.engine, axis.key) else self.hidden(axis.key, value)
        return found


def parse_space(texts: Sequence[str]) -> dict[str, Any]:
    """The values of --space, as the suite's key `space` holds them. A key that comes twice gets both lists."""
    space: dict[str, list[str]] = {}
    for text in texts:
        name, equals, values = text.partition("=")
        if not equals or not name.strip().rpartition(".")[2] or not values.strip():
            raise InputError(f"--space {name!r} needs a setting and its values, as in --space max_running=64,128,256.")
        space.setdefault(name.strip(), []).extend(value.strip() for value in values.split(","))
    return space


def spaces_of(plan: Plan, objective: str) -> list[Space]:
    jobs = list({(job.engine.label, job.engine.model): job for job in plan.jobs}.values())
    asked: list[dict[str, list[Any]]] = [{} for _ in jobs]
    for name in sorted(plan.suite.space, key=lambda name: "." in name):  # an engine's own axis replaces a shared one
        values = plan.suite.space[name]
        for index in _takers(name, [job.engine for job in jobs]):
            asked[index][name.rpartition(".")[2]] = values if isinstance(values, list) else [values]
    spaces = [_space(job, own, _conditions(job, plan, objective)) for job, own in zip(jobs, asked, strict=True)]
    spaces = [replace(space, misfits=_misfits(space, job, plan)) for space, job in zip(spaces, jobs, strict=True)]
    if not any(space.grid.size > 1 for space in spaces):
        reasons = "".join(f" {reason}" for space in spaces for reason in space.left_out)
        reasons += "".join(f" {e.engine}: {e.reason}." for space in spaces for e in [*space.misfits.values()][:3])
        raise InputError(
            f"There is nothing to tune.{reasons} Give an axis of two or more values, as in --space max_running=64,128. "
            "For a --command, put {KEY} in it and give --space KEY=A,B,C."
        )
    return spaces


def _takers(name: str, engines: list[Engine]) -> list[int]:
    """The engines that the axis [ENGINE.]KEY applies to."""
    owner, _, key = name.rpartition(".")
    names = [{engine.name, engine.label, engine.label.partition(" ")[0]} for engine in engines]
    named = [index for index, own in enumerate(names) if not owner or owner in own]
    if not named:
        hint = nearest(owner, set().union(*names))
        raise InputError(f"--space names {owner!r}, which is not in this run.{hint} Add it to --engine.")
    known = {index: _keys(engines[index]) for index in named}
    having = [index for index in named if key in known[index] or _fills(engines[index], key)]
    if key == "port":
        raise InputError("The harness chooses the port, so that is no axis. Leave --space port out.")
    if not having and all(engines[index].command for index in named):
        hint = nearest(key, (each for index in named for each in _placeholders(engines[index])))
        raise InputError(f"--space {name} has nothing to fill.{hint} Put {{{key}}} in the command.")
    if not having:
        hint = nearest(key, set().union(*known.values()))
        raise InputError(f"--space {name}: no such engine of this run has the setting {key!r}.{hint}")
    if not (free := [index for index in having if not _is_fixed(engines[index], key)]):
        raise InputError(f"--space {name} varies a setting that --set or the suite fixes. Leave one of the two out.")
    return free


def _is_fixed(engine: Engine, key: str) -> bool:
    return key in engine.settings and not _fills(engine, key) and (key, engine.settings[key]) != ("replicas", 1)


def is_layout_axis(command: str | None, key: str) -> bool:
    """A placeholder is the command's own affair, unless its name says how many GPUs the command needs."""
    return key in GPU_FACTORS or (key in LAYOUT_AXES and f"{{{key}}}" not in (command or ""))


def _keys(engine: Engine) -> set[str]:
    if engine.command:
        return {"args", "env", *LAYOUT, *GPU_FACTORS}
    return {*COMMON, *PASSED, *catalog.adapter_for(engine).settings}


def _fills(engine: Engine, key: str) -> bool:
    return key != "port" and f"{{{key}}}" in (engine.command or "")


def _placeholders(engine: Engine) -> list[str]:
    return [key for key in dict.fromkeys(_PLACEHOLDER.findall(engine.command or "")) if _fills(engine, key)]


def _conditions(job: Job, plan: Plan, objective: str) -> Conditions:
    engine, here = job.engine, plan.backend.is_this_machine
    recorded, memory = plan.run.suite.engine(engine.label, engine.model), plan.backend.memory_bytes(engine)
    names = [gpu.name for index, gpu in enumerate(this_machine().gpus) if index in engine.gpu_ids] if here else []
    return Conditions(
        version=(recorded and recorded.version) or catalog.adapter_for(engine).version,
        goal="throughput" if direction(objective) > 0 else "latency",
        slo=tuple(each.metric for each in parse_slo(plan.suite.slo)) if plan.suite.slo else (),
        gpu=next(iter(names), (plan.suite.gpu_type or "").upper()),
        gpu_bytes=memory // len(engine.gpu_ids) if memory and engine.gpu_ids else None,
        cores=usable_cores() if here else None,
    )


def _space(job: Job, asked: dict[str, list[Any]], conditions: Conditions) -> Space:
    engine = job.engine
    adapter = catalog.adapter_for(engine)
    declared = [] if adapter.generic else (adapter.axes or built_in.common)(engine, conditions)
    axes = {axis.key: axis for axis in declared if axis.key not in engine.settings}
    for key, values in asked.items():
        if not 0 < len(values) <= MOST_VALUES:
            raise InputError(f"--space {key} lists {len(values):,} values. Give 1 to {MOST_VALUES}.")
        typed = [_as_number(v) if _fills(engine, key) else catalog.parse_setting(key, v) for v in values]
        known = axes.get(key, Axis(key, ()))
        axes[key] = Axis(key, tuple({repr(value): value for value in typed}.values()), known.default, known.advised)
    if len(axes) > MOST_AXES:
        raise InputError(f"{engine.label} has {len(axes)} axes, and the limit is {MOST_AXES}. Fix some with --set.")
    kept, left_out = [], []
    for axis in axes.values():
        if not _fills(engine, axis.key):
            axis, refusals = _usable(engine, axis)
            left_out += refusals if axis.key in asked else []
        kept += [axis] if axis.values else []
    return Space(engine, tuple(kept), tuple(left_out))


def _misfits(space: Space, job: Job, plan: Plan) -> dict[Point, Skipped]:
    """The layouts that cannot run or are nothing new, which are found now so that they cost none of the budget."""
    axes, engine, found = [space.axes[index] for index in space.layout_axes], space.engine, {}
    if (count := math.prod(len(space.choices(axis)) for axis in axes)) > MOST_LAYOUTS:
        raise InputError(f"--space makes {count:,} layouts, and the limit is {MOST_LAYOUTS:,}. List fewer values.")
    labels: dict[str, str] = {}  # of the layouts that stay, by what they start
    sizes = set()
    for place in product(*(range(len(space.choices(axis))) for axis in axes)):
        chosen = {axis.key: space.choices(axis)[index] for axis, index in zip(axes, place, strict=True)}
        values = {key: value for key, value in chosen.items() if value is not None}
        label = " ".join([engine.label, *(f"{key}={spelled(value)}" for key, value in values.items())])
        laid_out = structs.replace(_with_values(engine, values), label=label)
        if any(place) and (reason := misfit(laid_out, job.steps, plan.models[engine.model], plan.backend)):
            found[place] = reason
        elif (twin := labels.setdefault(repr(_launch(laid_out)), label)) != label:
            found[place] = Skipped(label, f"it is the same as {twin}", "")
        else:
            check_router(laid_out, plan.backend)
            sizes.add(launcher_for(laid_out).gpus_needed() if engine.gpu_ids else 0)
    check_price(plan.suite, sizes)
    return found


def _usable(engine: Engine, axis: Axis) -> tuple[Axis, list[str]]:
    """Without the values that would waste a start: those that its adapter refuses, and those that change nothing."""
    unchanged, values, refusals, default = _launch(engine), [], [], axis.default
    for value in axis.values:
        try:
            same = _launch(_with_values(engine, {axis.key: value})) == unchanged
        except EngineError as error:
            refusals.append(redact.redact(str(error)))
            continue
        same &= axis.key not in ("colocate", "router_program")  # these count only together with another axis
        if same and _is_number(value):
            default = value
        values += [] if same else [value]
    return Axis(axis.key, tuple(values), default, axis.advised), refusals


def _launch(engine: Engine) -> object:
    launcher = launcher_for(engine)
    assert isinstance(launcher, ManagedLauncher)
    launcher.check()
    launches = (member.launch for member in launcher.planned())
    return [
        launcher.gpus_needed(),
        engine.settings.get("venv"),
        engine.settings.get("image"),
        *((e.commands, e.env, e.files) for e in launches),
    ]


def _with_values(engine: Engine, values: dict[str, Any]) -> Engine:
    filling = {key: value for key, value in values.items() if _fills(engine, key)}
    command = _joined(_filled(shlex.split(engine.command), filling)) if engine.command and filling else engine.command
    settings = engine.settings | {k: value for k, value in values.items() if k not in filling or k in GPU_FACTORS}
    return structs.replace(engine, command=command, settings=settings)


def _joined(words: Iterable[str]) -> str:
    """{port} needs no quotes, and with them the command would be hard to read inside another."""
    return " ".join(
        word if shlex.quote(bare := word.replace("{port}", "0")) == bare else shlex.quote(word) for word in words
    )


def _filled(words: list[str], values: dict[str, Any]) -> Iterator[str]:
    """A value stays within its word. A word that it leaves empty is dropped, so that a switch can be an axis."""
    for word in words:
        filled = word
        for key, value in values.items():
            filled = filled.replace(f"{{{key}}}", value if isinstance(value, str) else json.dumps(value))
        if filled or not word:
            yield filled


def _as_number(value: Any) -> Any:
    """A number where that is spelled the same, and else the text."""
    try:
        number = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
    return number if _is_number(number) and json.dumps(number) == value else "" if value is None else value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _ranks(choices: Sequence[Any], default: float | None) -> tuple[float | None, ...]:
    numbers = [default if value is None else value if _is_number(value) else None for value in choices]
    ordered = sorted({number for number in numbers if number is not None})
    return tuple(None if number is None else ordered.index(number) for number in numbers)
