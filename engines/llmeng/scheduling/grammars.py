"""llguidance's grammars for one model: compiling them, and the tokens that they allow."""

import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from engines.llmeng.config import ModelConfig

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

REMEMBERED = 64  # grammars
COMPILING_THREADS = 4  # so that a slow grammar does not hold up the next
MASKING_THREADS = max(1, min(8, (os.cpu_count() or 1) // 2))


class Grammars:
    """Making one indexes the vocabulary, which holds the GIL for up to a second. If that fails, so does `compile`."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder = folder
        self._config = config
        self._threads = ThreadPoolExecutor(COMPILING_THREADS)
        self._indexed = self._threads.submit(self._index)
        wait([self._indexed])
        self._compiled = lru_cache(REMEMBERED)(lambda grammar: self._threads.submit(self._compile, grammar))

    def compile(self, grammar: str) -> "Future[LLMatcher]":
        """In a thread. The result is shared, so use a `deep_copy`. A bad grammar leaves it in its error state."""
        return self._compiled(grammar)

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
        return LLTokenizer(source, n_vocab=self._config.vocab, eos_token=list(self._config.eos_ids))
