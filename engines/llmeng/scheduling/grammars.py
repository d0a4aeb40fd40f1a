"""llguidance's grammars for one model: compiling them, and the tokens that they allow."""

import os
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from engines.llmeng.config import ModelConfig

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

COMPILING_THREADS = 4  # so that a slow grammar does not hold up the next
MASKING_THREADS = max(1, min(16, (os.cpu_count() or 1) * 3 // 4))
# Sets of tokens that llguidance allows at once, without walking the vocabulary. Its own have no bound below 10
# characters, so the last tokens of a string with a maxLength each took milliseconds.
_IN_STRING = r'[^"\\\x00-\x1F\x7F]'
SLICES = [r"[\x20\x0A\x0D\x09]+", *(f"{_IN_STRING}{{1,{n}}}" for n in (*range(1, 9), 10, 14, 30)), f"{_IN_STRING}+"]


class Grammars:
    """Making one indexes the vocabulary, which holds the GIL for up to a second. If that fails, so does `compile`."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder = folder
        self._config = config
        self._threads = ThreadPoolExecutor(COMPILING_THREADS)
        self._asked: dict[str, deque[Future[LLMatcher]]] = {}  # by grammar, in the order of their turns
        self._lock = threading.Lock()
        self._indexed = self._threads.submit(self._index)
        wait([self._indexed])

    def compile(self, grammar: str) -> "Future[LLMatcher]":
        """In a thread. A bad grammar leaves the matcher in its error state.

        Each sequence needs its own: those from `deep_copy` share a locked lexer, and so compute their masks in turn.
        Grammars take turns, so that the many choices of a slow one do not hold up another.
        """
        compiled: Future[LLMatcher] = Future()
        with self._lock:
            self._asked.setdefault(grammar, deque()).append(compiled)
        self._threads.submit(self._compile_next)
        return compiled

    def masks(self, matchers: list[tuple["LLMatcher", list[int]]]) -> bytes:
        """For each matcher, a mask for its next token and one after each of its guesses, computed in threads.

        After a guess that the grammar forbids, the masks allow everything: those rows will not be used.
        """
        from llguidance import numpy

        alone, guessing, rows = [], [], 0
        for matcher, guesses in matchers:
            if guesses:
                guessing.append((matcher, rows, guesses))
            else:
                alone.append((matcher, rows))
            rows += 1 + len(guesses)
        masks = numpy.allocate_token_bitmask(rows, self._config.vocab)
        if alone:
            numpy.fill_next_token_bitmask_par(self._executor, alone, masks)
        if guessing:
            numpy.fill_next_token_bitmask_par_with_draft_tokens(self._executor, guessing, masks)
        return masks.tobytes()

    def _compile_next(self) -> None:
        with self._lock:
            waiting = self._asked.pop(grammar := next(iter(self._asked)))
            compiled = waiting.popleft()
            if waiting:
                self._asked[grammar] = waiting
        if compiled.set_running_or_notify_cancel():
            try:
                compiled.set_result(self._compile(grammar))
            except BaseException as error:  # A panic in Rust is no Exception.
                compiled.set_exception(error)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._indexed.result(), grammar, log_level=0)
        matcher.compute_bitmask()  # Some limits show only here.
        return matcher

    @cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(MASKING_THREADS)

    def _index(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not self._config.eos_ids:
            raise ValueError("the model names no token that ends a reply")
        source = (self._folder / "tokenizer.json").read_text("utf-8")
        return LLTokenizer(source, n_vocab=self._config.vocab, eos_token=list(self._config.eos_ids), slices=SLICES)
