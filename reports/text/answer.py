"""The one answer with which the page opens, and with which the terminal and Markdown end."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reports.analysis.comparability import is_rankable
from reports.analysis.ranking.caveats import UNEQUAL_PRECISION, finding_notes, with_precisions
from reports.analysis.ranking.leads import Leaders
from reports.analysis.ranking.rivals import RUN_ID, sides, split_label
from reports.analysis.ranking.standings import entrant, standings
from reports.grouping import group_by, listed
from reports.metrics.resources import device_of
from reports.results import CellResult, Results, Standing, StandingRow
from reports.text import lone_engine
from reports.text.conclusions import describe_capacity
from reports.text.formatting import MISSING, counted, spelled_interval
from reports.text.tuning import describe_limits

UNNAMED = ("url", "command", "unknown")
"""These names do not say which engine it is."""
_HEADER = ("engine", "overall", "95% interval", "worst", "best", "wins")
_NO_ROW = "The standings leave out engines that have no valid, comparable cell."
_NOT_SHARED = "The standings leave out workloads on which not every engine is ranked."
_UNSURE = {
    "one repeat": "One repeat gives no interval, so a gap may be noise. Raise --repeats.",
    "single start": "The repeats shared one server, so there is no interval across fresh ones, and a gap may be noise.",
    "too few requests": "Under 10 requests are too few to call a lead. Raise --requests or --duration.",
}


@dataclass(frozen=True)
class Part:
    """The answer for one model on one kind of hardware."""

    model: str
    hardware: str
    sentence: str
    standings: Sequence[Standing] = ()  # those that the sentence is about: one for each metric, at most
    further: Sequence[Standing] = ()  # for the engines that those leave out
    meaning: Sequence[str] = ()  # of a lone engine's figures


class Caveat(NamedTuple):
    text: str
    where: str  # the models, workloads or engines that it applies to; empty if that is all of them
    has_banner: bool = False


class _Clause(NamedTuple):
    subject: str  # with its verb
    rest: str


@dataclass(frozen=True)
class Answer:
    parts: list[Part]
    caveats: list[Caveat]  # each only once
    capacities: list[str]
    next_steps: list[lone_engine.Step]


def answer(results: Results, leaders: Sequence[Leaders]) -> Answer:
    """`leaders` are those of the results' cells."""
    ranked = group_by(standings(results), lambda each: (each.model, device_of(each.hardware)))
    fields = group_by(filter(is_rankable, results.cells), lambda cell: (cell.model, device_of(cell.hardware)))
    parts = [_part(*where, cells, ranked.get(where, [])) for where, cells in fields.items()]
    alone = bool(parts) and all(part.meaning for part in parts)
    return Answer(
        parts=sorted(parts, key=lambda part: not part.standings),
        caveats=_caveats(parts, results, leaders),
        capacities=[
            f"Capacity of {each.label} on {each.data} within {each.slo}: {describe_capacity(each)}"
            for each in results.capacity
        ],
        next_steps=lone_engine.next_steps(next(iter(fields.values())), results) if alone else [],
    )


def describe_standing(standing: Standing) -> str:
    """The heading of its picture or table."""
    throughput = "Input throughput" if standing.task else "Output throughput"
    name = throughput if standing.metric == "throughput" else "Median end-to-end latency"
    return (
        f"{name}{' per GPU' if standing.per_gpu else ''}: times as fast as {name_of(baseline_of(standing), standing)}"
    )


def describe_scope(standing: Standing) -> str:
    workloads = f"Over {standing.workloads} workloads" if standing.workloads > 1 else f"On {standing.data[0]}"
    loads = [*dict.fromkeys(standing.loads)]
    return f"{workloads}; load: {' / '.join(loads[:3])}{' and others' if loads[3:] else ''}"


def heading(standing: Standing) -> str:
    return f"{standing.model}, {standing.hardware}. {describe_standing(standing)}. {describe_scope(standing)}"


