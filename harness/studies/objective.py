"""Checks the metric by which a study compares its starts."""

from harness.errors import InputError
from harness.suite.apis import task_in
from harness.suite.loads import load_specs
from harness.suite.spec import Suite
from harness.suite.validate import nearest
from reports.analysis.objective import CAPACITY, OBJECTIVES
from reports.results import paths_for

COSTS = ("cost_per_million_output_tokens", "cost_per_million_input_tokens")


def check_objective(name: str, suite: Suite, noun: str) -> None:
    if name not in OBJECTIVES:
        raise InputError(
            f"There is no {noun} {name!r}.{nearest(name, OBJECTIVES)} "
            "Give a metric's path, such as output_tokens_per_s or ttft_ms.p99, or capacity."
        )
    lacking = {
        CAPACITY: all(load.rate_type[0] != CAPACITY for load in load_specs(suite)) and "--rate-type capacity",
        **dict.fromkeys(("goodput_per_s", "slo_attainment"), not suite.slo and "--slo"),
        **dict.fromkeys(COSTS, not (suite.price_per_hour or suite.price_per_gpu_hour) and "--price-per-hour"),
    }
    if paths_for(task_in(suite), [name]) != [name]:
        raise InputError(f"Embeddings and reranking have no {name}. Choose inputs_per_s, or e2e_ms.p50.")
    if flag := lacking.get(name):
        raise InputError(f"The {noun} {name} needs {flag}. Add that, or choose another.")
