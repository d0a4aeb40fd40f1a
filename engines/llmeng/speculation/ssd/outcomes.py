"""The draft's work: answer from what it has prepared, then prepare for the verification of that answer."""

from array import array

import torch

from engines.llmeng.batch import Chunk
from engines.llmeng.model.inputs import as_rows
from engines.llmeng.model.runner import Runner
from engines.llmeng.settings import Settings
from engines.llmeng.speculation.ssd.messages import Ask, Guesses

FAN_OUT = 3  # outcomes for each number of accepted guesses, if MOST_OUTCOMES allows
MOST_OUTCOMES = 32  # for all sequences; each is a row in every pass of the draft
SPARE_BLOCKS = 2 * MOST_OUTCOMES  # An outcome's guesses may cross the end of one block.


class Outcomes:
    """The cache's last SPARE_BLOCKS are for the outcomes. The others have the numbers of the model's."""

    def __init__(self, runner: Runner, settings: Settings) -> None:
        self._runner = runner
        self._settings = settings
        self._prepared: dict[tuple[int, int, int], list[int]] = {}  # by seat, and the newest token's position and id

    def answer(self, ask: Ask) -> Guesses:
        if ask.reading:
            self._runner.launch(ask.reading)()
        prepared = {key: guesses for key, guesses in self._prepared.items() if key[0] in ask.continuing}
        found = [prepared.get((tail.seat, tail.start + 1, tail.tokens[1])) for tail, _ in ask.tails]
        missed = [
            (
                Chunk(
                    tail.tokens[:1],
                    tail.start,
                    tail.blocks,
                    tail.seat,
                    tail.sampling,
                    guesses=tail.tokens[1:],
                    forced=1,
                ),
                count,
            )
            for (tail, count), guesses in zip(ask.tails, found, strict=True)
            if guesses is None
        ]
        drafted = iter(self._draft(missed))
        tokens = [(guesses or next(drafted))[:count] for (_, count), guesses in zip(ask.tails, found, strict=True)]
        return Guesses(tokens, hits=len(found) - len(missed))

    @torch.inference_mode()
    def prepare(self, ask: Ask, answer: Guesses) -> None:
        verified = [
            Chunk(tail.tokens[1:], tail.start + 1, tail.blocks, tail.seat, tail.sampling, guesses=guesses)
            for (tail, _), guesses in zip(ask.tails, answer.tokens, strict=True)
        ]
        rows, count = as_rows(verified), self._settings.draft_tokens
        fan_out = min(FAN_OUT, min(MOST_OUTCOMES, self._settings.max_rows) // max(1, len(rows)))
        self._prepared = {}
        if not (rows and fan_out) and not answer.hits:  # After a hit, only an outcome's blocks hold the newest tokens.
            return
        likeliest = [
            (row, token)
            for tokens in self._likeliest(verified, fan_out)
            for row, token in zip(rows, tokens, strict=True)
            if row.start + 1 + count < self._settings.max_context
        ]
        outcomes = self._branch(likeliest)
        for outcome, guesses in zip(outcomes, self._draft([(each, count) for each in outcomes]), strict=True):
            self._prepared[outcome.seat, outcome.start, outcome.tokens[0]] = guesses

    def _likeliest(self, verified: list[Chunk], count: int) -> list[list[int]]:
        """For each rank and row, a token that may end the verification there: any but the guess, which would not.

        Sampling again without the winner ranks the tokens under the same noise that the model will draw.
        """
        runner, rows = self._runner, as_rows(verified)
        inputs, logits = runner.compute(rows)
        guessed = [token for chunk in verified for token in (*chunk.guesses, None)]
        ranks: list[list[int]] = []
        for _ in range(count):
            taken = [(row, token) for row, token in enumerate(ranks[-1] if ranks else guessed) if token is not None]
            logits[tuple(torch.tensor(taken, device=logits.device).T)] = -torch.inf
            ranks.append(runner.sample(rows, inputs, logits).tolist()[: len(rows)])
        return ranks

    def _branch(self, likeliest: list[tuple[Chunk, int]]) -> list[Chunk]:
        """For each token after a row, a chunk that writes only to spare blocks."""
        cache, outcomes, copies = self._runner.cache, [], []
        for (row, token), spare in zip(likeliest, range(cache.blocks - SPARE_BLOCKS, cache.blocks, 2), strict=False):
            whole, begun = divmod(row.start + 1, cache.block_size)
            copies += [(row.blocks[whole], spare)] if begun else []
            blocks = array("i", [*row.blocks[:whole], spare, spare + 1])
            outcomes.append(Chunk((token,), row.start + 1, blocks, row.seat, row.sampling))
        if copies:
            sources, targets = torch.tensor(copies, device=cache.kv.device).T
            by_block = torch.unflatten(cache.kv.view(torch.uint8), 3, (-1, cache.block_size))
            by_block[:, :, :, targets] = by_block[:, :, :, sources]
        return outcomes

    def _draft(self, starts: list[tuple[Chunk, int]]) -> list[list[int]]:
        """So many guesses after each chunk."""
        guesses: list[list[int]] = [[] for _ in starts]
        going = {index: chunk for index, (chunk, _) in enumerate(starts)}
        while going:
            tokens = self._runner.launch(list(going.values()))().tokens
            for (index, chunk), token in zip(list(going.items()), tokens, strict=True):
                guesses[index].append(token)
                going[index] = Chunk(
                    (token,), chunk.start + 1 + len(chunk.guesses), chunk.blocks, chunk.seat, chunk.sampling
                )
                if len(guesses[index]) == starts[index][1]:
                    del going[index]
        return guesses
