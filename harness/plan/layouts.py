"""Where a run tries several layouts of an engine, leaves out those that cannot work, each with its reason."""

from collections.abc import Collection, Mapping, Sequence

from engines.deployment.layout import has_router
from engines.launchers import launcher_for
from engines.spec import Engine, EngineError, Refusal
from harness.backends.spec import Backend
from harness.errors import InputError
from harness.plan.candidates import Candidate, UnavailableError, is_other_layout, with_gpus
from harness.plan.demand import with_demand
from harness.plan.models import ModelInfo
from harness.suite.loads import Step
from harness.suite.spec import Suite
from reports.store.records import Skipped


def fitting(
    candidates: list[Candidate], steps: Sequence[Step], models: Mapping[str, ModelInfo], backend: Backend
) -> tuple[list[Candidate], list[Skipped]]:
    """Those that can serve their model. If none of an engine's layouts can, all stay, for the plan to refuse."""
    rivals = [each for each in candidates if any(is_other_layout(each.engine, other.engine) for other in candidates)]
    misfits = {id(each): misfit(each.engine, steps, models[each.engine.model], backend) for each in rivals}
    sound = [each.engine for each in rivals if not misfits[id(each)]]
    left_out = {
        id(each): reason
        for each in rivals
        if (reason := misfits[id(each)]) and any(is_other_layout(each.engine, other) for other in sound)
    }
    return [each for each in candidates if id(each) not in left_out], list(left_out.values())


def misfit(engine: Engine, steps: Sequence[Step], model: ModelInfo, backend: Backend) -> Skipped | None:
    """Why it cannot run with this model on these GPUs."""
    try:
        engine, _ = with_gpus(engine, backend, backend.gpus, ask=False)
        engine = with_demand(engine, steps, model, backend.suite)
        launcher_for(engine).check()
        backend.check_fit(engine, model.facts)
    except UnavailableError as error:
        return error.skipped
    except Refusal as error:
        return Skipped(engine.label, f"it {error.reason}", error.remedy)
    except (InputError, EngineError) as error:
        return Skipped(engine.label, str(error), "")
    return None


def check_router(engine: Engine, backend: Backend) -> None:
    """Which router it needs can depend on its data, which was not known when it was admitted."""
    if not has_router(engine):
        return
    launcher_for(engine).check()
    if (found := backend.availability(engine, backend.dry_run)).reason:
        raise UnavailableError(engine.label, found.reason, found.remedy)


def check_price(suite: Suite, sizes: Collection[int | None]) -> None:
    """`sizes` are the counts of GPUs that will be priced, with None for one that is not known."""
    if suite.price_per_hour and len(set(sizes) - {None}) > 1:
        raise InputError(
            "--price-per-hour is one price, and these engines use different numbers of GPUs. "
            "Give --price-per-gpu-hour instead."
        )
    if suite.price_per_gpu_hour and suite.price_per_hour:
        raise InputError("Give --price-per-gpu-hour or --price-per-hour, and not both.")
    if suite.price_per_gpu_hour and not any(sizes):
        raise InputError("--price-per-gpu-hour needs an engine with a known number of GPUs. Use --price-per-hour.")