def baseline_of(standing: Standing) -> StandingRow:
    return next(row for row in standing.rows if row.label == standing.baseline and set(row.ratios) == {1})


def workload_at(ratio: float, row: StandingRow, standing: Standing) -> str:
    """The workload on which the row has its `worst` or its `best`."""
    return standing.data[row.ratios.index(ratio)]


def table(standing: Standing) -> tuple[Sequence[str], list[list[str]]]:
    """The header and the rows. With one workload, there is no best or worst."""
    width, baseline, rows = len(_HEADER) if standing.workloads > 1 else 3, baseline_of(standing), []
    for row in standing.rows:
        interval = spelled_interval(row.low, row.high) or MISSING
        ends = (f"{ratio:.2f}x on {workload_at(ratio, row, standing)}" for ratio in (row.worst, row.best))
        figures = [f"{row.ratio:.2f}x", interval, *ends]
        shown = ["baseline", "", "", ""] if row is baseline else figures
        rows.append([name_of(row, standing), *shown, str(row.wins)][:width])
    return _HEADER[:width], rows


def placed_sentence(part: Part, whole: Answer) -> str:
    """The part's sentence, after its model and hardware if there are other parts."""
    return f"{part.model}, {part.hardware}: {part.sentence}" if whole.parts[1:] else part.sentence


def describe_caveat(caveat: Caveat) -> str:
    return f"{caveat.text} [{caveat.where}]" if caveat.where else caveat.text


def engine_behind(label: str, engine: str) -> str:
    """The engine's name, where the label does not give it away."""
    return "" if engine in UNNAMED or engine.lower() in label.lower() else engine


def _short_runs(text: str) -> str:
    """With the runs named as in the standings."""
    return re.sub(RUN_ID, r" (run \1)", text)


def name_of(row: StandingRow, standing: Standing) -> str:
    label, run = split_label(row.label)
    details = [
        engine_behind(label, row.engine),
        counted(row.gpus, "GPU") if standing.per_gpu and row.gpus else "",
        row.precision if row.precision and row.precision not in label else "",
        run,
    ]
    return f"{label} ({', '.join(filter(None, details))})" if any(details) else label


def _part(model: str, hardware: str, cells: Sequence[CellResult], own: list[Standing]) -> Part:
    if own:
        by_metric = group_by(own, lambda standing: standing.metric).values()
        firsts, further = [same[0] for same in by_metric], [each for same in by_metric for each in same[1:]]
        return Part(model, hardware, _sentence(firsts), standings=firsts, further=further)
    if len(set(map(entrant, cells))) > 1:
        return Part(model, hardware, "No two engines can be ranked against each other.")
    sentence, *meaning = lone_engine.meaning(cells)
    return Part(model, hardware, _short_runs(sentence), meaning=meaning)


def _sentence(standings: Sequence[Standing]) -> str:
    """From the standing in throughput, in latency, or both. An engine that tops both is named once."""
    clauses = [_clause(standing) for standing in standings]
    subjects = {clause.subject for clause in clauses}
    if len(clauses) == 2 and len(subjects) == 1:
        text = f"{clauses[0].subject} {clauses[0].rest}, and {clauses[1].rest}"
    else:
        text = "; ".join(f"{clause.subject} {clause.rest}" for clause in clauses)
    unsure = [each.metric for each in standings if each.verdict in _UNSURE]
    return text + (f"; {'either gap' if unsure[1:] else f'the gap in {unsure[0]}'} may be noise." if unsure else ".")


