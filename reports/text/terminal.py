"""Results in the terminal. Users' and servers' text goes in as Text, so that it is never read as markup."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from reports import findings
from reports.analysis.capacity import is_overloaded_probe
from reports.analysis.ranking.leads import Leaders, leaders
from reports.findings import kind_of
from reports.grouping import group_by
from reports.results import CellResult, Results, Tuning, paths_for, value_of
from reports.store.cell_names import describe_cell, describe_load
from reports.store.records import Finding
from reports.text import answer, score_tables, tuning
from reports.text.columns import Column, columns
from reports.text.conclusions import (
    describe_acceptance,
    describe_files,
    describe_leaders,
    describe_unranked,
    recurring_warnings,
)
from reports.text.formatting import number, printable
from reports.text.why import describe_why

_PATHS = ("requests_per_s", "output_tokens_per_s", "ttft_ms.p50", "ttft_ms.p99", "tpot_ms.p50")
_SLO_COLUMNS = columns("slo_attainment", "goodput_per_s")
_COLUMNS_IF_MEASURED = columns("valid_share", "cost_per_million_output_tokens", "cost_per_million_input_tokens")


def print_results(console: Console, results: Results) -> None:
    for (model, data, hardware), cells in group_by(results.cells, lambda c: (c.model, c.data, c.hardware)).items():
        console.print()
        console.print(plain(f"{model}, {data}, hardware: {hardware}", "bold"))
        print_table(console, _table(cells))
    for scores in score_tables.tables(results.scores):
        console.print()
        console.print(Text.assemble(plain(f"{scores.title}. ", "bold"), plain(scores.subtitle)), soft_wrap=True)
        print_table(console, _figures_table(scores.header, scores.rows))
    score_notes = (plain(note, "yellow") for note in score_tables.notes(results))
    by_workload = leaders(results.cells)
    reasons = (
        plain(line)
        for text, remedy in describe_why(results.cells, by_workload)
        for line in (text, f"  {remedy}")
        if line.strip()
    )
    for section in (score_notes, _findings(results), _conclusions(results, by_workload), reasons, _failures(results)):
        if lines := list(section):
            console.print()
            for line in lines:
                console.print(line, soft_wrap=True)
    for each in results.tuning:
        console.print()
        console.print(plain(tuning.describe_search(each), "bold"), soft_wrap=True)
        print_table(console, _tried_table(each))
        for sentence in tuning.conclusions(each):
            console.print(plain(sentence), soft_wrap=True)
    _print_answer(console, answer.answer(results, by_workload))


def _print_answer(console: Console, found: answer.Answer) -> None:
    """The sentences come last, since that is what stays on the screen."""
    for standing in (each for part in found.parts for each in (*part.standings, *part.further)):
        console.print()
        console.print(plain(answer.heading(standing), "bold"), soft_wrap=True)
        print_table(console, _figures_table(*answer.table(standing)))
    lines = [plain(answer.describe_caveat(caveat), "yellow") for caveat in found.caveats]
    for part in found.parts:
        lines += [plain(answer.placed_sentence(part, found), "bold"), *map(plain, part.meaning)]
    lines += [plain(capacity, "bold") for capacity in found.capacities]
    for step in found.next_steps:
        lines += [plain(f"Next: {step.purpose}{':' if step.command else '.'}")]
        lines += [plain(f"  {step.command}")] if step.command else []
    for line in [Text(), *lines] if lines else ():
        console.print(line, soft_wrap=True)


def cell_line(cell: CellResult) -> Text:
    """One line about a trial that has just ended."""
    m = cell.metrics
    figures = f"{cell.requests.succeeded}/{cell.requests.sent} ok, "
    if cell.task:
        figures += f"{number(m.inputs_per_s)} inputs/s, E2E {number(m.e2e_ms.p50)} ms"
    else:
        figures += (
            f"{number(m.output_tokens_per_s)} tok/s, TTFT {number(m.ttft_ms.p50)} ms, TPOT {number(m.tpot_ms.p50)} ms"
        )
    notes = [finding.code for finding in (*cell.problems, *cell.warnings) if kind_of(finding).in_progress]
    if cell.slo_met is not None:
        notes.insert(0, "SLO met" if cell.slo_met else "SLO missed")
    line = Text.assemble(plain(describe_cell(cell), "bold"), f": {figures}, ", _verdict(cell))
    return line + plain(f" ({', '.join(notes)})" if notes else "", "yellow")


def print_table(console: Console, table: Table) -> None:
    """Prints a table at its full width, even in a narrow terminal where rich would cut figures short."""
    table.width = console.measure(table, options=console.options.update(width=10_000)).maximum
    console.print(table, crop=False)


def new_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))


def _table(cells: Sequence[CellResult]) -> Table:
    shown = columns(*paths_for(cells[0].task, _PATHS))
    shown += [each for each in _COLUMNS_IF_MEASURED if any(each.value(cell) is not None for cell in cells)]
    if any(cell.slo_met is not None for cell in cells):
        shown += _SLO_COLUMNS
    table = new_table()
    table.add_column("engine")
    table.add_column("load")
    for previous, column in zip([None, *shown], shown, strict=False):
        table.add_column(_two_line_title(column, previous), justify="right", no_wrap=True)
    table.add_column("verdict", no_wrap=True)
    for cell in sorted(cells, key=lambda c: (c.rate or 0, c.concurrency or float("inf"), c.rate_type)):
        figures = (_figure(column, cell) for column in shown)
        table.add_row(plain(cell.label), plain(describe_load(cell)), *figures, _verdict(cell))
    return table


def _two_line_title(column: Column, previous: Column | None) -> str:
    """Neighbouring percentiles of one latency share their first line."""
    if column.statistic:
        shared = previous and previous.heading == column.heading
        return ("" if shared else f"{column.heading} {column.unit}") + f"\n{column.statistic}"
    words = column.short_title.split()
    return f"{' '.join(words[: len(words) // 2])}\n{' '.join(words[len(words) // 2 :])}".strip()


def _figure(column: Column, cell: CellResult) -> str:
    value = value_of(cell, column.path)
    return f"{value:.1%}" if value is not None and column.unit == "%" else number(column.value(cell))


def _figures_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = new_table()
    for index, title in enumerate(header):
        table.add_column(plain(title), justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def _tried_table(each: Tuning) -> Table:
    table = new_table()
    for index, title in enumerate(tuning.TRIED_HEADER):
        table.add_column(title, justify="right" if index in (1, 2) else "left")
    for row in tuning.tried_rows(each):
        table.add_row(*map(plain, row))
    return table


def _verdict(cell: CellResult) -> Text:
    if cell.imported_from:
        return Text("imported", "yellow")
    if cell.valid:
        return Text("valid", "green")
    return Text("overload", "yellow") if is_overloaded_probe(cell) else Text("invalid", "bold red")


def _findings(results: Results) -> Iterator[Text]:
    """Every problem in full. A warning that recurs from cell to cell is given once."""
    for cell in results.cells:
        for problem in cell.problems:
            if not is_overloaded_probe(cell) or kind_of(problem) is findings.FAILED_REQUESTS:
                yield _finding("Invalid", "bold red", describe_cell(cell), problem)
    yield from (_finding("Warning", "yellow", *each) for each in recurring_warnings(results.cells))
    skipped = {cell.data: cell.skipped_rows for cell in results.cells if cell.skipped_rows}
    for data, reasons in skipped.items():
        yield plain(f"Rows of {data} that were not used: " + ", ".join(f"{n} {why}" for why, n in reasons.items()))


def _finding(kind: str, style: str, where: str, finding: Finding) -> Text:
    return Text.assemble((f"{kind} ", style), plain(f"{finding.code} ({where}): {finding.message}"))


def _conclusions(results: Results, by_workload: Sequence[Leaders]) -> Iterator[Text]:
    for each in by_workload:
        if lines := describe_leaders(each):
            yield plain(f"{each.model}, {each.data}", "bold")
            yield from (plain(f"  {line}") for line in lines)
    yield from (plain(line, "yellow") for line in describe_unranked(results.cells))
    yield from map(plain, describe_acceptance(results.cells))
    agreement = results.agreement if len(results.agreement) > 1 else []  # a lone engine has nobody to agree with
    for (model, score, note), rows in group_by(agreement, lambda a: (a.model, a.score, a.note)).items():
        share = "" if score is None else f"{score:.0%}. "
        yield plain(f"Agreement of {', '.join(row.label for row in rows)} on {model}: {share}{note}")


def _failures(results: Results) -> Iterator[Text]:
    for skipped in results.run.skipped:
        yield plain(f"Skipped {skipped.engine}: {skipped.reason.rstrip('.')}. {skipped.remedy}", "dim")
    for failure in results.failures:
        log = f" Log: {failure.folder or f'runs/{results.run.id}'}/{failure.log}" if failure.log else ""
        yield Text.assemble(("Failed ", "bold red"), plain(f"{failure.label}: {failure.message}{log}"))
        yield from (plain(f"  {line}", "dim") for line in failure.log_tail.splitlines()[-5:])
    yield from (plain(line, "yellow") for line in describe_files(results))
    if not results.complete:
        state = "is incomplete" if results.missing else "was cut short"
        yield Text(f"The run {state}. Give the same command with --resume to measure the rest.", "yellow")


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
