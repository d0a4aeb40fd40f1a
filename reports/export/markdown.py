"""Results as Markdown."""

from collections.abc import Iterable, Iterator

from reports.analysis.ranking.leads import leaders
from reports.findings import kind_of
from reports.grouping import group_by
from reports.results import CellResult, Results, paths_for
from reports.store.cell_names import describe_cell, describe_load
from reports.text import answer, score_tables, tuning, why
from reports.text.columns import Column, columns
from reports.text.conclusions import (
    describe_acceptance,
    describe_files,
    describe_leaders,
    describe_unranked,
    describe_verdict,
    recurring_warnings,
)
from reports.text.formatting import escape_markdown, markdown_table, number, printable

_PATHS = ("requests_per_s", "output_tokens_per_s", "ttft_ms.p50", "ttft_ms.p99", "tpot_ms.p50", "e2e_ms.p50")
MARKDOWN_OPENING = r"# .*, run \S.*\n(\n## (Leaders: |Quality: |Tuning of |Notes\n|.*\n\n\| engine \| load \|)|\Z)"


def markdown_files(results: Results) -> Iterator[tuple[str, bytes]]:
    parts = [f"# {escape_markdown(results.run.name or 'Results')}, run {escape_markdown(results.run.id)}"]
    by_workload = leaders(results.cells)
    for workload in by_workload:
        if lines := describe_leaders(workload):
            parts += [f"## Leaders: {escape_markdown(f'{workload.model}, {workload.data}, {workload.hardware}')}"]
            parts += [_bullets(lines)]
    for heading, cells in group_by(results.cells, lambda cell: f"{cell.model}, {cell.data}, {cell.hardware}").items():
        shown = columns(*paths_for(cells[0].task, _PATHS))
        rows = (
            [
                cell.label,
                describe_load(cell),
                *(_figure(cell, column) for column in shown),
                ", ".join([describe_verdict(cell), *_bars_to_ranking(cell)]),
            ]
            for cell in cells
        )
        parts += [
            f"## {escape_markdown(heading)}",
            markdown_table(["engine", "load", *(column.short_title for column in shown), "verdict"], rows),
        ]
    if reasons := [
        f"- {escape_markdown(text)} {_remedy(remedy)}".strip()
        for text, remedy in why.describe_why(results.cells, by_workload)
    ]:
        parts += ["## Why", "\n".join(reasons)]
    for each in results.tuning:
        tried = ([*row, one.note] for row, one in zip(tuning.tried_rows(each), each.tried, strict=True))
        parts += [f"## {escape_markdown(tuning.describe_search(each))}", _bullets(tuning.conclusions(each))]
        parts += [markdown_table([*tuning.TRIED_HEADER, "note"], tried)]
    for scores in score_tables.tables(results.scores):
        parts += [f"## Quality: {escape_markdown(scores.title)}", escape_markdown(scores.subtitle)]
        parts += [markdown_table(scores.header, scores.rows)]
    notes = [] if results.complete else ["The run is incomplete." if results.missing else "The run was cut short."]
    notes += describe_files(results)
    if any(cell.intervals for cell in results.cells):
        notes.append("Ranges are 95% intervals across repeats.")
    notes += describe_acceptance(results.cells)
    notes += describe_unranked(results.cells)
    notes += score_tables.notes(results)
    notes += [f"Failed: {failure.label}: {failure.message}" for failure in results.failures]
    notes += [f"Skipped: {skipped.engine}: {skipped.reason}" for skipped in results.run.skipped]
    problems = ((describe_cell(cell), problem) for cell in results.cells for problem in cell.problems)
    notes += [f"{f.code} ({where}): {f.message}" for where, f in (*problems, *recurring_warnings(results.cells))]
    parts += ["## Notes", _bullets(notes)] if notes else []
    yield "results.md", "\n\n".join([*parts, *_answer(answer.answer(results, by_workload))]).encode() + b"\n"


def _remedy(remedy: str) -> str:
    return "".join(f"`{printable(text)}`" if typed else escape_markdown(text) for text, typed in why.pieces(remedy))


def _answer(found: answer.Answer) -> Iterator[str]:
    if found.parts or found.capacities:
        yield "## Answer"
    for standing in (each for part in found.parts for each in (*part.standings, *part.further)):
        yield escape_markdown(answer.heading(standing))
        yield markdown_table(*answer.table(standing))
    if found.caveats:
        yield _bullets(map(answer.describe_caveat, found.caveats))
    for part in found.parts:
        yield f"**{escape_markdown(answer.placed_sentence(part, found))}**"
        yield from map(escape_markdown, part.meaning)
    yield from map(escape_markdown, found.capacities)
    for step in found.next_steps:
        yield escape_markdown(f"Next: {step.purpose}{':' if step.command else '.'}")
        if step.command:
            yield f"    {printable(step.command)}"  # nothing ends an indented block


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escape_markdown(line)}" for line in lines)


def _bars_to_ranking(cell: CellResult) -> list[str]:
    return [f"not ranked: {warning.code}" for warning in cell.warnings if kind_of(warning).ranked == "never"]


def _figure(cell: CellResult, column: Column) -> str:
    text, interval = number(column.value(cell)), cell.intervals.get(column.path)
    if interval:
        text += f" ({number(interval.low * column.scale)} to {number(interval.high * column.scale)})"
    return text
