"""Works out, token by token, how a request's penalties and grammar constrain its next token."""

import math
from array import array
from typing import TYPE_CHECKING

from engines.llmeng.batch import Constraint
from engines.llmeng.messages import Generate, Rules

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Guide:
    """Follows one sequence's output. It outlives a preemption, so it is told of each token once."""

    def __init__(self, request: Generate, matcher: "LLMatcher | None" = None) -> None:
        self.matcher = matcher
        self._request = request
        self._rules = rules = request.rules or Rules()
        self._penalties = rules.repetition_penalty, rules.presence_penalty, rules.frequency_penalty
        self._generated = 0
        self._seen = array("i", set(request.prompt) if rules.repetition_penalty != 1 else ())
        self._counts = array("i", [0]) * len(self._seen)  # in the output
        self._places = {token: place for place, token in enumerate(self._seen)}

    @property
    def constrains(self) -> bool:
        """Whether any later token may be constrained."""
        return self._request.rules is not None or self._generated < self._request.min_tokens

    @property
    def stuck(self) -> bool:
        """The grammar has run into llguidance's limits, so the reply cannot be completed."""
        return self.matcher is not None and self.matcher.is_error()

    def add(self, token: int) -> None:
        self._generated += 1
        self._count(token)
        if self.matcher:
            self.matcher.consume_token(token)

    def constraints(self, row: int, guesses: list[int]) -> list[Constraint]:
        """But for the grammar: for the next token, whose logits are in `row`, and for the one after each guess."""
        rules = self._rules
        banning = self._request.min_tokens - self._generated  # rows
        if not (self._penalties != (1, 0, 0) or rules.logit_bias or rules.min_p or banning > 0):
            return []
        known, rows = len(self._seen), []
        for ahead in range(len(guesses) + 1):
            if ahead:
                self._count(guesses[ahead - 1])
            bias = rules.logit_bias
            if ahead < banning:
                bias = bias | dict.fromkeys(self._request.stop_ids, -math.inf)
            history = self._seen.tobytes(), self._counts.tobytes(), self._penalties
            rows.append(Constraint(row + ahead, bias, *history, rules.min_p, self._request.sampling.temperature))
        for token in guesses:
            self._count(token, -1)
        for token in self._seen[known:]:
            del self._places[token]
        del self._seen[known:], self._counts[known:]
        return rows

    def _count(self, token: int, times: int = 1) -> None:
        if self._penalties == (1, 0, 0):
            return
        if (place := self._places.setdefault(token, len(self._seen))) == len(self._seen):
            self._seen.append(token)
            self._counts.append(0)
        self._counts[place] += times
