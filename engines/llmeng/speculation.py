"""Speculative decoding: guess a sequence's next tokens, and check all the guesses in one step.

Each guess is a chunk of its own, and a token is sampled after it as usual. That token counts if the guesses up to it
equal the tokens sampled before it. A draw depends only on logits, seed and position, so the output is what it would
have been without guessing, at any temperature.
"""

from array import array
from typing import Protocol

from msgspec.structs import replace

from engines.llmeng.batch import Batch, Chunk, Executor, Sampled
from engines.llmeng.messages import Stats, Token
from engines.llmeng.scheduling.blocks import BlockPool
from engines.llmeng.scheduling.guide import Grammars
from engines.llmeng.scheduling.scheduler import Owner, Scheduler, Sequence
from engines.llmeng.settings import Settings

NGRAM_SIZES = (4, 3, 2)


class Drafter(Protocol):
    def draft(self, batch: Batch, sequences: list[Sequence], wanted: dict[int, int]) -> dict[int, list[int]]:
        """Sees every batch before it runs. For some of its chunks, by index, guess up to so many next tokens."""


class NgramDrafter:
    """Guesses that what followed the sequence's last few tokens, when they last occurred, will follow again."""

    def draft(self, batch: Batch, sequences: list[Sequence], wanted: dict[int, int]) -> dict[int, list[int]]:
        return {index: continuation(sequences[index].tokens, count) for index, count in wanted.items()}


def continuation(tokens: "array[int]", count: int) -> list[int]:
    text, width = tokens.tobytes(), tokens.itemsize
    for size in NGRAM_SIZES:
        tail, end = text[-size * width :], len(text) - width
        while (at := text.rfind(tail, 0, end)) >= 0:
            if at % width == 0:
                following = tokens[at // width + size :][:count].tolist()
                return (following * count)[:count]  # If it reaches the end, the text is in a loop.
            end = at + len(tail) - 1
    return []


class ModelDrafter:
    """A smaller model, whose cache has the same blocks. It draws with the same seeds, so it often draws the same."""

    def __init__(self, executor: Executor, max_batch_tokens: int) -> None:
        self._executor = executor
        self._max_batch_tokens = max_batch_tokens
        self._last_guess_at: dict[Sequence, int] = {}

    def draft(self, batch: Batch, sequences: list[Sequence], wanted: dict[int, int]) -> dict[int, list[int]]:
        chunks = [replace(chunk, targets=(), sampling=replace(chunk.sampling, logprobs=None)) for chunk in batch]
        missed = [  # The last guess is never fed to the draft, so there is a gap if it was right.
            replace(chunk, tokens=sequence.tokens[chunk.start - 1 : chunk.start], start=chunk.start - 1)
            for chunk, sequence in zip(chunks, sequences, strict=True)
            if len(chunk.tokens) == 1 and self._last_guess_at.get(sequence) == chunk.start - 1
        ]
        if sum(len(chunk.tokens) for chunk in missed + chunks) > self._max_batch_tokens:
            self._executor.launch(missed)()
            missed = []
        tokens = self._executor.launch(missed + chunks)().tokens[len(missed) :]
        guesses = {index: [tokens[index]] for index in wanted}
        while unfinished := [index for index, count in wanted.items() if len(guesses[index]) < count]:
            following = [
                replace(chunks[index], tokens=guesses[index][-1:], start=chunks[index].start + len(guesses[index]))
                for index in unfinished
            ]
            for index, token in zip(unfinished, self._executor.launch(following)().tokens, strict=True):
                guesses[index].append(token)
        self._last_guess_at = {sequences[index]: batch[index].start + count for index, count in wanted.items()}
        return guesses


class SpeculativeScheduler(Scheduler):
    """Guesses need the values of all earlier tokens, so `update` must be called before the next `schedule`."""

    def __init__(self, settings: Settings, pool: BlockPool, drafter: Drafter, grammars: Grammars | None = None) -> None:
        super().__init__(settings, pool, grammars)
        self._drafter = drafter
        self._guesses: dict[int, int] = {}  # by index in the batch; each follows the chunk that it continues
        self._drafted = self._accepted = 0

    @property
    def plans_ahead(self) -> bool:
        return False

    def stats(self) -> Stats:
        return replace(super().stats(), draft_tokens=self._drafted, accepted_tokens=self._accepted)

    def schedule(self) -> tuple[Batch, list[Owner]]:
        """Guesses take only the tokens and blocks that are left over."""
        plain, plain_owners = super().schedule()
        if not plain:
            return [], []
        budget = self._settings.max_batch_tokens - sum(len(chunk.tokens) for chunk in plain)
        wanted = {}
        for index, (chunk, (sequence, counts)) in enumerate(zip(plain, plain_owners, strict=True)):
            if counts and len(chunk.tokens) == 1 and (count := self._make_room(sequence, budget)):
                wanted[index] = count
                budget -= count
        guesses = self._drafter.draft(plain, [sequence for sequence, _ in plain_owners], wanted)

        batch: Batch = []
        owners: list[Owner] = []
        self._guesses = {}
        for index, (chunk, owner) in enumerate(zip(plain, plain_owners, strict=True)):
            batch.append(chunk)
            owners.append(owner)
            request = owner[0].request
            for start, token in enumerate(guesses.get(index, ()), chunk.start + 1):
                self._guesses[len(batch)] = token
                banned = request.stop_ids if start + 1 - len(request.prompt) < request.min_tokens else ()
                batch.append(Chunk((token,), start, chunk.blocks, chunk.seat, chunk.sampling, banned))
                owners.append((owner[0], False))
        return batch, owners

    def update(self, owners: list[Owner], sampled: Sampled) -> list[Token]:
        self._drafted += len(self._guesses)
        for index, guess in self._guesses.items():
            sequence, follows_right_ones = owners[index - 1]
            if follows_right_ones and guess == sampled.tokens[index - 1] and guess not in sequence.request.stop_ids:
                owners[index] = (sequence, True)
                sequence.computed += 1
                sequence.length += 1
                self._accepted += 1
        return super().update(owners, sampled)

    def _make_room(self, sequence: Sequence, budget: int) -> int:
        """For how many guesses. A sequence with a guide gets none, as each would need a constraint of its own."""
        if sequence.guide:
            return 0
        count = min(self._settings.draft_tokens, budget, sequence.limit - sequence.length)
        size = self._pool.block_size
        while sequence.computed + count > len(sequence.blocks) * size and (block := self._pool.take(1)):
            sequence.blocks.extend(block)
        return min(count, len(sequence.blocks) * size - sequence.computed)
