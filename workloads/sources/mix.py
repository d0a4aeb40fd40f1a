"""Several workloads in one load, each with its share of the sessions."""

import hashlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

from msgspec import structs

from workloads.request import PromptForm, Selection, Session
from workloads.workload import Source, Workload

CYCLE = 10_000


@dataclass(frozen=True)
class Mix:
    """The parts take turns in a fixed cycle, so that even a short run has the asked shares."""

    sources: tuple[Source, ...]
    cycle: list[int]  # the part at each place
    places: list[list[int]]  # each part's places
    files: int  # how many parts are a user's prompts

    def sessions(self, form: PromptForm, selection: Selection, warmup: int) -> Callable[[int], Session]:
        if self.files > 1 and selection.first_marked_pass:  # they may hold the same rows
            selection = structs.replace(selection, first_marked_pass=0)
        firsts = [self._before(part, selection.first_row) for part in range(len(self.sources))]
        parts = [
            source.sessions(
                form,
                structs.replace(selection, stream=f"{selection.stream}/part{part}", first_row=firsts[part]),
                self._before(part, selection.first_row + warmup) - firsts[part],
            )
            for part, source in enumerate(self.sources)
        ]

        def session(index: int) -> Session:
            position = selection.first_row + index
            part = self.cycle[position % len(self.cycle)]
            return parts[part](self._before(part, position) - firsts[part])

        return session

    def position(self, part: int, session: int) -> int:
        """The number in the whole mix of a part's own session number `session`."""
        lap, rest = divmod(session, len(self.places[part]))
        return lap * len(self.cycle) + self.places[part][rest]

    def _before(self, part: int, position: int) -> int:
        """How many of a part's sessions come before this position in the mix."""
        lap, place = divmod(position, len(self.cycle))
        return lap * len(self.places[part]) + bisect_left(self.places[part], place)


def mix(parts: list[Workload], weights: tuple[float, ...]) -> Workload:
    counts = _counts(weights)
    turns = sorted(((turn + 0.5) / count, part) for part, count in enumerate(counts) for turn in range(count))
    cycle = [part for _, part in turns]
    places: list[list[int]] = [[] for _ in parts]
    for place, part in enumerate(cycle):
        places[part].append(place)
    source = Mix(tuple(part.source for part in parts), cycle, places, sum(bool(part.rows) for part in parts))
    requests = [count * part.mean_turns for count, part in zip(counts, parts, strict=True)]
    shares = [(amount / sum(requests), part) for amount, part in zip(requests, parts, strict=True)]
    return Workload(
        digest=hashlib.sha256(repr((counts, [part.digest for part in parts])).encode()).hexdigest()[:16],
        source=source,
        longest=max(part.longest for part in parts),
        mean_input=sum(share * part.mean_input for share, part in shares),
        mean_output=sum(share * part.mean_output for share, part in shares),
        mean_turns=sum(requests) / len(cycle),
        think_s=max(part.think_s for part in parts),
        width=max(part.width for part in parts),
        has_schemas=any(part.has_schemas for part in parts),
        has_strict_tools=any(part.has_strict_tools for part in parts),
        forms=tuple(form for form in parts[0].forms if all(form in part.forms for part in parts)),
        rows=min((source.position(number, part.rows) for number, part in enumerate(parts) if part.rows), default=None),
        batch=max(part.batch for part in parts),
        images=max(part.images for part in parts),
        seeded=any(part.seeded for part in parts),
        skipped=dict(sum((Counter(part.skipped) for part in parts), Counter[str]())),
        notes=tuple(f"part {number}: {note}" for number, part in enumerate(parts, 1) for note in part.notes),
    )


def _counts(weights: tuple[float, ...]) -> list[int]:
    """Each part's places in the cycle: exactly in proportion, unless that needs too long a cycle."""
    counts = [max(round(weight * 1e6), 1) for weight in weights]
    divisor = gcd(*counts)
    if sum(counts) // divisor <= CYCLE:
        return [count // divisor for count in counts]
    return [max(round(CYCLE * weight / sum(weights)), 1) for weight in weights]
