"""Counts the tokens of a user's rows as a server will."""

import itertools
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from workloads.errors import WorkloadError
from workloads.sources.messages import DEFAULT_OUTPUT, NOT_UNICODE, ChatFields, SkippedRow, has_schema, output_limit
from workloads.sources.prompt_rows import Conversation
from workloads.tokenizer.template import Messages, chat_template
from workloads.tokenizer.tokens import added_around, load_tokenizer
from workloads.workload import TOO_LONG

BATCH_ROWS = 256
BATCH_CHARACTERS = 500_000
SLICE_CHARACTERS = 2**16
TOKENS_AT_A_CUT = 64  # more than cutting a text in two can add to its count
BYTES_PER_TOKEN = 4  # for estimates without a tokenizer
WHOLE_TURNS = 8  # a conversation with more is counted by what each turn adds


@dataclass(frozen=True)
class CountedRow:
    prompt: str | Messages
    units: bytes  # those of the last turn's prompt, as 32-bit numbers
    turns: list[tuple[int, int, int]]  # the messages sent, the prompt's units, the output tokens
    defaults: int  # turns whose output length the row does not give
    fields: ChatFields


_Prompt = tuple[list[int], list[int] | None]
"""A turn's prompt as numbered texts. With a second list, it is the previous prompt plus the first, less the second."""
_Pending = tuple[Conversation, list[_Prompt]] | SkippedRow


