"""Tokens in, OpenAI replies out: one event for each token, or one object at the end."""

import random
import string
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from tokenizers import Tokenizer

from engines.llmeng.api.bodies import Body
from engines.llmeng.api.calls import CallReader, Part
from engines.llmeng.api.reasoning import ReasoningReader, Stage
from engines.llmeng.api.text import Detokenizer, StopStrings, bytes_of, pieces_of
from engines.llmeng.messages import Generate, Logprobs, Token

Json = dict[str, Any]
Scored = tuple[int, int, Logprobs | None]  # a token, where its text starts, and its logprobs; a prompt's first has none

_encode = msgspec.json.Encoder().encode


def event(content: Json) -> bytes:
    return b"data: %b\n\n" % _encode(content)


class Reading(NamedTuple):
    """How a reply's text is divided."""

    stage: Stage = "content"  # at its start
    shows_reasoning: bool = True
    calls: Callable[[], CallReader] | None = None
    tags: dict[int, str] = {}  # tokens that the readers must see, even if the tokenizer counts them as special


class Choice:
    """One sequence of a reply."""

    def __init__(
        self, index: int, command: Generate, body: Body, detokenizer: Detokenizer, reading: Reading, echo: list[str]
    ) -> None:
        """`echo` has the text of each token of the prompt, if that is asked for."""
        self.index = index
        self.command = command
        self.pieces: list[str] = []  # one for each event
        self.reasoning: list[str] = []  # one for each event too, if it is read and shown
        self.reasoning_tokens = 0
        self.calls: list[Json] = []
        self.new_calls: list[Json] = []  # what the last token added to them
        self.scored: list[Scored] = []
        self.generated = 0
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self._body = body
        self._characters = 0
        self._reading = reading
        self._reasoner = ReasoningReader(reading.stage) if reading.stage != "content" else None
        self._reader = reading.calls() if reading.calls else None
        self._detokenizer = detokenizer
        self._prompt_pieces = echo
        self._stops = StopStrings([body.stop] if isinstance(body.stop, str) else body.stop) if body.stop else None

    def add(self, token: Token) -> None:
        self.cached_tokens = token.cached_tokens
        echoed = self._echo(token.prompt_logprobs) if self._body.echo and not self.pieces else ""
        if self._body.max_tokens == 0:
            self.finish_reason = "length"
            self.pieces.append(echoed)
            return
        self.finish_reason = token.finish_reason
        last = token.finish_reason is not None
        piece = self._detokenizer.add(None if token.finish_reason == "stop" else token.id, last=last)
        if (tag := self._reading.tags.get(token.id)) and tag not in piece and token.finish_reason != "stop":
            piece += tag
        if token.logprobs:
            self._note(token.id, piece, token.logprobs)
        if self._stops:
            piece, stopped = self._stops.add(piece, armed=self.generated >= self.command.min_tokens, last=last)
            if stopped:
                self.finish_reason = "stop"
        if self._reasoner:
            before = self._reasoner.stage
            reasoning, piece = self._reasoner.add(piece, last=self.finish_reason is not None)
            self.reasoning.append(reasoning if self._reading.shows_reasoning else "")
            self.reasoning_tokens += "reasoning" in (before, self._reasoner.stage)
        if self._reader:
            piece, parts = self._reader.add(piece, last=self.finish_reason is not None)
            self._add_to_calls(parts)
            if self.calls and self.finish_reason == "stop" and not self._reader.cut_off:
                self.finish_reason = "tool_calls"
        self.generated += 1
        self.pieces.append(echoed + piece)

    def _add_to_calls(self, parts: list[Part]) -> None:
        new: dict[int, Json] = {}
        for name, arguments in parts:
            if name is not None:
                # Mistral's templates take only an id of nine letters and digits.
                head = {"id": "".join(random.choices(string.ascii_letters + string.digits, k=9)), "type": "function"}
                new[len(self.calls)] = {**head, "function": {"name": name, "arguments": ""}}
                self.calls.append({**head, "function": {"name": name, "arguments": ""}})
            for call in (self.calls[-1], new.setdefault(len(self.calls) - 1, {"function": {"arguments": ""}})):
                call["function"]["arguments"] += arguments
        self.new_calls = [{"index": index, **call} for index, call in new.items()]

    def _echo(self, logprobs: list[Logprobs] | None) -> str:
        prompt, pieces = self.command.prompt, self._prompt_pieces
        if logprobs is not None:
            for token, piece, each in zip(prompt, pieces, [None, *logprobs], strict=True):
                self._note(token, piece, each)
        return "".join(pieces)

    def _note(self, token: int, piece: str, logprobs: Logprobs | None) -> None:
        self.scored.append((token, self._characters, logprobs))
        self._characters += len(piece)


