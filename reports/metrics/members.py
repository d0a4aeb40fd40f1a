"""Each member's part of a deployment's work, from its own counters."""

from reports.results import Member
from reports.store.records import Series, Trial


def members_of(trial: Trial) -> list[Member]:
    return [
        Member(
            role=member.role,
            requests=_rise(member.series.get("requests")),
            output_tokens=_rise(member.series.get("output_tokens")),
            cached_tokens=_rise(member.series.get("prefix_hit_tokens")),
        )
        for member in trial.members
    ]


def _rise(counter: Series | None) -> int | None:
    """It is sampled before the first request and after the last."""
    return round(counter.values[-1] - counter.values[0]) if counter and len(counter.values) > 1 else None
