"""What separates a leading engine from another under the same load."""

from typing import Literal, NamedTuple

from msgspec import structs

from reports.bottlenecks.signs import batch_cap_of, cache_tokens_of
from reports.results import CellResult

LEAST_GAP = 0.03  # of the slower one's mean request
MOST_OF_GAP = 0.6
LEAST_HITS_GAP = 0.2  # of the prompt tokens
LEAST_ROOM_RATIO = 1.15
NO_QUEUE = 0.05  # of the time for which requests were open
MOST_QUEUE_GAP = 0.1  # of the wait for a first token

Cause = Literal["capacity", "cache hits", "queueing", "prefill", "decode", "prefill and decode"]

_ROOM = {"kv_cache_full": "tokens of KV cache", "batch_cap": "places in its batch"}
_PHASES: tuple[Cause, ...] = ("queueing", "prefill", "decode")


class Separation(NamedTuple):
    cause: Cause
    evidence: str


def separation(leader: CellResult, other: CellResult) -> Separation | None:
    """None where the leader's requests were not plainly quicker, or nothing accounts for most of it."""
    ahead, behind = _milliseconds(leader), _milliseconds(other)
    if not ahead or not behind or leader.gpus != other.gpus:
        return None
    if other.bottleneck and (what := _ROOM.get(other.bottleneck.code)):
        more, fewer = (_room(cell, other.bottleneck.code) for cell in (leader, other))
        if more and fewer and more >= LEAST_ROOM_RATIO * fewer:
            return Separation(
                "capacity", f"Requests waited for {other.label}'s {fewer:,} {what}, and {leader.label} had {more:,}."
            )
        if not (more and fewer):
            evidence = f"{other.label} ran out of {what}, and {leader.label} did not."
            return Separation("capacity", evidence) if _had_room(leader) else None
    gap = sum(behind.values()) - sum(ahead.values())
    losses = {cause: max(behind[cause] - ahead[cause], 0) for cause in behind}
    # Smaller steps turn a prompt's wait from prefill into queueing, which is no gain in prefill.
    losses["prefill"] = max(losses["prefill"] - max(ahead["queueing"] - behind["queueing"], 0), 0)
    if gap < LEAST_GAP * sum(behind.values()):
        return None
    hits, others = _hit_share(leader), _hit_share(other)
    if hits is not None and others is not None and hits - others >= LEAST_HITS_GAP and losses["decode"] < gap / 2:
        return Separation(
            "cache hits",
            f"{leader.label} found {hits:.0%} of the prompt tokens in its cache, and {other.label} {others:.0%}.",
        )
    cause = max(losses, key=losses.__getitem__)
    if losses[cause] <= MOST_OF_GAP * sum(losses.values()):
        if losses["queueing"] > LEAST_GAP * sum(behind.values()):
            return None
        cause = "prefill and decode"
    # A request that is held back also sits through others' prompts, which then look slow.
    if "prefill" in cause and _queued_share(behind) - _queued_share(ahead) > MOST_QUEUE_GAP:
        return None
    compared = (f"{each} {_ms(ahead[each])} against {_ms(behind[each])}" for each in _PHASES)
    return Separation(cause, f"A mean request's time in {leader.label} and {other.label}: {', '.join(compared)}.")


def _had_room(cell: CellResult) -> bool:
    if cell.bottleneck:
        return cell.bottleneck.code not in _ROOM
    return bool(cell.time_split and cell.time_split.queueing < NO_QUEUE and not cell.metrics.preemptions)


def _queued_share(spent: dict[Cause, float]) -> float:
    return spent["queueing"] / (spent["queueing"] + spent["prefill"] or 1)


def _ms(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 9.95 or value < 0.05 else f"{value:.1f} ms"


def _milliseconds(cell: CellResult) -> dict[Cause, float]:
    if not (cell.time_split and (mean := cell.metrics.e2e_ms.mean)):
        return {}
    return {cause: share * mean for cause, share in zip(_PHASES, structs.astuple(cell.time_split), strict=True)}


def _room(cell: CellResult, code: str) -> int | None:
    if (server := cell.repeats[0].server) is None:
        return None
    return cache_tokens_of(server) if code == "kv_cache_full" else batch_cap_of(cell, server)


def _hit_share(cell: CellResult) -> float | None:
    if cell.tokens.cached is None or not cell.tokens.input:
        return 0.0 if cell.settings.get("prefix_cache") is False else None
    return cell.tokens.cached / cell.tokens.input