class Reply:
    """A reply to /v1/completions."""

    prefix, whole_kind, event_kind = "cmpl", "text_completion", "text_completion"
    continues_prompt = True

    def __init__(
        self, model: str, body: Body, commands: list[Generate], tokenizer: Tokenizer, reading: Reading
    ) -> None:
        self.choices: list[Choice] = []
        echo: list[str] = []
        for index, command in enumerate(commands):
            if body.echo and index % body.n == 0:
                echo = pieces_of(tokenizer, command.prompt, body.skip_special_tokens)
            context = command.prompt if self.continues_prompt else []
            detokenizer = Detokenizer(tokenizer, context, body.skip_special_tokens)
            self.choices.append(Choice(index, command, body, detokenizer, reading, echo))
        self._body = body
        self._tokenizer = tokenizer
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self) -> bytes:
        choices = [self._choice(each, self._message(each), each.scored) for each in self.choices]
        return _encode({**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()})

    def token_event(self, choice: Choice) -> bytes:
        """The event for the token that `choice` has just been given."""
        scored = choice.scored if len(choice.pieces) == 1 else choice.scored[-1:]  # The first may echo the prompt.
        choices = [self._choice(choice, self._delta(choice), scored)]
        content = {**self._head, "object": self.event_kind, "choices": choices}
        if self._body.stream_options.continuous_usage_stats:
            content["usage"] = self._usage()
        return event(content)

    def closing_events(self) -> bytes:
        usage = event({**self._head, "object": self.event_kind, "choices": [], "usage": self._usage()})
        return (usage if self._body.stream_options.include_usage else b"") + b"data: [DONE]\n\n"

    def _choice(self, choice: Choice, text: Json, scored: list[Scored]) -> Json:
        logprobs = self._logprobs(scored) if scored else None
        return {"index": choice.index, **text, "logprobs": logprobs, "finish_reason": choice.finish_reason}

    def _usage(self) -> Json:
        firsts = self.choices[:: self._body.n]  # a prompt counts once, however many choices it has
        prompt = sum(len(choice.command.prompt) for choice in firsts)
        completion = sum(choice.generated for choice in self.choices)
        reasoning = sum(choice.reasoning_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
            **({"completion_tokens_details": {"reasoning_tokens": reasoning}} if reasoning else {}),
        }

    def _spell(self, token: int) -> str:
        return bytes_of(self._tokenizer, token).decode(errors="replace")

    def _message(self, choice: Choice) -> Json:
        return {"text": "".join(choice.pieces)}

    def _delta(self, choice: Choice) -> Json:
        return {"text": choice.pieces[-1]}

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [self._spell(token) for token, _, _ in scored],
            "token_logprobs": [each and each.chosen for _, _, each in scored],
            "top_logprobs": [
                each and self._by_spelling([*each.top, (token, each.chosen)]) for token, _, each in scored
            ],
            "text_offset": [offset for _, offset, _ in scored],
        }

    def _by_spelling(self, best_first: list[tuple[int, float]]) -> dict[str, float]:
        spelled: dict[str, float] = {}
        for token, logprob in best_first:
            spelled.setdefault(self._spell(token), logprob)
        return spelled


class ChatReply(Reply):
    """A reply to /v1/chat/completions. The role travels with the first token, so that every event is a token."""

    prefix, whole_kind, event_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    continues_prompt = False

    def _message(self, choice: Choice) -> Json:
        text = "".join(choice.pieces)
        calls = {"content": text.strip() or None, "tool_calls": choice.calls} if choice.calls else {}
        reasoning = {"reasoning": "".join(choice.reasoning)} if any(choice.reasoning) else {}
        return {"message": {"role": "assistant", "content": text, **reasoning, **calls}}

    def _delta(self, choice: Choice) -> Json:
        role = {"role": "assistant"} if len(choice.pieces) == 1 else {}
        delta: Json = {**role, "content": choice.pieces[-1]}
        if choice.new_calls:
            delta["tool_calls"] = choice.new_calls
        if choice.reasoning and choice.reasoning[-1]:
            delta["reasoning"] = choice.reasoning[-1]
        return {"delta": delta}

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "content": [
                {**self._entry(token, each.chosen), "top_logprobs": [self._entry(*pair) for pair in each.top]}
                for token, _, each in scored
                if each
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._spell(token), "logprob": logprob, "bytes": list(bytes_of(self._tokenizer, token))}
