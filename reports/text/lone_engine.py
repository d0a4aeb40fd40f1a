"""With no rival to rank it against: what an engine's figures mean, and what to run next."""

import math
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from reports import findings
from reports.analysis.comparability import shows_throughput
from reports.findings import has_finding
from reports.grouping import group_by
from reports.results import CellResult, Results
from reports.store.cell_names import describe_load
from reports.text.formatting import counted, number
from reports.text.why import pieces

_LOAD_FLAGS = ("--rate-type", "--rate", "--concurrency", "--burstiness", "--replay-speed")
_SIZE_FLAGS = ("--requests", "--duration", "--warmup", "--repeats")
SLO_HEADROOM = 3  # the suggested SLO, in multiples of the median at the lightest load
LEAST_GROWTH = 1.15  # of the throughput when the users double, in an engine that has room for more
_ROOM = {"kv_cache_full": "room in the KV cache", "batch_cap": "a place in the batch"}
_FULL = (*_ROOM, "compute")


class Step(NamedTuple):
    purpose: str
    command: str  # empty where flags cannot describe the engine, and `purpose` then names what to change


def meaning(cells: Sequence[CellResult]) -> list[str]:
    """One sentence with the main figures of one workload, and then those that explain them."""
    own = _main_workload(cells)
    light, busy = _lightest(own), max(own, key=_rate)
    peaked, loaded, reply = _peaked(own), _is_loaded(busy), light.metrics.e2e_ms.p50
    tokens = busy.metrics.output_tokens_per_s
    rate = f"{number(tokens)} output tokens/s" if tokens else f"{number(busy.metrics.requests_per_s)} requests/s"
    rate = f"{number(busy.metrics.inputs_per_s)} inputs/s" if busy.task else rate
    claims = [
        f"answers a request in {_time(reply)}{' at its lightest load' if busy is not light else ''}" if reply else "",
        f"serves up to {rate}" if peaked else f"serves {rate} with {_open(busy):,} requests open" if loaded else "",
    ]
    sentences = [f"On {light.data}, {light.label} {' and '.join(filter(None, claims)) or 'has no steady figure'}."]
    sentences += filter(None, [_experience(light), _experience(busy) if busy is not light else ""])
    if peaked or loaded:
        sentences += [f"Throughput counts all users together: {rate}, or {number(60 * _rate(busy))} requests a minute."]
    if peaked and busy.bottleneck and (limit := _ROOM.get(busy.bottleneck.code)):
        sentences.append(f"Requests waited for {limit}, so it may serve more with other settings.")
    if not peaked:
        sentences.append("No load is known to have filled the engine, so it may be able to serve more.")
    if others := len({cell.data for cell in cells}) - 1:
        sentences.append(f"The tables also cover {counted(others, 'other workload')}.")
    return sentences


def next_steps(cells: Sequence[CellResult], results: Results) -> list[Step]:
    """The questions that this run leaves open, each with the command that answers it."""
    own = _main_workload(cells)
    cell, most = _lightest(own), max(map(_open, filter(_is_loaded, own)), default=0)
    flags = _engine_and_workload(cell)

    def step(purpose: str, command: str, *more: str) -> Step:
        if flags is None:
            return Step(f"{purpose}: harness {command} with your suite, and {shlex.join(more)}", "")
        return Step(purpose, shlex.join(["harness", command, *flags, *more]))

    steps = _remedy(max(own, key=_rate))
    if not _peaked(own):
        heavier = ("concurrency", "--concurrency", f"{2 * most},{8 * most}") if most else ("throughput",)
        steps.append(step("Find the most that it can serve", "run", "--rate-type", *heavier))
    if not results.capacity and (slo := results.run.slo or _suggested_slo(cell)):
        purpose = "Find the highest rate within an SLO" + ("" if results.run.slo else " (put in your own limits)")
        steps.append(step(purpose, "run", "--rate-type", "capacity", "--slo", slo))
    if cell.engine not in ("url", "command") and not results.tuning:
        steps.append(step("Search for better settings", "tune", "--rate-type", "throughput"))
    return [*steps, Step("To rank it against a rival, add another --engine or --url to the same command", "")]


