"""Runs batches, one op at a time. A step is forward, constrain, sample, and accept if it has guesses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from engines.llmeng.batch import PENDING, Batch, Constraints, Sampled, Verified
from engines.llmeng.messages import Logprobs
from engines.llmeng.model.cache import Cache
from engines.llmeng.model.constraints import Constrainer
from engines.llmeng.model.decoder import final_states, forward
from engines.llmeng.model.inputs import Field, Inputs, Shape, as_rows, pack
from engines.llmeng.model.ops import TorchOps
from engines.llmeng.model.sharing import Sharing
from engines.llmeng.model.tails import Tails
from engines.llmeng.model.weights import Weights

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
SCORED_AT_ONCE = 128  # tokens; each takes a row of logits in float32

Scores = tuple[Tensor, Tensor, Tensor]  # the chosen tokens' logprobs, and the best tokens' logprobs and ids


@dataclass
class _Step:
    batch: Batch
    rows: Batch  # the same list, unless there are guesses
    inputs: Inputs
    logits: Tensor
    scored: list[tuple[int, Scores]]  # the targets' scores, by row
    wait: Callable[[], Sampled] = field(init=False)  # once it has been sampled


class Runner:
    overlaps = False

    def __init__(self, ops: TorchOps, weights: Weights, cache: Cache) -> None:
        self.ops = ops
        self.weights = weights
        self.cache = cache
        self.constrainer = Constrainer()
        self.tails = Tails(cache)
        self._is_draft = self._has_draft = False
        self._unconstrained: _Step | None = None

    def draft_for(self, target: "Runner") -> None:
        """From now on, read the target's newest tokens on the device, and leave guesses there for it."""
        self.tails, self._is_draft, target._has_draft = target.tails, True, True

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Callable[[], Sampled]:
        self.cache.copy_states(batch)
        rows = as_rows(batch) if any(chunk.guesses for chunk in batch) else batch
        scored: list[tuple[int, Scores]] = []
        outputs = self._compute_and_score(rows, scored) if any(chunk.targets for chunk in batch) else self.compute(rows)
        step = _Step(batch, rows, *outputs, scored)
        if any(chunk.constrained for chunk in batch):
            self._unconstrained = step
            return lambda: step.wait()
        return self._finish(step, self.sample(rows, *outputs))

    @torch.inference_mode()
    def constrain(self, constraints: Constraints) -> None:
        step, self._unconstrained = self._unconstrained, None
        assert step
        logits = step.logits
        if any(chunk.sampling.logprobs is not None for chunk in step.batch):
            step.logits = logits.clone()  # Logprobs are those of the model.
        self.constrainer.apply(logits, constraints)
        step.wait = self._finish(step, self.sample(step.rows, step.inputs, logits))

    def compute(self, batch: Batch) -> tuple[Inputs, Tensor]:
        """The inputs and logits of a batch `as_rows`, both of which may be padded."""
        inputs = self.upload(batch)
        return inputs, forward(self.ops, self.weights, self.cache, inputs)

    def sample(self, batch: Batch, inputs: Inputs, logits: Tensor) -> Tensor:
        """A token for each row. The tensors are those that `compute` last gave."""
        return self.ops.sample(logits, inputs, self.cache.last_tokens)

    def upload(self, batch: Batch) -> Inputs:
        shape = Shape.of(batch)
        inputs = Inputs.view(torch.frombuffer(self.pack(batch, shape), dtype=torch.int32), shape)
        if has_held_tokens(batch):
            self.tails.place(inputs)
        return inputs

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Start copying to the host. The result waits for the copies."""
        return lambda: tensors

    def pack(self, batch: Batch, shape: Shape, sharing: Sharing | None = None) -> bytearray:
        cache = self.cache
        return pack(batch, shape, cache.block_size, cache.blocks * cache.block_size, cache.seats, sharing)

    def _finish(self, step: _Step, tokens: Tensor) -> Callable[[], Sampled]:
        """Accept guesses, score what was asked for, and start the copies to the host."""
        rows, tracked = step.rows, self._tracked(step)
        results = [tokens, *(tensor for _, scores in step.scored for tensor in scores)]
        asked = {row: chunk.sampling.logprobs for row, chunk in enumerate(rows) if chunk.sampling.logprobs is not None}
        if tracked:
            chunks = self.constrainer.send(np.array(tracked, np.int32))
            kept = self.tails.accept(chunks, step.inputs, tokens, self.cache.last_tokens, sure=not self._is_draft)
        if asked:
            slices = torch.split(self._indices(list(asked)), SCORED_AT_ONCE)
            parts = [_score(step.logits[each], tokens[each], max(asked.values())) for each in slices]
            results += [torch.cat(each) for each in zip(*parts, strict=True)]
        guessed, size, scored_rows = rows is not step.batch, len(rows), [row for row, _ in step.scored]
        download = self.download([*results, kept] if guessed else results)

        def wait() -> Sampled:
            ids, *rest = download()
            counts = rest.pop().tolist() if guessed else []
            sampled = Sampled(ids.tolist()[:size], {}, {})
            for index, row in enumerate(scored_rows):
                sampled.target_logprobs.setdefault(row, []).extend(_to_logprobs(*rest[3 * index : 3 * index + 3]))
            if asked:
                for (row, count), each in zip(asked.items(), _to_logprobs(*rest[-3:]), strict=True):
                    sampled.logprobs[row] = Logprobs(each.chosen, each.top[:count])
            return _by_chunk(sampled, tracked, counts) if guessed else sampled

        return wait

    def _tracked(self, step: _Step) -> list[tuple[int, int, int]]:
        """The chunks for `Tails.accept`: all, or none if nothing will read the tails that this step leaves."""
        if not (has_held_tokens(step.batch) if self._is_draft else self._has_draft or step.rows is not step.batch):
            return []
        tracked, row = [], 0
        for chunk in step.batch:
            tracked.append((row, len(chunk.guesses), chunk.forced))
            row += 1 + len(chunk.guesses)
        return tracked

    def _compute_and_score(self, batch: Batch, scored: list[tuple[int, Scores]]) -> tuple[Inputs, Tensor]:
        """Like `compute`, and adds to `scored` the scores of the chunks' targets, a slice at a time."""
        inputs, products, first = self.upload(batch), self.ops.products, 0
        states = final_states(self.ops, self.weights, self.cache, inputs, every_token=True)
        for row, chunk in enumerate(batch):
            for at in range(0, len(chunk.targets), SCORED_AT_ONCE):
                targets = self._indices(chunk.targets[at : at + SCORED_AT_ONCE])
                room = states.new_empty(len(targets), self.ops.config.vocab)
                logits = products.logits(states[first + at : first + at + len(targets)], self.weights.head, room)
                scored.append((row, _score(logits, targets, chunk.sampling.logprobs or 0)))
            first += len(chunk.tokens)
        last = states[inputs.rows[:, Field.LAST]]
        return inputs, products.logits(last, self.weights.head, self.ops.room_for_logits(last))

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(list(values)).to(self.cache.kv.device, non_blocking=True)


