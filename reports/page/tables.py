"""What the page's tables hold."""

from collections.abc import Callable, Sequence
from itertools import compress

from reports.analysis.comparability import is_rankable
from reports.grouping import group_by
from reports.results import CellResult, throughput
from reports.store.records import Server
from reports.text.columns import Column, columns
from reports.text.formatting import number

FIGURES = columns(
    *("requests_per_s", "output_tokens_per_s", "inputs_per_s"),
    *("ttft_ms.p50", "ttft_ms.p99", "tpot_ms.p50", "tpot_ms.p99", "e2e_ms.p50"),
    *("slo_attainment", "goodput_per_s", "valid_share"),
)
EFFICIENCY = columns(
    *("cost_per_million_output_tokens", "cost_per_million_input_tokens"),
    *("joules_per_output_token", "bandwidth_share", "compute_share"),
    *("acceptance_rate", "gpu_utilisation", "gpu_memory_bytes"),
)


def context(cells: Sequence[CellResult]) -> Callable[[str, str], list[str]]:
    """A function that keeps the model and the hardware only if they vary between cells; else the heading has them."""
    varies = len({cell.model for cell in cells}) > 1, len({cell.hardware for cell in cells}) > 1
    return lambda model, hardware: list(compress((model, hardware), varies))


def measured(offered: Sequence[Column], cells: Sequence[CellResult]) -> list[Column]:
    return [column for column in offered if any(column.value(cell) is not None for cell in cells)]


def describe(offered: Sequence[Column], cell: CellResult) -> str:
    return " · ".join(f"{each.heading} {number(each.value(cell))} {each.unit}" for each in measured(offered, [cell]))


def busiest(cells: Sequence[CellResult]) -> list[CellResult]:
    """For each engine and workload, the rankable cell with the most output. Idle hardware inflates the others' cost."""
    groups = group_by(filter(is_rankable, cells), lambda cell: (cell.model, cell.data, cell.hardware, cell.label))
    return [max(group, key=throughput) for group in groups.values()]


def in_reading_order(cells: Sequence[CellResult]) -> list[CellResult]:
    """Models and workloads as they were run; within each, from light load to heavy, with rivals side by side."""
    by_model = group_by(cells, lambda cell: cell.model).values()
    groups = [group for same_model in by_model for group in group_by(same_model, lambda cell: cell.data).values()]
    return [cell for group in groups for cell in sorted(group, key=_load_order)]


def engine_starts(cells: Sequence[CellResult]) -> list[tuple[CellResult, Server, list[float]]]:
    """One row for each engine as it was set up: a cell of it, its first server, and every start's cold-start time."""
    pairs = [(cell, repeat.server) for cell in cells for repeat in cell.repeats if repeat.server]
    setups = group_by(pairs, lambda pair: (pair[0].label, pair[0].model, pair[1].hardware, pair[1].version))
    return [
        (*same[0], sorted({s.start_id: s.cold_start_s for _, s in same if s.cold_start_s is not None}.values()))
        for same in setups.values()
    ]


def _load_order(cell: CellResult) -> tuple[bool, bool, str, float, int]:
    kind = cell.rate_type
    return kind != "synchronous", kind == "throughput", kind, cell.rate or 0, cell.concurrency or 0
