"""Sessions of which only lengths were recorded, and perhaps an id for each block of a prompt. The text is synthetic."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from workloads.definition import MAX_TOKENS, FileData
from workloads.request import History, Prompt, PromptForm, Request, Selection, Session
from workloads.sources.agents.timeline import Span, Step, pause_note, session_facts, steps_of
from workloads.tokenizer.vocabulary import Vocabulary, WordIndices, load_vocabulary
from workloads.workload import NO_OUTPUT, TOO_LONG, OpenOptions, Workload, no_usable_row

Ids = NDArray[np.uint64]
NO_IDS: Ids = np.zeros(0, np.uint64)
_NO_CALL = -1


class Call(NamedTuple):
    input_tokens: int
    output_tokens: int
    ids: Ids = NO_IDS


class _Branch(NamedTuple):
    """A call's prompt: the first `kept` blocks of an earlier call's, its `new` blocks, and a last, partial one."""

    input_tokens: int
    output_tokens: int
    base: int  # the call that first had the last of the kept blocks
    kept: int
    new: Ids
    last_id: int | None
    root: int  # equal for prompts that begin with the same block
    shared_tokens: int


class _Recorded(NamedTuple):
    start: float
    steps: list[Step[_Branch]]
    block_size: int


@dataclass
class BlockSessions:
    """Collects a file's sessions, and keeps of each prompt only what is new."""

    file: FileData
    options: OpenOptions
    skipped: Counter[str] = field(default_factory=Counter)
    _recorded: list[_Recorded] = field(default_factory=list)
    _roots: dict[tuple[int, ...], int] = field(default_factory=dict)
    _global_ids: set[int] = field(default_factory=set)

    def usable(self, call: Call) -> Call | None:
        output = min(call.output_tokens, self.file.max_output or MAX_TOKENS)
        too_long = call.input_tokens + output > min(self.options.context or MAX_TOKENS, MAX_TOKENS)
        reason = "empty prompt" if not call.input_tokens else NO_OUTPUT if not output else too_long and TOO_LONG
        if reason:
            self.skipped[reason] += 1
        return None if reason else call._replace(output_tokens=output)

    def add(self, spans: list[Span[Call]], block_size: int = 1, *, is_global: bool = False) -> None:
        """With `is_global`, its ids mean the same in every other such session."""
        if steps := steps_of(spans, self.file, self.skipped):
            branches = self._branches([step.call for step in steps], block_size, is_global)
            linked = [Step(branch, step.after, step.pause_s) for branch, step in zip(branches, steps, strict=True)]
            self._recorded.append(_Recorded(min(span.start for span in spans), linked, block_size))

    def _branches(self, calls: list[Call], size: int, is_global: bool) -> Iterator[_Branch]:
        children: dict[tuple[int, int, int], int] = {}  # by the call that it leaves, the depth there, and the next id
        new_ids: list[Ids] = []
        path: list[tuple[int, int]] = []  # the calls that first had the previous prompt's blocks, and from which depth
        previous = NO_IDS
        for number, call in enumerate(calls):
            ids = call.ids[: (call.input_tokens - 1) // size]  # a prompt keeps at least one token of its own
            depth = _common(ids, previous)
            while path and path[-1][1] >= depth:
                path.pop()
            base = path[-1][0] if path else _NO_CALL
            while depth < len(ids) and (child := children.setdefault((base, depth, int(ids[depth])), number)) != number:
                path.append((base := child, depth))
                depth += _common(ids[depth:], new_ids[child])
            new_ids.append(ids[depth:].copy())
            path.append((number, depth))
            previous, shared = ids, depth
            if is_global:
                unique = new_ids[-1].tolist()
                shared += sum(1 for _ in itertools.takewhile(self._global_ids.__contains__, unique))
                self._global_ids.update(unique)
            last_id = int(call.ids[len(ids)]) if len(call.ids) > len(ids) else None
            scope = _NO_CALL if is_global and len(call.ids) else len(self._recorded)
            root = self._roots.setdefault(
                (scope, size, int(call.ids[0]) if len(call.ids) else ~number), len(self._roots)
            )
            tokens = call.input_tokens if last_id is not None and shared == len(ids) and shared else shared * size
            yield _Branch(call.input_tokens, call.output_tokens, base, depth, new_ids[-1], last_id, root, tokens)

    def workload(self, what: str) -> Workload:
        self.file.refuse(["order", "output"], "the lengths of an agent's calls")
        vocabulary = load_vocabulary(self.options.need_tokenizer())
        if not self._recorded:
            raise no_usable_row(self.file.path, self.skipped, self.options.context)
        recorded = sorted(self._recorded, key=lambda session: session.start)
        starts = np.round([session.start - recorded[0].start for session in recorded], 6)
        steps = [session.steps for session in recorded]
        calls = [step.call for session in steps for step in session]
        digest = hashlib.sha256(starts.tobytes())
        for session in recorded:
            digest.update(msgspec.msgpack.encode(session[1:], enc_hook=lambda ids: ids.tobytes()))
        salt = digest.hexdigest()[:16]
        return Workload(
            digest=salt,
            source=Blocks(vocabulary, salt, recorded, len(self._roots)),
            longest=max(call.input_tokens + call.output_tokens for call in calls),
            mean_input=float(np.mean([call.input_tokens for call in calls])),
            mean_output=float(np.mean([call.output_tokens for call in calls])),
            skipped=dict(+self.skipped),
            notes=(f"{what}: the prompts are synthetic", pause_note(steps, self.file)),
            arrival_s=starts,
            **session_facts(steps),
        )


def _common(one: Ids, other: Ids) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True)
class Blocks:
    vocabulary: Vocabulary
    salt: str  # gives two traces of one run different tokens
    recorded: list[_Recorded]
    roots: int

    def sessions(self, form: PromptForm, selection: Selection, warmup: int) -> Callable[[int], Session]:
        """The warm-up borrows the first sessions with other tokens, so that the measured ones are the whole trace."""
        key, warmup_laps = f"{selection.words_key}/{self.salt}", -(-warmup // len(self.recorded))

        def session(index: int) -> Session:
            lap, number = divmod(index if index < warmup else index - warmup, len(self.recorded))
            return tuple(self._requests(form, key, lap if index < warmup else lap + warmup_laps, number))

        return session

    def _requests(self, form: PromptForm, key: str, lap: int, number: int) -> Iterator[Request]:
        vocabulary, (_, steps, size) = self.vocabulary, self.recorded[number]
        added = vocabulary.added(form)
        first_size = max(size - added, 1)  # a BOS or a template fills the start of the first block
        cuts: dict[int, set[int]] = {}  # the depths at which later calls leave each call's blocks
        for call, _, _ in steps:
            cuts.setdefault(call.base, set()).add(call.kept)
        histories: dict[tuple[int, int], History] = {}
        for turn, (call, after, pause_s) in enumerate(steps):
            serial, depth = lap * self.roots + call.root, call.kept + len(call.new)
            names = [*call.new.tolist(), f"{number}/{turn}" if call.last_id is None else call.last_id]
            sizes = [size] * len(call.new) + [call.input_tokens - depth * size]
            blocks = [
                vocabulary.words(f"{key}/{serial}/{name}", count) for name, count in zip(names, sizes, strict=True)
            ]
            if not call.kept:
                blocks[0] = vocabulary.text_start(key, serial, max(sizes[0] - added, 1))
            history = link = histories.get((call.base, call.kept))
            for start, end in itertools.pairwise([call.kept, *sorted(cuts.get(turn, ()))]):
                words = np.concatenate(blocks[start - call.kept : end - call.kept])
                link = histories[turn, end] = History(link, self._part(words, form, is_first=not start))
            words = np.concatenate(blocks)
            prompt = vocabulary.prompt(words, form)
            if history and form.kind == "ids" and not form.overhead:
                prompt = prompt[len(vocabulary.before) :]
            tokens = added + len(words) + (first_size + (call.kept - 1) * size if call.kept else 0)
            yield Request(prompt, tokens, call.output_tokens, call.shared_tokens, pause_s, history=history, after=after)

    def _part(self, words: WordIndices, form: PromptForm, is_first: bool) -> Prompt:
        if form.kind != "ids":
            return self.vocabulary.as_text(words)
        return [*(self.vocabulary.before if is_first and not form.overhead else ()), *self.vocabulary.as_ids(words)]
