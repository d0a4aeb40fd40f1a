"""What a job needs on Modal, worked out here: its image, the files that go along, and its deadline."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import structs

from engines import catalog
from engines.deployment.layout import copies_of_weights, has_router
from engines.launchers import launcher_for
from engines.launchers.managed import START_TIMEOUT_S
from engines.settings import draft_model
from engines.spec import Engine, EngineError
from harness.backends.modal.client import LONGEST_S
from harness.backends.modal.image import PLAIN_BASE, Recipe
from harness.backends.modal.placement import GPU_TYPES, Placement
from harness.host import hub
from harness.host.model_size import weight_bytes
from harness.job.spec import Job, workload_of
from harness.search.capacity import MAX_PROBES
from harness.search.sweep import DEFAULT_RATES, SWEEP_POINTS
from harness.suite.loads import DEFAULT_DURATION_S, Step, least_seconds, to_load
from reports.store.records import ModelFacts
from workloads.definition import BatchData, Definition, SyntheticData

DOWNLOAD_S = 1800
AROUND_A_CELL_S = 900  # the warm-up, and the drain after the window
UNTIMED_CELL_S = 3600  # a count of requests takes as long as the engine needs
BESIDE_A_TOKENIZER = ("tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json")
MOST_CELLS = {"sweep": 2 + SWEEP_POINTS, "capacity": 1 + MAX_PROBES}


def check_jobs(jobs: Sequence[Job], placement: Placement) -> None:
    if placement.nnodes > 1:
        raise EngineError(
            "A job runs in one container, beside its load generator, so a run takes NNODES=1. "
            "Start an engine on several nodes with `harness serve --on modal`, and measure it with --url."
        )
    for job in jobs:
        check_engine(job.engine, placement)


def check_engine(engine: Engine, placement: Placement) -> None:
    if not launcher_for(engine).managed:
        raise EngineError(f"{engine.label} is already running, so it cannot be started on Modal. Drop --on modal.")
    recipe_for(engine)
    if (needed := launcher_for(engine).gpus_needed()) > placement.n_gpu * placement.nnodes:
        raise EngineError(f"{engine.label} needs {needed} GPUs, and would have {placement}. Raise N_GPU.")


def check_fit(engine: Engine, model: ModelFacts, placement: Placement) -> None:
    needed = weight_bytes(model, engine.settings)
    gpus = max(1, launcher_for(engine).gpus_needed() // copies_of_weights(engine))
    gib = gpus * GPU_TYPES[placement.gpu_type]
    if needed and needed > gib * 2**30:
        raise EngineError(
            f"The weights of {engine.model} take {needed / 2**30:.0f} GiB, and {gpus} x {placement.gpu_type} is sure "
            f"of only {gib}. Choose a larger GPU_TYPE, or raise N_GPU and tensor_parallel."
        )


def preview(jobs: Sequence[Job], placement: Placement) -> str:
    deadlines = [deadline_s(job) for job in jobs]
    gpu_hours = math.ceil(sum(deadlines) * placement.n_gpu / 360) / 10
    containers = f"{len(jobs)} container{'' if len(jobs) == 1 else 's'} of {placement}"
    lines = [f"On Modal: {containers}. At most {gpu_hours:.1f} GPU-hours, if every job runs into its deadline:"]
    for job, seconds in zip(jobs, deadlines, strict=True):
        which = f"{job.engine.label}, repeat {','.join(str(repeat + 1) for repeat in job.repeats)}"
        lines.append(f"  {which}: {math.ceil(seconds / 60)} min in {recipe_for(job.engine).base}")
    if LONGEST_S in deadlines:
        lines.append("Modal stops a container after 24 hours. If that cuts a job short, go on with --resume.")
    return "\n".join(lines)


def deadline_s(job: Job) -> int:
    cells = [seconds for data, _, step in job.tasks() for seconds in _cell_seconds(job, data, step)]
    cells *= len(job.repeats)
    starts = len(cells) if job.restarts_each_cell else 1
    total = DOWNLOAD_S + starts * START_TIMEOUT_S + sum(cells) + len(cells) * AROUND_A_CELL_S
    return min(math.ceil(total), LONGEST_S)


def _cell_seconds(job: Job, data: Definition, step: Step) -> list[float]:
    """The time allowed for each cell that the step can come to."""
    # Sessions warm up for their think time, and the load is held for as long again. A file's turns are not known here.
    pauses = 2 * max(
        p.think.quantile(0.75) * (p.turns.max if isinstance(p, SyntheticData) else p.turns or 10)
        if not isinstance(p, BatchData) and p.think
        else 0
        for p in data.parts
    )
    if step.is_search:
        seconds = pauses + (UNTIMED_CELL_S if step.requests else step.duration or DEFAULT_DURATION_S)
        return [seconds] * MOST_CELLS.get(step.rate_type, len(DEFAULT_RATES))
    if step.rate_type == "replay" and not step.duration:
        trace = workload_of(data, hub.find_tokenizer(job.tokenizer, job.engine.model), job.context, job.data_api)
        return [(trace.trace_seconds or 0) / (step.replay_speed or 1)]
    return [pauses + (least_seconds(to_load(step)) or UNTIMED_CELL_S)]


def in_container(engine: Engine) -> Engine:
    """There the engine is a local process, found in its image: an environment on this machine means nothing."""
    settings = {key: value for key, value in engine.settings.items() if key not in ("venv", "router_venv")}
    return structs.replace(engine, on="local", settings=settings)


def recipe_for(engine: Engine, other_files: Iterable[str] = ()) -> Recipe:
    adapter = catalog.adapter_for(engine)
    # Our own images are in no registry, so their contents are put together there.
    bases = {"llmeng": PLAIN_BASE, "vllm-threaded": catalog.built_in()["vllm"].image}
    base = engine.settings.get("image") or bases.get(engine.name, adapter.image)
    if base is None:
        raise EngineError(f"{engine.label} has no published image. Name one with --set {engine.name}.image=NAME.")
    models = [] if adapter.generic else [engine.model, draft_model(engine) or ""]
    names = [*other_files, *models, engine.settings.get("gguf", "")]
    extras = {"llmeng": engine.name == "llmeng", "routers": has_router(engine)}
    return Recipe(base, extras=tuple(name for name, needed in extras.items() if needed), files=_mirrored(names))


def files_of(job: Job) -> list[str]:
    """What the job's data and tokenizer may name on this machine."""
    names = [file for data in job.data for file in data.files]
    if source := job.tokenizer or job.engine.model:
        file = Path(source) if source.endswith(".json") else Path(source, "tokenizer.json")
        names += [str(path) for path in (file, *map(file.with_name, BESIDE_A_TOKENIZER))]
    return names


def _mirrored(names: Iterable[str]) -> dict[str, Path]:
    """Each file keeps its path, since a cell is known by the names of its model and data."""
    files = {}
    for name in filter(None, names):
        if os.path.exists(local := Path(name).expanduser()):  # noqa: PTH110 - Path.exists raises on a long name
            there = f"/root{name[1:]}" if name.startswith("~/") else os.path.normpath(local.absolute())
            files[there] = local
    return {there: local for there, local in files.items() if not any(str(up) in files for up in Path(there).parents)}
