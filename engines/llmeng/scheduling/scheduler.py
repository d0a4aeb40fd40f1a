"""Decides what each step computes.

It advances by token counts and accepts token values up to one step late, so the next batch can be planned while
the device runs this one. The device runs batches in order, which makes it safe to reuse a block or a seat as soon
as it is released.
"""

from array import array
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING

from engines.llmeng.batch import HELD, PENDING, Batch, Chunk, Constraints, Sampled, Verified
from engines.llmeng.messages import Generate, Logprobs, Stats, Token
from engines.llmeng.scheduling.admission import WaitingLine
from engines.llmeng.scheduling.blocks import BlockPool, block_key, root_key
from engines.llmeng.scheduling.grammars import Grammars
from engines.llmeng.scheduling.guide import Guide
from engines.llmeng.scheduling.states import KeptStates
from engines.llmeng.settings import Settings

if TYPE_CHECKING:
    from llguidance import LLMatcher

GRAMMAR_POLL_S = 0.005
ENOUGH_PROMPT_TOKENS = 2048
"""They keep a GPU busy. One more prompt in the step would hardly start sooner, and would delay those already in it."""


class Sequence:
    """A request that has left the waiting line. Always len(tokens) <= length <= limit, and computed <= length."""

    def __init__(self, request: Generate, matcher: "LLMatcher | None" = None) -> None:
        self.request = request
        self.guide = Guide(request, matcher) if request.rules or (request.min_tokens and request.stop_ids) else None
        self.tokens = array("i", request.prompt)  # those whose values are known
        self.length = len(self.tokens)  # also counts those being sampled
        self.unsure = 0  # guesses being verified; `length` and `computed` grow by those that are accepted
        self.steps = 0  # that have sampled for it since it took its seat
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
        kept = settings.kept_states if settings.prefix_cache else 0
        self._states = KeptStates(kept, pool.block_size, cuts_prompts=settings.chunked_prefill) if kept else None
        self._waiting = WaitingLine(settings.policy)
        self._next: deque[Sequence] = deque()  # preempted, or chosen and short of room: nothing overtakes these
        self._running: dict[int, Sequence] = {}  # oldest first
        self._compiling: dict[int, Generate] = {}  # They join the waiting line once their grammars are ready.
        self._matchers: dict[int, Future[LLMatcher]] = {}  # by request, until it leaves the line
        self._backlog = False  # from when more is waiting than a step holds, until nothing is
        self._seats = list(reversed(range(settings.max_running)))
        self._preemptions = self._prefix_hits = self._prefix_queries = self._guessed = self._accepted = 0

    @property
    def idle(self) -> bool:
        return not (self._running or self._next or self._waiting or self._compiling)

    @property
    def running(self) -> int:
        return len(self._running)

    def stats(self) -> Stats:
        usage = 1 - self._pool.available / self._pool.count
        waiting = len(self._waiting) + len(self._next) + len(self._compiling)
        counts = self._preemptions, self._prefix_hits, self._prefix_queries, self._guessed, self._accepted
        return Stats(len(self._running), waiting, usage, *counts)

    def add(self, request: Generate) -> None:
        if self._grammars and request.rules and request.rules.grammar:
            self._matchers[request.request] = compiled = self._grammars.compile(request.rules.grammar)
            if not compiled.done():
                self._compiling[request.request] = request
                return
        self._waiting.add(request)

    def abort(self, request: int) -> None:
        self._waiting.discard(request)
        self._compiling.pop(request, None)
        if compiled := self._matchers.pop(request, None):
            compiled.cancel()
        sequence = self._running.get(request) or next((s for s in self._next if s.request.request == request), None)
        if sequence:
            self._finish(sequence)

    def reset_prefix_cache(self) -> bool:
        if (forgotten := self._pool.forget_prefixes()) and self._states:
            self._states.clear()
        return forgotten

    def schedule(self) -> tuple[Batch, list[Owner]]:
        """Continue the running sequences, oldest first, then admit others while tokens, seats and blocks last."""
        if self._compiling:
            self._line_up(timeout=0 if self._running or self._next or self._waiting else GRAMMAR_POLL_S)
        budget = self._settings.max_batch_tokens
        preemptions = self._preemptions
        planned: list[tuple[Chunk, Owner]] = []
        for sequence in list(self._running.values()):
            unfinished = sequence.seat is not None and sequence.length + sequence.unsure < sequence.limit
            if budget and unfinished and self._grow(sequence):
                planned.append(self._advance(sequence, budget))
                budget -= len(planned[-1][0].tokens)
        self._backlog |= self._waiting.tokens > budget
        prompts = sum(len(chunk.tokens) for chunk, _ in planned if len(chunk.tokens) > 1)
        # After a preemption there is no room, and the victim's last token may not have arrived.
        while budget and preemptions == self._preemptions and (self._backlog or prompts < ENOUGH_PROMPT_TOKENS):
            if not (admitted := self._admit(budget)):
                break
            planned.append(self._advance(admitted, budget))
            budget -= len(planned[-1][0].tokens)
            prompts += len(planned[-1][0].tokens)
        self._backlog &= bool(self._waiting)
        planned.sort(key=lambda pair: len(pair[0].tokens) > 1)
        return [chunk for chunk, _ in planned], [owner for _, owner in planned]

    def make_room(self, sequence: Sequence, guesses: int) -> int:
        """For how many of the guesses, after the token just scheduled. Nothing is preempted for them."""
        size, end = self._pool.block_size, sequence.computed + sequence.unsure
        count = min(guesses, sequence.limit - sequence.length - sequence.unsure)
        while end + count > len(sequence.blocks) * size and (block := self._pool.take(1)):
            sequence.blocks.extend(block)
        return min(count, len(sequence.blocks) * size - end)

    def constraints(self, batch: Batch, owners: list[Owner], guesses: dict[int, list[int]]) -> Constraints:
        """For the newest batch, once all before it have been accepted. `guesses` are by index of chunk."""
        constraints, matchers, row = Constraints(), [], 0
        for index, (chunk, (sequence, _)) in enumerate(zip(batch, owners, strict=True)):
            if chunk.constrained and (guide := sequence.guide) and not sequence.finished:
                own = guesses.get(index, [])
                constraints.rows += guide.constraints(row, own)
                if guide.matcher:
                    matchers.append((guide.matcher, own))
                    constraints.masked += range(row, row + 1 + len(own))
            row += 1 + len(chunk.guesses)
        if self._grammars and matchers:
            constraints.masks = self._grammars.masks(matchers)
        return constraints

    def update(self, owners: list[Owner], sampled: Sampled) -> list[Token]:
        """Accept a batch's tokens. It must be called before the next `schedule` but one."""
        tokens = []
        for index, scores in sampled.target_logprobs.items():
            owners[index][0].prompt_logprobs += scores
        for index, ((sequence, counts), token) in enumerate(zip(owners, sampled.tokens, strict=True)):
            if not counts or sequence.finished:
                continue
            if index in sampled.verified:
                tokens += self._keep_guesses(sequence, sampled.verified[index])
            if not sequence.finished:
                tokens.append(self._keep(sequence, token, sampled.logprobs.get(index)))
        return tokens

    def _keep_guesses(self, sequence: Sequence, verified: Verified) -> list[Token]:
        self._guessed += verified.guesses
        self._accepted += len(verified.accepted)
        sequence.unsure -= verified.guesses
        sequence.length += len(verified.accepted)
        sequence.computed += len(verified.accepted)
        return [self._keep(sequence, *each) for each in verified.accepted if not sequence.finished]

    def _keep(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> Token:
        request = sequence.request
        scores = (
            sequence.prompt_logprobs if request.score_prompt and len(sequence.tokens) == len(request.prompt) else None
        )
        if reason := sequence.accept(token):
            self._finish(sequence)
        return Token(request.request, token, sequence.cached_tokens or 0, reason, logprobs, scores)

    def _line_up(self, timeout: float) -> None:
        """Let the requests whose grammars are ready wait with the others."""
        if timeout:
            wait({self._matchers[request] for request in self._compiling}, timeout, FIRST_COMPLETED)
        for request in [each for each in self._compiling if self._matchers[each].done()]:
            self._waiting.add(self._compiling.pop(request))

    def _grow(self, sequence: Sequence) -> bool:
        """Find room for the sequence's newest token, preempting the youngest sequences, itself last."""
        while sequence.length + sequence.unsure > len(sequence.blocks) * self._pool.block_size:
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
            request = self._waiting.pop()
            compiled = self._matchers.pop(request.request, None)
            self._next.append(Sequence(request, compiled.result() if compiled else None))
        sequence, size = self._next[0], self._pool.block_size
        shared: list[int] = []
        looks_up = self._settings.prefix_cache and not sequence.scoring  # The cache holds no logits.
        if looks_up:
            reusable = (sequence.length - 1) // size  # the last token is always computed, for its logits
            shared = self._pool.match(self._key(sequence, index) for index in range(reusable))
        matched = len(shared) * size
        if self._states:
            del shared[self._states.usable(sequence.keys[: len(shared)]) :]
        hits = len(shared) * size
        if not self._settings.chunked_prefill and sequence.length - hits > budget:
            return None
        blocks = self._pool.take(-(-sequence.length // size) - len(shared), shared)
        if blocks is None:
            return None

        self._running[sequence.request.request] = self._next.popleft()
        sequence.seat, sequence.steps = self._seats.pop(), 0
        if self._states:
            self._states.seat(sequence.seat, hits, matched, sequence.length)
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
        assert sequence.seat is not None
        end = min(sequence.length, start + budget)
        sequence.computed = end = self._states.chunk_end(sequence.seat, start, end) if self._states else end
        # A step of single tokens may read the cache before it writes to it, so such a token is offered a step later.
        self._publish(sequence, end if end - start > 1 else start)
        tokens = sequence.tokens[start:end] or (HELD if sequence.unsure else PENDING,)
        chunk = Chunk(tokens, start, sequence.blocks, sequence.seat, request.sampling)
        if self._states:
            self._states.mark(chunk, sequence.keys)
        if sequence.scoring:
            chunk.targets = sequence.tokens[start + 1 : end + 1]
        if end < sequence.length:
            return chunk, (sequence, False)
        if sequence.guide:
            chunk.constrained = sequence.guide.constrains
        sequence.steps += 1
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
        self._seats.append(sequence.seat)
        sequence.seat = None

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence.seat is None:
            self._next.remove(sequence)
        else:
            self._vacate(sequence)
