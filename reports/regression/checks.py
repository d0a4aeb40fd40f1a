"""What the gate judges besides speed: the answers, the valid replies, the stream, the SLO and the capacity."""

from collections.abc import Hashable, Iterator, Sequence

from reports import findings
from reports.analysis.agreement import OPENING_CHARACTERS, QUESTIONS, agreement, asked_trial, similarity
from reports.analysis.validity import shortfall
from reports.findings import has_finding
from reports.grouping import group_by, listed
from reports.metrics.intervals import repeat_values
from reports.metrics.slo import parse_slo
from reports.metrics.unseen_tokens import FIELDS
from reports.regression.matching import Pair, Sides, run_of
from reports.regression.outcome import Check, name_cells
from reports.results import Capacity, CellResult, value_of

_NOT_STREAMED = findings.BUFFERED_STREAM, findings.HIDDEN_TOKENS


def check_answers(sides: Sides) -> Iterator[Check]:
    """Holds each new server against its base, by the rule by which the engines of a run agree."""
    names: dict[Check, list[str]] = {}
    for before, after in sides.servers():
        name = after[0].label + (f" on {after[0].model}" if sides.several_models else "")
        names.setdefault(_answers(before, after), []).append(name)
    return (Check(outcome, text.replace("{}", listed(own), 1)) for (outcome, text), own in names.items())


def answers_differ(before: Sequence[CellResult], after: Sequence[CellResult]) -> bool:
    return _answers(before, after).outcome == "failed"


def _answers(before: Sequence[CellResult], after: Sequence[CellResult]) -> Check:
    """The text has {} in the place of the server's name."""
    dummy = [has_finding(cells[0], findings.DUMMY_WEIGHTS) for cells in (before, after)]
    if all(dummy):
        return Check("warning", "The answers of {} are not checked, since the weights are random.")
    if any(dummy):
        return Check("not judged", "the answers of {}, because one side has dummy weights.")
    if any(has_finding(cell, findings.TEMPERATURE_REJECTED) for cell in (*before, *after)):
        return Check("not judged", "the answers of {}, because a server does not decode greedily.")
    base, new = asked_trial(before, label="the base", model=""), asked_trial(after, label="the new side", model="")
    if base is None or new is None:
        lacking = "the new side has none" if base else "the base has none" if new else "neither side has any"
        return Check("not judged", f"the answers of {{}}, because {lacking} stored.")
    ours, theirs = base.server.answers or [], new.server.answers or []
    if not any([*ours, *theirs]):
        return Check("not judged", "the answers of {}, because both sides' are empty.")
    rows = agreement([base, new])
    if new.cell.task and (rows[-1].stands_out or rows[-1].varies):
        return Check("failed" if rows[-1].stands_out else "warning", f"Different answers from {{}}. {rows[-1].note}")
    if new.cell.task and rows[-1].score is None:
        return Check("not judged", "the answers of {}, because the base's make less sense than its own.")
    if any(row.stands_out for row in rows):
        return Check("failed", f"Different answers: {{}} does not answer as the base does. {_example(ours, theirs)}")
    if any(row.varies for row in rows):
        advice = "Check its accuracy with harness eval."
        return Check("warning", f"The answers of {{}} are worded differently. {_example(ours, theirs)} {advice}")
    if all(row.score is None for row in rows):
        return Check("not judged", "the answers of {}, because the two sides were not asked in the same form.")
    return Check("passed", "The answers of {} agree with the base's.")


def _example(ours: Sequence[str], theirs: Sequence[str]) -> str:
    question, *replies = min(zip(QUESTIONS, ours, theirs, strict=False), key=lambda row: similarity(row[1:2], row[2:]))
    before, after = (reply.lstrip()[:OPENING_CHARACTERS] for reply in replies)
    return f"To {question!r} the base said {before!r}, and the new side {after!r}."


def check_valid_replies(pairs: Sequence[Pair], with_model: bool) -> Iterator[Check]:
    """The probe's questions use no tool and no schema, so a broken parser or grammar shows only here."""
    for before, after in pairs:
        if text := fewer_valid_since(before, after):
            yield Check("failed", f"Fewer valid replies on {name_cells([after], with_model)}: {text}")


def fewer_valid_since(before: CellResult, after: CellResult) -> str | None:
    return shortfall(after, before) if before.valid and after.valid else None