class RowCounter:
    """Tokenizes rows. A "unit" is a token or, without a tokenizer, a byte."""

    def __init__(self, tokenizer: str | None, default_output: int | None, context: int) -> None:
        self._context = context
        self._path = tokenizer
        self._tokenizer = load_tokenizer(tokenizer) if tokenizer else None
        self._default_output = default_output or DEFAULT_OUTPUT
        self.before, self.after = added_around(self._tokenizer) if self._tokenizer else ([], [])
        # No token spans a special token. Splitting there lets us encode a conversation's history only once.
        added = self._tokenizer.get_added_tokens_decoder().values() if self._tokenizer else []
        marks = [token.content for token in added if not (token.lstrip or token.normalized or token.single_word)]
        self._marks = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "(?!)")

    def tokens(self, units: int) -> int:
        return units if self._tokenizer else -(-units // BYTES_PER_TOKEN)

    def count(self, conversations: Iterable[Conversation | SkippedRow]) -> Iterator[CountedRow | SkippedRow]:
        """Encodes many rows in one call, which the tokenizer spreads over the cores."""
        batch: list[_Pending] = []
        texts: dict[str, int] = {}
        characters = 0
        for conversation in conversations:
            try:
                if isinstance(conversation, SkippedRow):
                    raise conversation
                rendered = self._rendered_prompts(conversation)
                conversation = self._with_long_replies_counted(conversation)
                prompts: list[_Prompt] = []
                for text, less in rendered:
                    prompts.append((self._numbered(text, texts), None if less is None else self._numbered(less, texts)))
                    characters += len(text)
                for _, reply in conversation.turns:
                    if isinstance(reply, str):
                        texts.setdefault(reply, len(texts))
                        characters += len(reply)
                batch.append((conversation, prompts))
            except SkippedRow as skip:
                batch.append(SkippedRow(*skip.args))
            if len(batch) == BATCH_ROWS or characters > BATCH_CHARACTERS:
                yield from self._finish(batch, texts)
                batch, texts, characters = [], {}, 0
        yield from self._finish(batch, texts)

    def _rendered_prompts(self, conversation: Conversation) -> list[tuple[str, str | None]]:
        """Each turn's prompt, or else two short texts whose difference is what the turn adds."""
        try:
            msgspec.json.encode(conversation)
        except (UnicodeError, TypeError, OverflowError):
            raise SkippedRow(NOT_UNICODE) from None
        render = (self._path and chat_template(self._path)) or _plain_template
        if tools := conversation.fields.get("tools"):
            render = partial(render, tools=tools)
        prompt, ends = conversation.prompt, [sent for sent, _ in conversation.turns]
        try:
            last = prompt if isinstance(prompt, str) else render(prompt[: ends[-1]])
            if self._far_too_long(last):
                raise SkippedRow(TOO_LONG)
            if isinstance(prompt, str):
                return [(last, None)]
            if len(ends) > WHOLE_TURNS:
                kept = 0 if tools else 1  # of the previous turn's messages: a tool's result cannot stand alone
                opening, first = prompt[: ends[0] - kept], render(prompt[: ends[0]])
                steps = [
                    (render(opening + prompt[start - kept : end]), render(opening + prompt[start - kept : start]))
                    for start, end in itertools.pairwise(ends)
                ]
                # This fails for a template in which a turn depends on its number, or on turns long before it.
                if tools or len(first) + sum(len(more) - len(less) for more, less in steps) == len(last):
                    return [(first, None), *steps[:-1], (last, None)]
            return [*((render(prompt[:end]), None) for end in ends[:-1]), (last, None)]
        except WorkloadError:
            raise SkippedRow("refused by the chat template") from None

    def _with_long_replies_counted(self, conversation: Conversation) -> Conversation:
        """A reply beyond the context need not be tokenized: max_output will cap it, or its row will be skipped."""
        turns = [
            (sent, self._context + 1 if isinstance(reply, str) and self._far_too_long(reply) else reply)
            for sent, reply in conversation.turns
        ]
        return replace(conversation, turns=turns)

    def _far_too_long(self, text: str) -> bool:
        """Whether a text surely exceeds the context. It is counted in slices, and only until that is known."""
        if len(text) <= max(SLICE_CHARACTERS, BYTES_PER_TOKEN * self._context):
            return False
        if self._tokenizer is None:
            return True
        slices = (text[start : start + SLICE_CHARACTERS] for start in range(0, len(text), SLICE_CHARACTERS))
        counts = (len(self._tokenizer.encode(each, add_special_tokens=False)) - TOKENS_AT_A_CUT for each in slices)
        return any(total > self._context for total in itertools.accumulate(counts))

    def _numbered(self, text: str, texts: dict[str, int]) -> list[int]:
        """Splits a text at its special tokens, and gives each piece's number in `texts`."""
        cuts = [0, *(mark.start() for mark in self._marks.finditer(text)), len(text)]
        return [texts.setdefault(text[start:end], len(texts)) for start, end in itertools.pairwise(cuts)]

    def _finish(self, batch: list[_Pending], texts: dict[str, int]) -> Iterator[CountedRow | SkippedRow]:
        if self._tokenizer:
            encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
            units = [array("I", encoding.ids) for encoding in encodings]
        else:
            units = [array("I", iter(text.encode())) for text in texts]
        for entry in batch:
            if isinstance(entry, SkippedRow):
                yield entry
                continue
            conversation, prompts = entry
            turns: list[tuple[int, int, int]] = []
            for (sent, reply), (pieces, less) in zip(conversation.turns, prompts, strict=True):
                output = max(self.tokens(len(units[texts[reply]])), 1) if isinstance(reply, str) else reply
                if isinstance(reply, str) and output and has_schema(conversation.fields):
                    output = output_limit(output, self._default_output)
                length = sum(len(units[piece]) for piece in pieces)
                if less is not None:
                    length += turns[-1][1] - sum(len(units[piece]) for piece in less)
                turns.append((sent, length, output or self._default_output))
            last = b"".join(units[piece] for piece in prompts[-1][0])
            defaults = sum(reply is None for _, reply in conversation.turns)
            yield CountedRow(conversation.prompt, last, turns, defaults, conversation.fields)


def _plain_template(messages: Messages, tools: Any = None) -> str:
    """Renders messages where the model's template is unknown, so that their length can be estimated."""
    lines = "".join(f"<{message['role']}>\n{message['content']}\n" for message in messages) + "<assistant>\n"
    return msgspec.json.encode(tools).decode() + lines if tools else lines
