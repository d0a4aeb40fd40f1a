"""Decides what each step computes.

It advances by token counts and accepts token values up to one step late, so the next batch can be planned while
the device runs this one. The device runs batches in order, which makes it safe to reuse a block or a seat as soon
as it is released.
"""

from array import array
from collections import deque

from engines.llmeng.batch import PENDING, Batch, Chunk, Sampled
from engines.llmeng.messages import Generate, Logprobs, Stats, Token
from engines.llmeng.scheduling.admission import WaitingLine
from engines.llmeng.scheduling.blocks import BlockPool, block_key, root_key
from engines.llmeng.scheduling.guide import Grammars, Guide
from engines.llmeng.settings import Settings


class Sequence:
    """A request that has left the waiting line. Always len(tokens) <= length <= limit, and computed <= length."""

    def __init__(self, request: Generate, grammars: Grammars | None = None) -> None:
        self.request = request
        self.guide = Guide(request.rules, request.prompt, grammars) if request.rules else None
        self.tokens = array("i", request.prompt)  # those whose values are known
        self.length = len(self.tokens)  # also counts those being sampled
        self.limit = self.length + request.max_tokens
        self.computed = 0  # positions whose keys and values are in the cache, or on their way
        self.blocks = array("i")
        self.keys: list[bytes] = []
        self.published = 0  # blocks offered to the prefix cache
        self.seat: int | None = None
        self.cached_tokens: int | None = None
        self.prompt_logprobs: list[Logprobs] = []
        self.finished = False

    @property
    def scoring(self) -> bool:
        return self.request.score_prompt and self.length == len(self.request.prompt)

    def accept(self, token: int) -> str | None:
        """Why the sequence ends with this token, if it does."""
        self.tokens.append(token)
        ends = token in self.request.stop_ids
        if self.guide and not ends:
            self.guide.add(token)
        if self.guide and self.guide.stuck:
            return "length"
        return "stop" if ends else "length" if len(self.tokens) == self.limit else None


Owner = tuple[Sequence, bool]
"""Whose a chunk is, and whether its sampled token counts: not if the chunk stops short of its prompt's end."""


