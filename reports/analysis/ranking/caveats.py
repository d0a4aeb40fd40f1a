"""What a reader of a ranking must be told about the cells in it."""

from collections.abc import Sequence

from reports import findings
from reports.findings import kinds_in
from reports.grouping import group_by, listed
from reports.metrics.precision import float_bits, quantization_settings
from reports.results import CellResult

UNEQUAL_PRECISION = "Unequal precision, so speed may have cost accuracy"


def finding_notes(cells: Sequence[CellResult]) -> dict[findings.Kind, str]:
    """Each warning that bears on a lead, with the engines that have it."""
    marked = group_by(((kind, c.label) for c in cells for kind in kinds_in(c) if kind.lead_note), lambda pair: pair[0])
    labels = {kind: [*dict.fromkeys(label for _, label in pairs)] for kind, pairs in marked.items()}
    return {kind: f"{kind.lead_note}: {listed(own)}." for kind, own in labels.items()}


def unequal_precisions(cells: Sequence[CellResult]) -> dict[str, str]:
    """By label, what sets an engine's precision apart. Empty if all are known to be, or may be, the same."""
    widths = {_width(cell) for cell in cells} - {None}
    quantized = [quantization_settings(cell.settings) for cell in cells]
    shared = set(quantized[0]).intersection(*quantized) if cells else set()
    found: dict[str, list[str]] = {}
    for cell, settings in zip(cells, quantized, strict=True):
        own = [setting for setting in settings if setting not in shared]
        own += [f"{_width(cell)}-bit"] if len(widths) > 1 and _width(cell) and not own else []
        found.setdefault(cell.label, []).extend(own)
    return {label: " ".join(dict.fromkeys(own)) for label, own in found.items() if own}


def with_precisions(cells: Sequence[CellResult]) -> list[str]:
    # A label already holds the settings that varied within one engine.
    return [label if own in label else f"{label} {own}" for label, own in unequal_precisions(cells).items()]


def precision_notes(cells: Sequence[CellResult]) -> list[str]:
    names = with_precisions(cells)
    return [f"{UNEQUAL_PRECISION}: {listed(names)}."] if names else []


def _width(cell: CellResult) -> int | None:
    server = cell.repeats[0].server if cell.repeats else None
    return float_bits(cell.settings.get("dtype")) or float_bits(server and server.effective_settings.get("dtype"))