def _clause(standing: Standing) -> _Clause:
    rows = standing.rows
    first, rival = rows[standing.leader], rows[standing.rival]
    what = standing.metric + (" per GPU" if standing.per_gpu else "")
    margin = f"{first.ratio / rival.ratio:.2f}x as fast as {name_of(rival, standing)}"
    if standing.verdict == "too close to call":
        engines = [[rows[place] for place in side] for side in sides([row.label for row in rows])]
        tied = [near for own in engines if (near := next((row for row in own if row.too_close), None))]
        close = [name_of(row, standing) for row in (first, *tied)]
        named = (
            f"{', '.join(close[:-1])} and {close[-1]}" if len(close) < 4 else f"{close[0]} and {len(close) - 1} others"
        )
        beaten = first is not baseline_of(standing) and not any(
            row.too_close for own in engines if rival in own for row in own
        )
        return _Clause(f"{named} are too close to call", f"in {what}" + f", the first {margin}" * beaten)
    margin += " at unequal precision" if first.precision != rival.precision else ""
    verb = "leads" if standing.verdict == "clear" else "is ahead"
    return _Clause(f"{name_of(first, standing)} {verb}", f"in {what}, {margin}")


def _caveats(parts: Sequence[Part], results: Results, leaders: Sequence[Leaders]) -> list[Caveat]:
    """Those of the standings, and of each workload's leads. One that recurs is given once, with where it applies."""
    of_findings = finding_notes(list(filter(is_rankable, results.cells)))
    # Each standing has these for its own cells. Here they are said once, for all cells.
    restated = (f"{UNEQUAL_PRECISION}:", *(f"{kind.lead_note}:" for kind in of_findings))
    places: dict[str, list[str]] = {}
    for part in parts:
        own = [each for each in leaders if (each.model, each.hardware) == (part.model, part.hardware)]
        everywhere = {each.data for each in own}
        named = [*_remarks(part, own), *_left_out(part, results, own)]
        named += [(describe_limits(each), "") for each in results.tuning if each.model == part.model and part.standings]
        for text, pairs in group_by(named, lambda pair: pair[0]).items():
            names = [*dict.fromkeys(name for _, name in pairs if name)]
            where = "" if set(names) == everywhere else listed(names)
            if not text.startswith(restated):
                places.setdefault(text, []).append(": ".join(filter(None, (part.model if parts[1:] else "", where))))
    return [
        *(Caveat(_short_runs(note), "", bool(kind.banner)) for kind, note in of_findings.items()),
        *(Caveat(_short_runs(text), _short_runs("; ".join(dict.fromkeys(where)))) for text, where in places.items()),
    ]


def _remarks(part: Part, leaders: Sequence[Leaders]) -> Iterator[tuple[str, str]]:
    """Each with the workload or the engine that it is about, if there is one."""
    leads = [(each.data, lead) for each in leaders for lead in (each.throughput, each.latency) if lead]
    for standing in (*part.standings, *part.further):
        yield from ((text, "") for text in standing.caveats)
        if standing.verdict in _UNSURE:
            yield _UNSURE[standing.verdict], ""
    yield from ((_UNSURE[lead.ratio.verdict], data) for data, lead in leads if lead.ratio.verdict in _UNSURE)
    yield from (
        (f"{UNEQUAL_PRECISION}.", name) for name in with_precisions([c for _, each in leads for c in each.ranked])
    )
    yield from ((note, each.data) for each in leaders for note in each.notes)


def _left_out(part: Part, results: Results, leaders: Sequence[Leaders]) -> Iterator[tuple[str, str]]:
    """The engines that have no row, and the workloads that were ranked for only some of the rows."""
    cells = (c for c in results.cells if (c.model, device_of(c.hardware)) == (part.model, part.hardware))
    ran = dict.fromkeys([*(c.label for c in cells), *(f.label for f in results.failures if f.model == part.model)])
    by_metric = group_by((*part.standings, *part.further), lambda standing: standing.metric)
    gaps = []
    for metric, same in by_metric.items():
        rows, used = {r.label for each in same for r in each.rows}, {name for each in same for name in each.data}
        gaps += [(_NO_ROW, label, metric) for label in ran if label not in rows]
        gaps += [(_NOT_SHARED, e.data, metric) for e in leaders if getattr(e, metric) and e.data not in used]
    for (text, name), alike in group_by(gaps, lambda gap: gap[:2]).items():
        yield text, name if len(alike) == len(by_metric) else f"{name} in {alike[0][2]}"