def check_streams(pairs: Sequence[Pair], metrics: Sequence[str], with_model: bool) -> Iterator[Check]:
    """A server that stops streaming its tokens has lost the latency that users see, so that is no mere gap."""
    for paths, same in group_by(pairs, lambda pair: tuple(withheld_since(*pair, metrics))).items():
        if paths:
            cells = [after for _, after in same]
            causes = [kind for kind in _NOT_STREAMED if any(has_finding(cell, kind) for cell in cells)]
            lost = f"the base had {' and '.join(paths)}, which cannot be measured on {name_cells(cells, with_model)}"
            advice = " ".join(kind.remedy for kind in causes)
            yield Check("failed", f"No longer streamed: {lost} ({', '.join(kind.code for kind in causes)}). {advice}")


def withheld_since(before: CellResult, after: CellResult, metrics: Sequence[str]) -> list[str]:
    """The latencies that the base had throughout, and that the new server's stream hides in every repeat."""
    if not (before.valid and after.valid and any(has_finding(after, kind) for kind in _NOT_STREAMED)):
        return []
    return [
        path
        for path in metrics
        if any(path.partition(".")[0] in fields for fields in FIELDS.values())
        and value_of(before, path) is not None
        and len(repeat_values(before, path)) == len(before.repeats)
        and value_of(after, path) is None
        and not repeat_values(after, path)
    ]


def check_slo(sides: Sides, pairs: Sequence[Pair]) -> Iterator[Check]:
    """A capacity search misses the SLO on purpose, so its probes are left to `check_capacity`."""
    cells: dict[Check, list[CellResult]] = {}
    for before, after in pairs:
        ours, theirs = run_of(sides.base, before).slo, run_of(sides.new, after).slo
        if before.search == "capacity" or not before.valid or not (ours or theirs):
            continue
        if _objectives(ours) != _objectives(theirs):
            check = Check("not judged", f"the SLO of {{}}, because it was {ours or 'none'} and is {theirs or 'none'}.")
        elif before.slo_met is None or after.slo_met is None:
            check = Check("not judged", "the SLO of {}, because a side has no result for it.")
        elif after.slo_met:
            check = Check("passed", f"The SLO {ours} is met wherever the base met it.")
        elif before.slo_met:
            check = Check("failed", f"SLO missed: the base met {ours}, which is now missed by {{}}.")
        else:
            check = Check("warning", f"The SLO {ours} is missed on both sides by {{}}.")
        cells.setdefault(check, []).append(after)
    in_doubt = any(check.outcome in ("failed", "not judged") for check in cells)
    for (outcome, text), own in cells.items():
        if not (outcome == "passed" and in_doubt):
            yield Check(outcome, text.replace("{}", name_cells(own, sides.several_models), 1))


def _objectives(slo: str | None) -> Hashable:
    return frozenset(parse_slo(slo) if slo else ())


def check_capacity(sides: Sides, threshold: float) -> Iterator[Check]:
    def search(each: Capacity) -> Hashable:
        return each.label, each.model, each.data, each.arrivals

    earlier = {search(sides.as_new(each)): each for each in sides.base.capacity}
    for after in sides.new.capacity:
        model = f"{after.model}, " if sides.several_models else ""
        name = f"{after.label} on {model}{after.data}" + (f" ({after.arrivals})" if after.arrivals else "")
        if before := earlier.get(search(after)):
            yield _capacity(before, after, name, threshold)
        else:
            yield Check("not judged", f"the capacity of {name}, because the base has no such search.")


def _capacity(before: Capacity, after: Capacity, name: str, threshold: float) -> Check:
    """A probe at the very edge may go either way, so a fall counts only if the brackets are the threshold apart."""
    if _objectives(before.slo) != _objectives(after.slo):
        return Check("not judged", f"the capacity of {name}, because the SLO was {before.slo} and is {after.slo}.")
    if before.low is None:
        return Check("not judged", f"the capacity of {name}, because the base met the SLO at no rate.")
    least, change = before.low * (1 - threshold), f"was {_bracket(before)} and is {_bracket(after)}"
    if after.high is not None and after.high <= least:
        return Check("failed", f"Capacity fell: that of {name} {change}.")
    if after.low is not None and after.low >= least:
        return Check("passed", f"The capacity of {name} {change}.")
    return Check("not judged", f"the capacity of {name}, which {change}. A fall is neither shown nor ruled out.")


def _bracket(capacity: Capacity) -> str:
    low, high, unit = capacity.low, capacity.high, f"{capacity.unit}/s"
    if low is None:
        return "unknown" if high is None else f"under {high:g} {unit}"
    return f"{low:g} {unit} or more" if high is None else f"{low:g} to {high:g} {unit}"
