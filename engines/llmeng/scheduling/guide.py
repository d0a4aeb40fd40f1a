"""Works out, token by token, how a request's penalties and grammar constrain its next token."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from engines.llmeng.batch import Constraint
from engines.llmeng.config import ModelConfig
from engines.llmeng.messages import Rules

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammars:
    """Compiles llguidance's grammars for one model. Its vocabulary is indexed at the first use."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder = folder
        self._config = config

    def matcher(self, grammar: str) -> "LLMatcher":
        """One that cannot be compiled is in its error state."""
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, grammar, log_level=0)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not self._config.eos_ids:
            raise ValueError("the model names no token that ends a reply")
        source = (self._folder / "tokenizer.json").read_text("utf-8")
        return LLTokenizer(source, n_vocab=self._config.vocab, eos_token=list(self._config.eos_ids))


class Guide:
    """Follows one sequence's output. It outlives a preemption, so it is told of each token once."""

    def __init__(self, rules: Rules, prompt: list[int], grammars: Grammars | None) -> None:
        self._rules = rules
        self._counts: Counter[int] = Counter()  # of the output's tokens
        self._seen = set(prompt) if rules.repetition_penalty != 1 else None  # and the output's
        self._matcher = grammars.matcher(rules.grammar) if grammars and rules.grammar else None
        self._allowed = self._matcher.compute_bitmask() if self._matcher else b""

    @property
    def needs_tokens(self) -> bool:
        """Whether a constraint is right only once all earlier tokens have been added."""
        rules = self._rules
        return bool(rules.presence_penalty or rules.frequency_penalty or self._seen or self._matcher)

    @property
    def stuck(self) -> bool:
        """The grammar has run into llguidance's limits, so the reply cannot be completed."""
        return self._matcher is not None and self._matcher.is_error()

    def add(self, token: int) -> None:
        self._counts[token] += 1
        if self._seen is not None:
            self._seen.add(token)
        if self._matcher:
            self._matcher.consume_token(token)
            self._allowed = self._matcher.compute_bitmask()

    def constraint(self) -> Constraint:
        rules, counts = self._rules, self._counts.items()
        penalised = counts if rules.presence_penalty or rules.frequency_penalty else ()
        return Constraint(
            bias=rules.logit_bias,
            repeated=list(self._seen or ()),
            repetition_penalty=rules.repetition_penalty,
            penalties={token: rules.presence_penalty + rules.frequency_penalty * count for token, count in penalised},
            allowed=self._allowed,
            min_p=rules.min_p,
        )
