"""The page's tags and short captions. All are plain text: the templates and scripts escape them."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from reports import findings
from reports.analysis.capacity import is_overloaded_probe
from reports.analysis.ranking.rivals import split_label
from reports.findings import has_finding, kinds_in
from reports.results import CellResult
from reports.text.answer import UNNAMED
from reports.text.formatting import counted


def caveats(cells: Iterable[CellResult]) -> list[str]:
    return list(dict.fromkeys(kind.tag for cell in cells for kind in kinds_in(cell) if kind.tag))


def shared_banners(cells: Sequence[CellResult]) -> list[str]:
    """The tags that no cell needs, since all have them and a banner says so."""
    return [k.tag for k in findings.KINDS.values() if k.banner and all(has_finding(cell, k) for cell in cells)]


def verdict(cell: CellResult) -> str:
    if cell.imported_from:
        return "imported"
    return "valid" if cell.valid else "overload" if is_overloaded_probe(cell) else "invalid"


def tags(cell: CellResult) -> list[str]:
    lost = cell.requests.failed + cell.requests.unfinished
    marks = {
        verdict(cell): verdict(cell) != "valid",
        "saturated": has_finding(cell, findings.SATURATED),
        f"{lost:,} lost": lost > 0 and cell.valid,
    }
    return [mark for mark, applies in marks.items() if applies] + caveats([cell])


def engines(cells: Sequence[CellResult]) -> str:
    """For the title: their labels, without the runs' ids that a merge adds, or their names if the labels are many."""
    labels = [*dict.fromkeys(split_label(cell.label)[0] for cell in cells)]
    if len(labels) <= 4:
        return listed(labels, "", 4)
    names = dict.fromkeys(cell.label if cell.engine in UNNAMED else cell.engine for cell in cells)
    return f"{listed([*names], 'engine', 5)}, in {len(labels)} settings,"


def lengths(data: str) -> tuple[int, int] | None:
    """Input and output tokens, for a workload on the in/out grid."""
    match = re.fullmatch(r"in_out_(\d{1,9})_(\d{1,9})", data)
    return (int(match[1]), int(match[2])) if match else None


def workload(data: str) -> str:
    shape = lengths(data)
    return f"{shape[0]:,} in, {shape[1]:,} out" if shape else data


def hardware(name: str) -> str:
    return "hardware unknown" if name in ("", "unknown") else name


def rounded(value: float | None, digits: int) -> float | None:
    """To significant digits, which keeps a large page small."""
    return None if value is None else float(f"{value:.{digits}g}")


def listed(names: Sequence[str], noun: str, most: int) -> str:
    """The names, or their number where there are too many for a heading."""
    if len(names) > most:
        return counted(len(names), noun)
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def moment(stamp: str, layout: str = "%Y-%m-%d %H:%M UTC") -> str:
    """An imported file's time may have no zone, or any form at all: it is then left as it is."""
    try:
        time = datetime.fromisoformat(stamp)
    except ValueError:
        return stamp
    return time.astimezone(UTC).strftime(layout) if time.tzinfo else stamp