def _remedy(cell: CellResult) -> list[Step]:
    """The cell again, with the settings that its bottleneck suggests."""
    if not (cell.bottleneck and cell.reproduce):
        return []
    settings = (text for text, typed in pieces(cell.bottleneck.remedy) if typed and text.startswith("--set "))
    return [Step(f"Try the remedy for {cell.bottleneck.code}", f"{cell.reproduce} {flags}") for flags in settings]


def _main_workload(cells: Sequence[CellResult]) -> list[CellResult]:
    """The cells of the workload about which most is known."""
    workloads = group_by(cells, lambda cell: cell.data).values()
    return max(workloads, key=lambda own: (_peaked(own), any(map(_is_loaded, own)), len(own)))


def _is_loaded(cell: CellResult) -> bool:
    """Whether its throughput is the engine's doing, and not one request's pace or the rate that was offered."""
    return 1 not in (cell.concurrency, _open(cell)) and shows_throughput(cell) and _rate(cell) > 0


def _peaked(cells: Sequence[CellResult]) -> bool:
    """Whether a load filled the engine: it fell behind, met a bound, or served little more to twice the users."""
    loaded = list(filter(_is_loaded, cells))
    if any(has_finding(c, findings.SATURATED) or (c.bottleneck and c.bottleneck.code in _FULL) for c in loaded):
        return True
    most = max(map(_open, loaded), default=0)
    lighter = (_rate(cell) for cell in cells if 2 * _open(cell) <= most)
    return bool(loaded) and max(map(_rate, loaded)) < LEAST_GROWTH * max(lighter, default=0)


def _rate(cell: CellResult) -> float:
    return cell.metrics.requests_per_s or 0


def _open(cell: CellResult) -> int:
    return cell.metrics.peak_concurrency or cell.concurrency or 1


def _lightest(cells: Sequence[CellResult]) -> CellResult:
    return min(cells, key=lambda cell: (has_finding(cell, findings.SATURATED), cell.metrics.e2e_ms.p50 or math.inf))


def _experience(cell: CellResult) -> str:
    """What the median request saw."""
    ttft, tpot, whole = (each.p50 for each in (cell.metrics.ttft_ms, cell.metrics.tpot_ms, cell.metrics.e2e_ms))
    seen = [
        f"waits {_time(ttft)} for the first token (TTFT)" if ttft else "",
        f"gets {number(1000 / tpot)} tokens/s after it (TPOT {number(tpot)} ms)" if tpot else "",
        f"has the whole reply in {_time(whole)}" if whole else "",
    ]
    when = "With one request at a time" if cell.concurrency == 1 else f'Under the load "{describe_load(cell)}"'
    *start, end = [*filter(None, seen)] or [""]
    return end and f"{when}, a typical user {', '.join(start)}{', and ' if start else ''}{end}."


def _time(milliseconds: float) -> str:
    return f"{number(milliseconds)} ms" if milliseconds < 1000 else f"{number(milliseconds / 1000)} s"


def _suggested_slo(cell: CellResult) -> str:
    medians = {"ttft": cell.metrics.ttft_ms.p50, "tpot": cell.metrics.tpot_ms.p50}
    medians = medians if any(medians.values()) else {"e2e": cell.metrics.e2e_ms.p50}
    limits = {name: math.ceil(float(f"{SLO_HEADROOM * median:.1g}")) for name, median in medians.items() if median}
    return ",".join(f"{name}.p95<{limit}ms" for name, limit in limits.items())


def _engine_and_workload(cell: CellResult) -> list[str] | None:
    """The flags that reproduce the cell, less those of its load. Each of those takes one value."""
    if cell.reproduce is None:
        return None
    words, kept = iter(shlex.split(cell.reproduce)[2:]), []
    for word in words:
        if word in (*_LOAD_FLAGS, *_SIZE_FLAGS, "--slo"):
            next(words, None)
        else:
            kept.append(word)
    return kept
