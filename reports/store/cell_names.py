"""A cell's and a load's name in text."""

from collections.abc import Sequence
from typing import Protocol

from reports.grouping import group_by
from reports.store.records import Cell, Unit


class Paced(Protocol):
    """A cell, or a load that is still only planned."""

    @property
    def rate_type(self) -> str: ...
    @property
    def rate(self) -> float | None: ...
    @property
    def concurrency(self) -> int | None: ...
    @property
    def replay_speed(self) -> float | None: ...


def describe_load(cell: Cell) -> str:
    size = f"{cell.duration_s:g} s" if cell.duration_s else f"{cell.planned_requests} {cell.unit}"
    return ", ".join([describe_pace(cell, cell.unit), *load_details(cell), *([size] if cell.named_by_size else [])])


def tell_sizes_apart(cells: Sequence[Cell]) -> None:
    """Where two loads of a workload would have one name, all loads of that name get their size added."""
    for cell in cells:
        cell.named_by_size = False
    for namesakes in group_by(cells, describe_load).values():
        sizes = {(cell.model, cell.data, cell.planned_requests, cell.duration_s) for cell in namesakes}
        if len(sizes) > len({(cell.model, cell.data) for cell in namesakes}):
            for cell in namesakes:
                cell.named_by_size = bool(cell.planned_requests or cell.duration_s)


def load_details(cell: Cell) -> list[str]:
    """What tells the load from others at the same pace."""
    details = {"burstiness": None if cell.burstiness == 1 else cell.burstiness, "warm-up": cell.warmup}
    return [f"{name} {value:g}" for name, value in (details | cell.sampling).items() if value is not None]


def describe_pace(load: Paced, unit: Unit) -> str:
    if load.rate:
        return f"{load.rate_type} {load.rate:g} {'req' if unit == 'requests' else unit}/s"
    if load.concurrency and load.rate_type != "synchronous":
        return f"{load.rate_type} x{load.concurrency}" + (" sessions" if unit == "sessions" else "")
    return f"replay x{load.replay_speed:g}" if load.replay_speed not in (None, 1) else load.rate_type


def describe_cell(cell: Cell, with_model: bool = False) -> str:
    return ", ".join([cell.label, *([cell.model] if with_model else []), cell.data, describe_load(cell)])