class Scheduler:
    def __init__(self, settings: Settings, pool: BlockPool, grammars: Grammars | None = None) -> None:
        self._grammars = grammars
        self._settings = settings
        self._pool = pool
        self._waiting = WaitingLine(settings.policy)
        self._next: deque[Sequence] = deque()  # preempted, or chosen and short of room: nothing overtakes these
        self._running: dict[int, Sequence] = {}  # oldest first
        self._guided: set[Sequence] = set()  # those of them whose next token depends on the values of all before it
        self._seats = list(reversed(range(settings.max_running)))
        self._preemptions = self._prefix_hits = self._prefix_queries = 0

    @property
    def idle(self) -> bool:
        return not (self._running or self._next or self._waiting)

    @property
    def plans_ahead(self) -> bool:
        """Whether the next batch may be scheduled before the last one's tokens are known."""
        return not self._guided

    def stats(self) -> Stats:
        usage = 1 - self._pool.available / self._pool.count
        waiting = len(self._waiting) + len(self._next)
        return Stats(len(self._running), waiting, usage, self._preemptions, self._prefix_hits, self._prefix_queries)

    def add(self, request: Generate) -> None:
        self._waiting.add(request)

    def abort(self, request: int) -> None:
        self._waiting.discard(request)
        sequence = self._running.get(request) or next((s for s in self._next if s.request.request == request), None)
        if sequence:
            self._finish(sequence)

    def reset_prefix_cache(self) -> bool:
        return self._pool.forget_prefixes()

    def schedule(self) -> tuple[Batch, list[Owner]]:
        """Continue the running sequences, oldest first, then admit others while tokens, seats and blocks last."""
        budget = self._settings.max_batch_tokens
        preemptions = self._preemptions
        planned: list[tuple[Chunk, Owner]] = []
        for sequence in list(self._running.values()):
            if budget and sequence.seat is not None and sequence.length < sequence.limit and self._grow(sequence):
                planned.append(self._advance(sequence, budget))
                budget -= len(planned[-1][0].tokens)
        # After a preemption there is no room, and the victim's last token may not have arrived.
        while budget and preemptions == self._preemptions and (admitted := self._admit(budget)):
            planned.append(self._advance(admitted, budget))
            budget -= len(planned[-1][0].tokens)
        planned.sort(key=lambda pair: len(pair[0].tokens) > 1)
        return [chunk for chunk, _ in planned], [owner for _, owner in planned]

    def update(self, owners: list[Owner], sampled: Sampled) -> list[Token]:
        """Accept a batch's tokens. It must be called before the next `schedule` but one."""
        tokens = []
        for index, scores in sampled.target_logprobs.items():
            owners[index][0].prompt_logprobs += scores
        for index, ((sequence, counts), token) in enumerate(zip(owners, sampled.tokens, strict=True)):
            if not counts or sequence.finished:
                continue
            request = sequence.request
            scored = request.score_prompt and len(sequence.tokens) == len(request.prompt)
            if reason := sequence.accept(token):
                self._finish(sequence)
            logprobs = sampled.logprobs.get(index), sequence.prompt_logprobs if scored else None
            tokens.append(Token(request.request, token, sequence.cached_tokens or 0, reason, *logprobs))
        return tokens

    def _grow(self, sequence: Sequence) -> bool:
        """Find room for the sequence's newest token, preempting the youngest sequences, itself last."""
        while sequence.length > len(sequence.blocks) * self._pool.block_size:
            if block := self._pool.take(1):
                sequence.blocks.extend(block)
                continue
            youngest = next(reversed(self._running.values()))
            self._vacate(youngest)
            self._next.appendleft(youngest)
            self._preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self, budget: int) -> Sequence | None:
        """Seat the next sequence, with blocks for all of its prompt so that a prefill never preempts."""
        if not self._seats or not (self._next or self._waiting):
            return None
        if not self._next:
            self._next.append(Sequence(self._waiting.pop(), self._grammars))
        sequence, size = self._next[0], self._pool.block_size
        shared: list[int] = []
        looks_up = self._settings.prefix_cache and not sequence.scoring  # The cache holds no logits.
        if looks_up:
            reusable = (sequence.length - 1) // size  # the last token is always computed, for its logits
            shared = self._pool.match(self._key(sequence, index) for index in range(reusable))
        hits = len(shared) * size
        if not self._settings.chunked_prefill and sequence.length - hits > budget:
            return None
        blocks = self._pool.take(-(-sequence.length // size) - len(shared), shared)
        if blocks is None:
            return None

        self._running[sequence.request.request] = self._next.popleft()
        sequence.seat = self._seats.pop()
        if sequence.guide and sequence.guide.needs_tokens:
            self._guided.add(sequence)
        if sequence.scoring:  # again from the start, after a preemption
            sequence.prompt_logprobs = []
        sequence.blocks = array("i", blocks)
        sequence.computed, sequence.published = hits, len(shared)
        if sequence.cached_tokens is None:  # finding one's own blocks again after a preemption is no hit
            sequence.cached_tokens = hits
            self._prefix_hits += hits
            self._prefix_queries += sequence.length if looks_up else 0
        return sequence

    def _advance(self, sequence: Sequence, budget: int) -> tuple[Chunk, Owner]:
        request, start = sequence.request, sequence.computed
        sequence.computed = end = min(sequence.length, start + budget)
        # A step of single tokens may read the cache before it writes to it, so such a token is offered a step later.
        self._publish(sequence, end if end - start > 1 else start)
        assert sequence.seat is not None
        chunk = Chunk(sequence.tokens[start:end] or (PENDING,), start, sequence.blocks, sequence.seat, request.sampling)
        if sequence.scoring:
            chunk.targets = sequence.tokens[start + 1 : end + 1]
        if end < sequence.length:
            return chunk, (sequence, False)
        if end - len(request.prompt) < request.min_tokens:
            chunk.banned = request.stop_ids
        if sequence.guide:
            chunk.constraint = sequence.guide.constraint()
        sequence.length += 1
        return chunk, (sequence, True)

    def _publish(self, sequence: Sequence, end: int) -> None:
        """Offer full blocks for reuse, even within this batch: each layer stores all keys before it attends."""
        if self._settings.prefix_cache:
            while sequence.published < end // self._pool.block_size:
                self._pool.publish(sequence.blocks[sequence.published], self._key(sequence, sequence.published))
                sequence.published += 1

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys, size = sequence.keys, self._pool.block_size
        if index == len(keys):
            parent = keys[-1] if keys else root_key(sequence.request.cache_salt)
            keys.append(block_key(parent, sequence.tokens[index * size : (index + 1) * size].tobytes()))
        return keys[index]

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.seat is not None
        del self._running[sequence.request.request]
        self._pool.release(sequence.blocks)
        self._guided.discard(sequence)
        self._seats.append(sequence.seat)
        sequence.seat = None

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence.seat is None:
            self._next.remove(sequence)
        else:
            self._vacate(sequence)
