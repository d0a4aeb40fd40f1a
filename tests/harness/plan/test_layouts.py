import pytest

from harness.backends import local
from harness.errors import InputError
from harness.plan import planner
from harness.studies.tune.search import Result, next_point
from harness.studies.tune.setup import set_up
from harness.suite.flags import apply_flags
from harness.suite.spec import Suite
from reports.store.records import Gpu, Machine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def suite_of(*settings, **flags):
    return apply_flags(Suite(), {"models": MODEL, "engines": "vllm", "gpus": [0, 1, 2, 3]} | flags, settings)


def planned(*settings, **flags):
    return planner.make_plan(suite_of(*settings, **flags), "", dry_run=True)


def sizes(plan):
    return {job.engine.label: job.gpus for job in plan.jobs}


def test_layouts_that_need_more_gpus_are_left_out_with_the_reason():
    plan = planned("replicas=1", "replicas=4", "tensor_parallel=1", "tensor_parallel=2", price_per_gpu_hour=2)
    assert sorted(sizes(plan).values()) == [1, 2, 4]
    [skipped] = plan.run.skipped
    assert (skipped.engine, skipped.reason) == ("vllm replicas=4 tensor_parallel=2", "it needs 8 GPUs and has 4")
    assert [plan.run.hourly_price(gpus) for gpus in (1, 4, None)] == [2, 8, None]


def test_layouts_whose_gpus_cannot_hold_the_weights_are_left_out(monkeypatch):
    monkeypatch.setattr(local, "this_machine", lambda: Machine(gpus=[Gpu("small", 200 * 2**20)] * 4))
    plan = planned("replicas=2", "tensor_parallel=1", "tensor_parallel=2")
    assert sizes(plan) == {"vllm tensor_parallel=2": 4}
    assert "weights" in plan.run.skipped[0].reason


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        (["replicas=8"], {}, "needs 8 GPUs and has 4"),
        (["replicas=5", "replicas=8"], {}, "needs 5 GPUs"),
        (["replicas=1", "replicas=2", "args=--model=x"], {}, "cannot take --model"),
        ([], {"price_per_gpu_hour": 2, "price_per_hour": 2}, "not both"),
        ([], {"price_per_gpu_hour": 2, "gpus": []}, "known number of GPUs"),
    ],
)
def test_what_leaves_nothing_to_compare_is_refused(settings, flags, message):
    with pytest.raises(InputError, match=message):
        planned(*settings, **flags)


def test_a_tuning_spends_no_start_on_a_layout_that_does_not_fit():
    space = {"replicas": [2, 4], "tensor_parallel": [2, 4]}
    suite = suite_of(engines=[{"command": "serve {port}"}], space=space)
    setup = set_up(suite, "", dry_run=True)
    [space], results = setup.spaces, []
    while point := next_point(space.grid, results, seed=0):
        results.append(Result(point, 0.0, True))
    tried = [space.values(each.point) for each in results]
    assert len(tried) == setup.starts(space) == 6
    assert max(each.get("replicas", 1) * each.get("tensor_parallel", 1) for each in tried) == 4
    assert len(setup.plan.run.skipped) == 3


def layouts_tried(setup):
    """The count of GPUs that each start of the search gets, by its settings."""
    [space], results, found = setup.spaces, [], {}
    while point := next_point(space.grid, results, seed=0):
        results.append(Result(point, 0.0, True))
        plan = planner.make_plan(setup.suite([space.entry(point, "x", setup.asked)]), "", dry_run=True)
        found[" ".join(f"{key}={value}" for key, value in space.values(point).items())] = plan.jobs[0].gpus
    return found


def test_a_tuned_command_is_charged_only_for_the_gpus_of_its_layout():
    space = {"tensor_parallel": [1, 4], "replicas": [2]}
    suite = suite_of(engines=[{"command": "serve {port} -tp {tensor_parallel}"}], space=space, price_per_gpu_hour=2)
    assert layouts_tried(set_up(suite, "", dry_run=True)) == {
        "tensor_parallel=1": 1,
        "tensor_parallel=1 replicas=2": 2,
        "tensor_parallel=4": 4,
    }


def test_a_tuning_tries_each_distinct_layout_once():
    space = {"replicas": [2], "colocate": [True], "router": ["round_robin"]}
    setup = set_up(suite_of(engines=[{"command": "serve {port}"}], space=space), "", dry_run=True)
    assert layouts_tried(setup) == {"": 1, "router=round_robin": 1, "replicas=2": 2, "replicas=2 colocate=True": 1}


def test_a_tuning_does_not_give_layouts_of_unequal_size_one_price():
    with pytest.raises(InputError, match="Give --price-per-gpu-hour instead"):
        set_up(suite_of(space={"replicas": [2]}, price_per_hour=2), "", dry_run=True)
