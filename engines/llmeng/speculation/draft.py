"""A smaller model guesses, on the model's device. It draws with the same seeds, so it often draws the same."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from engines.llmeng.batch import HELD, Batch, Chunk, Executor, Sampled
from engines.llmeng.messages import Sampling
from engines.llmeng.scheduling.scheduler import Sequence
from engines.llmeng.speculation.proposer import Proposal, Wanted


class _Progress(NamedTuple):
    blocks: "array[int]"  # A sequence gets a new array whenever it takes a seat.
    cached: int  # positions, at least
    guessed_at: int | None = None  # the sequence's `steps` when the draft last guessed for it


class DraftCache:
    """What a draft's cache holds. It has the model's block numbers, and is filled only once guesses are wanted."""

    def __init__(self, block_size: int, max_batch_tokens: int) -> None:
        self._block_size = block_size
        self._max_batch_tokens = max_batch_tokens
        self._seats: dict[int, _Progress] = {}
        self._keys: dict[int, bytes] = {}  # of the full blocks that others may share

    def catch_up(self, wanted: list[Wanted]) -> tuple[Batch, dict[int, bool]]:
        """One batch for the draft to read, and the decodes that it must then guess for, by index.

        With each goes whether the draft also guessed in that sequence's step before.
        A round of guessing starts by reading a sequence's last two tokens, so its cache needs those before them.
        """
        batch, ready, budget, size = [], {}, self._max_batch_tokens, self._block_size
        for index, (chunk, sequence, _) in enumerate(wanted):
            progress = self._seats.get(chunk.seat)
            if progress is None or progress.blocks is not sequence.blocks:
                progress = _Progress(sequence.blocks, self._shared_blocks(sequence) * size)
            needed, continues = chunk.start - 1, progress.guessed_at == sequence.steps - 1
            start = needed if continues else min(progress.cached, needed)
            end = min(needed, start + budget)
            for block in sequence.blocks[start // size :]:
                self._keys.pop(block, None)
            if end > start:
                batch.append(Chunk(sequence.tokens[start:end], start, chunk.blocks, chunk.seat, Sampling()))
                budget -= end - start
            if end > start + 1:  # Others can read what a chunk writes in the same step, but not a lone token's.
                full = slice(start // size, end // size)
                self._keys.update(zip(sequence.blocks[full], sequence.keys[full], strict=False))
            self._seats[chunk.seat] = _Progress(sequence.blocks, end, sequence.steps if end == needed else None)
            if end == needed:
                ready[index] = continues
        return sorted(batch, key=lambda chunk: len(chunk.tokens) > 1), ready

    def _shared_blocks(self, sequence: Sequence) -> int:
        """How many of those that the model found in the prefix cache the draft has filled too."""
        found = min((sequence.cached_tokens or 0) // self._block_size, len(sequence.keys))
        return next((n for n in range(found) if self._keys.get(sequence.blocks[n]) != sequence.keys[n]), found)


class DraftModel:
    """The guesses stay on the device, so the host waits neither for them nor for the step before."""

    needs_tokens = False

    def __init__(self, executor: Executor, cache: DraftCache) -> None:
        self._executor = executor
        self._cache = cache

    def propose(self, wanted: list[Wanted]) -> Proposal:
        reading, caught_up = self._cache.catch_up(wanted)
        ready = list(caught_up)
        if reading:
            self._executor.launch(reading)
        passes: list[tuple[list[int], Callable[[], Sampled]]] = []
        while ready := [index for index in ready if wanted[index].guesses > len(passes)]:
            passes.append((ready, self._executor.launch([_chunk(wanted[index].chunk, len(passes)) for index in ready])))

        def values() -> list[list[int]]:
            guesses: list[list[int]] = [[] for _ in wanted]
            for indices, wait in passes:
                for index, token in zip(indices, wait().tokens, strict=True):
                    guesses[index].append(token)
            return guesses

        counts = (each.guesses if index in caught_up else 0 for index, each in enumerate(wanted))
        return Proposal([[HELD - 1 - n for n in range(count)] for count in counts], values, bool(reading))


def _chunk(decode: Chunk, made: int) -> Chunk:
    """What the draft reads after making so many guesses."""
    sampling = decode.sampling if decode.sampling.logprobs is None else replace(decode.sampling, logprobs=None)
    if made:
        return Chunk((HELD - made,), decode.start + made, decode.blocks, decode.seat, sampling)
    # The token before the newest may be the last guess of the round before, which the draft has not read.
    return Chunk((HELD + 1,), decode.start - 1, decode.blocks, decode.seat, sampling, guesses=(HELD,), forced=1)