def has_held_tokens(batch: Batch) -> bool:
    return any(chunk.tokens[0] < PENDING for chunk in batch)


def _by_chunk(rows: Sampled, chunks: list[tuple[int, int, int]], kept: list[int]) -> Sampled:
    """From what was sampled for each row."""
    sampled = Sampled([], {}, {})
    for index, ((first, guesses, _), count) in enumerate(zip(chunks, kept, strict=True)):
        last = first + count
        sampled.tokens.append(rows.tokens[last])
        if last in rows.logprobs:
            sampled.logprobs[index] = rows.logprobs[last]
        if first in rows.target_logprobs:
            sampled.target_logprobs[index] = rows.target_logprobs[first]
        if guesses:
            accepted = [(rows.tokens[row], rows.logprobs.get(row)) for row in range(first, last)]
            sampled.verified[index] = Verified(guesses, accepted)
    return sampled


def _score(logits: Tensor, chosen: Tensor, alternatives: int) -> Scores:
    logprobs = logits.float().log_softmax(dim=1).clamp_(min=LOWEST_LOGPROB)
    best = logprobs.topk(alternatives)
    return logprobs.gather(1, chosen[:, None].long())[:, 0], best.values, best.indices


def _to_logprobs(chosen: Tensor, best: Tensor, best_ids: Tensor) -> list[Logprobs]:
    rows = zip(chosen.tolist(), best_ids.tolist(), best.tolist(), strict=True)
    return [Logprobs(logprob, list(zip(ids, values, strict=True))) for logprob, ids, values in rows]
