"""Sizes an engine's context and batch limits for its loads, so that the harness's defaults do not limit them."""

import math
from collections.abc import Sequence

from msgspec import structs

from engines.adapters.parsers import formats_of
from engines.deployment.layout import copies_of_weights
from engines.launchers import launcher_for
from engines.settings import open_ended_running
from engines.spec import Dialect, Engine
from harness.backends import backend_for
from harness.job.budget import IMAGE_TOKENS
from harness.loadgen.protocols import forms_of
from harness.plan.models import ModelInfo
from harness.suite.loads import Step, to_load
from harness.suite.spec import Suite
from reports.store.records import ModelFacts
from workloads.request import PromptKind
from workloads.tokenizer.template import template_source
from workloads.workload import Workload

OPEN_SECONDS = 10  # at a high rate, there is room for all the requests that arrive in this time
MOST_OWN_DEFAULT = 4096  # no engine takes a larger batch unasked
MEMORY_SHARE = {"cpu": 0.25, "cuda": 0.8}  # for the weights and the KV cache; on a CPU, what llmeng takes


def with_demand(engine: Engine, steps: Sequence[Step], model: ModelInfo, suite: Suite) -> Engine:
    room = cache_room(engine, model.facts, backend_for(suite, dry_run=True).memory_bytes(engine))
    # Engines set memory aside for every place in a batch, so a huge burst gets no more places than could be filled.
    shortest = min((workload.mean_input for workload in model.workloads), default=0)
    fillable = max(MOST_OWN_DEFAULT, int(room / shortest)) if room and shortest else math.inf
    engine = structs.replace(
        engine,
        context=max((with_image_room(workload, model) for workload in model.workloads), default=None),
        batch=max((workload.batch for workload in model.workloads), default=1),
        images=max((workload.images for workload in model.workloads), default=0),
        cache_room=room,
        model_context=model.facts.context,
        model_type=model.facts.model_type,
        model_quantization=model.facts.quantization,
        model_is_recurrent=bool(model.facts.recurrent),
        model_is_dense=bool(model.facts.parameters and not model.facts.experts),
        prompt_form=prompt_form(engine, model),
        has_strict_tools=any(workload.has_strict_tools for workload in model.workloads),
    )
    peaks = (min(peak_of(step, open_ended_running(engine)), step.concurrency or fillable) for step in steps)
    width = max((workload.width for workload in model.workloads), default=1)
    sessions = max(peaks, default=0)
    engine = structs.replace(with_parsers(engine, model), peak=int(max(sessions, min(width * sessions, fillable))))
    if (launcher := launcher_for(engine)).known_engine:
        launcher.check()  # again, since an adapter may refuse a setting only for this model
    return engine


def with_parsers(engine: Engine, model: ModelInfo) -> Engine:
    if not (workload := next((each for each in model.workloads if each.has_schemas), None)):
        return engine
    template = template_source(workload.tokenizer) if workload.tokenizer else ""
    tool_format, reasoning_format = formats_of(model.facts.model_type, template)
    return structs.replace(engine, tool_format=tool_format, reasoning_format=reasoning_format)


def prompt_form(engine: Engine, model: ModelInfo) -> PromptKind:
    takers = [forms_of(engine.api), (launcher_for(engine).dialect or Dialect()).forms]
    takers += [workload.forms for workload in model.workloads]
    return next((form for form in Dialect().forms if all(form in forms for forms in takers)), "chat")


def with_image_room(workload: Workload, model: ModelInfo) -> int:
    """Its longest request, with an allowance for the images, which only the engine can count."""
    wanted = workload.longest + workload.images * IMAGE_TOKENS
    return max(min(wanted, model.context or wanted), workload.longest)


def peak_of(step: Step, open_ended: int) -> int:
    """The most requests that a step has open at once. In an open loop that depends on the engine, so it is a bound."""
    if step.is_search or step.rate_type == "replay":
        return max(open_ended, step.requests or 0)
    load = to_load(step)
    if not load.rate:
        return load.at_once
    arrivals = load.requests or 2 * load.rate * (load.duration_s or 0)  # random arrivals can exceed their mean
    return math.ceil(min(load.warmup + arrivals, max(open_ended, load.rate * OPEN_SECONDS)))


def cache_room(engine: Engine, model: ModelFacts, memory_bytes: int | None) -> int | None:
    """How many tokens of KV cache fit beside the weights; None where a size is not known."""
    if not (memory_bytes and model.parameters and model.kv_values_per_token and model.quantization in (None, "none")):
        return None
    dtype = engine.settings.get("dtype", "float32" if engine.device == "cpu" else "auto")
    values = MEMORY_SHARE[engine.device] * memory_bytes / (4 if dtype == "float32" else 2)
    return max(0, int((values / copies_of_weights(engine) - model.parameters) / model.kv_values_per_token))
