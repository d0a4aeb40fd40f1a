"""A comparison as text, for the terminal and for a pull request."""

from collections import Counter
from collections.abc import Iterable, Iterator

from rich.console import Console

from reports.grouping import group_by
from reports.regression.outcome import Comparison, Fact, name_cells
from reports.regression.significance import Change
from reports.results import CellResult
from reports.store.cell_names import describe_cell
from reports.text.formatting import MISSING, escape_markdown, markdown_table, number, printable
from reports.text.terminal import new_table, plain, print_table

_HEADER = ("cell", "metric", "base", "new", "change", "interval", "verdict")
_STYLES = {"worse": "bold red", "better": "green", "undecided": "yellow", "unchanged": ""}
_MOST_MARKDOWN_ROWS = 150  # GitHub refuses a comment over 65,536 characters
_MOST_BULLETS = 30
_LONGEST_LINE = 1500
MARKDOWN_OPENING = r"## (Regression found|No regression|Undecided: .*)\n\n.*; threshold .*, judged by the variation "


def markdown(comparison: Comparison) -> str:
    """For a pull request or a job summary: the verdict, its reasons, the figures, and what was compared."""
    losses, caveats, changes = [*_losses(comparison)], _caveats(comparison), _ordered(comparison)
    rows = [_row(change, comparison.several_models) for change in changes[:_MOST_MARKDOWN_ROWS]]
    facts = list(map(_fact, comparison.compared))
    left_out = len(changes) - len(rows) + sum(len(lines[_MOST_BULLETS:]) for lines in (losses, caveats, facts))
    parts = [
        f"## {headline(comparison)}",
        escape_markdown(_summary(comparison)),
        _bullets([*losses[:_MOST_BULLETS], *comparison.checked("passed")]),
        markdown_table(_HEADER, rows) if rows else "",
        _bullets(caveats[:_MOST_BULLETS]),
        "{}\n\n    {}".format(*map(_short, comparison.bisect)) if comparison.bisect else "",
        f"### What was compared\n\n{_bullets(facts[:_MOST_BULLETS])}" if facts else "",
        "Measured with:" if comparison.commands else "",
        "\n".join(f"    {_short(command)}" for command in comparison.commands),  # nothing ends an indented block
        f"{left_out} more lines are in the terminal's output." if left_out else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def print_comparison(console: Console, comparison: Comparison) -> None:
    """Ends with the verdict, which is what stays on the screen."""
    if comparison.compared:
        for fact in comparison.compared:
            console.print(plain(_fact(fact)), soft_wrap=True)
        console.print()
    if comparison.changes:
        table = new_table()
        for title in _HEADER:
            table.add_column(title, justify="left" if title in ("cell", "metric", "verdict") else "right")
        for change in _ordered(comparison):
            table.add_row(*map(plain, _row(change, comparison.several_models)), style=_STYLES[change.verdict])
        print_table(console, table)
        console.print()
    lines = [plain(text, "yellow") for text in _caveats(comparison)]
    lines += [plain(text) for text in comparison.checked("passed")]
    lines += [plain(text, "red") for text in _losses(comparison)]
    lines += map(plain, comparison.bisect)
    lines += [plain(headline(comparison), "bold red" if comparison.failed else "bold"), plain(_summary(comparison))]
    for line in lines:
        console.print(line, soft_wrap=True)


def headline(comparison: Comparison) -> str:
    if comparison.failed:
        return "Regression found"
    verdicts = {change.verdict for change in comparison.changes}
    if "undecided" in verdicts:
        return "Undecided: no regression shown, and not ruled out"
    if not verdicts and not comparison.checked("passed"):
        return "Undecided: nothing could be compared"
    if comparison.checked("not judged"):
        return "Undecided: no regression shown, and not everything could be judged"
    return "No regression"


def _summary(comparison: Comparison) -> str:
    counts = Counter(change.verdict for change in _ordered(comparison))
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "No changes measured"
    return f"{tally}; threshold {comparison.threshold * 100:g}%, judged by {comparison.basis}."


def _losses(comparison: Comparison) -> Iterator[str]:
    """What fails the gate, other than the table's rows. Cells and jobs with one cause share a line."""

    def named(cells: Iterable[CellResult]) -> str:
        return name_cells(cells, comparison.several_models)

    yield from comparison.checked("failed")
    for message, jobs in group_by(comparison.failed_jobs, lambda job: job.message).items():
        names = (job.label + (f", {job.model}" if comparison.several_models and job.model else "") for job in jobs)
        yield f"Failed in the new run: {'; '.join(dict.fromkeys(names))}. {message}"
    for cells in group_by(comparison.became_invalid, lambda cell: tuple(p.code for p in cell.problems)).values():
        reasons = " ".join(problem.message for problem in cells[0].problems)
        yield f"Became invalid: {named(cells)}. {'In the first: ' if cells[1:] else ''}{reasons}"
    if comparison.vanished:
        yield f"Vanished: {named(comparison.vanished)}."


def _caveats(comparison: Comparison) -> list[str]:
    warnings = dict.fromkeys([*comparison.checked("warning"), *comparison.warnings])
    return [*(f"Not judged: {text}" for text in comparison.checked("not judged")), *(f"Warning: {w}" for w in warnings)]


def _fact(fact: Fact) -> str:
    return f"{fact.name}: {fact.base}" + ("" if fact.base == fact.new else f" → {fact.new}")


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escape_markdown(_short(line))}" for line in lines)


def _short(text: str) -> str:
    return printable(text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}…")


def _ordered(comparison: Comparison) -> list[Change]:
    return sorted(comparison.changes, key=lambda change: list(_STYLES).index(change.verdict))


def _row(change: Change, with_model: bool) -> tuple[str, ...]:
    relative = f"{change.new / change.base - 1:+.1%}" if change.base else MISSING
    interval = MISSING
    if change.interval:
        interval = "very wide" if change.interval[1] > 100 else "{:+.1%} to {:+.1%}".format(*change.interval)
    figures = number(change.base), number(change.new), relative, interval
    verdict = change.verdict + (f" over {change.nights} nights" if change.nights > 1 else "")
    return describe_cell(change.cell, with_model), change.path, *figures, verdict
