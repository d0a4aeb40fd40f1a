"""The base class for replies that stream as server-sent events, with the rules for when one has succeeded."""

import json
from array import array
from typing import Any, TypeVar

import msgspec

from harness.loadgen.protocols.base import ReplyReader, error_message
from harness.loadgen.protocols.sse import STRAY_BYTES, EventParser

_CHARACTER_TOKENS = 3  # this many byte tokens can still be less than a character
_SPARE_TOKENS = 64  # a reply may pass its length limit by this many, or by a quarter, before it is cut off
_EVENTS_PER_TOKEN = 8  # some gateways send a character at a time
_BYTES_PER_TOKEN = 256
_LIMITS = ("length", "max_tokens", "model_length")

T = TypeVar("T")


class StreamReader(ReplyReader):
    """A stream succeeds only if it has output, a normal ending and no error. A subclass interprets each event."""

    __slots__ = ("_events", "blanks", "finish_reason")
    ACCEPTS = "text/event-stream"
    OUTPUT_KEY: bytes  # a JSON key by which to recognize a reply that was not streamed
    EVENT: type[Any]  # what an event's data decodes to

    def __init__(self, asked_tokens: int) -> None:
        super().__init__(asked_tokens)
        self.finish_reason: str | None = None  # of a normal ending; "length" if the token limit was reached
        self.blanks: list[int] = []  # the entries of `times` whose events had no text, and so may not be tokens
        self._events = EventParser()

    def read_event(self, name: bytes, data: bytes) -> None:
        """Runs for every token, inside the timed loop."""
        raise NotImplementedError

    def is_cut_off(self, data: bytes) -> bool:
        """Whether the data of a last, unterminated event is incomplete, and so must be ignored."""
        return b"[DONE".startswith(data) or (data.startswith(b"{") and decode_leniently(data, self.EVENT) is None)

    def decode_odd(self, name: bytes, data: bytes) -> Any:
        """The event in data that strict JSON refused. None for a ping, and for what ends the reply."""
        if data.strip() == b"[DONE]":
            return self.end_stream(None)
        if not data.strip() or name == b"ping":
            return None
        if (event := decode_leniently(data, self.EVENT)) is None:
            self.finish(f"server_error: {error_message(data)}")
        return event

    def note_output(self, text: str, reasoning: bool = False) -> None:
        """An event that stands for generated tokens. Without text it may stand for none."""
        if not text:
            self.blanks.append(len(self.times))
        self.times.append(self.arrived)
        self.text += (encoded := text.encode())
        self.first_bytes = self.first_bytes or len(self.text)
        if reasoning:
            self.reasoning_bytes += len(encoded)

    def progressed_at(self) -> float | None:
        """Past the asked length, an event without text is a keep-alive."""
        last = len(self.times) - 1
        for blank in reversed(self.blanks):
            if blank != last or last < self.asked_tokens:
                break
            last -= 1
        return self.times[last] if last >= 0 else None

    def end_if_endless(self) -> None:
        super().end_if_endless()
        most, events = self.asked_tokens + max(_SPARE_TOKENS, self.asked_tokens // 4), len(self.times)
        if (
            len(self.text) > _BYTES_PER_TOKEN * most
            or events > _EVENTS_PER_TOKEN * most
            or (events > most and len(self.text.split()) > most)
        ):
            self.finish(f"overrun: the reply went on far past its length limit of {self.asked_tokens} tokens")
        elif self._events.garbled and len(self._events.stray) == STRAY_BYTES:
            self.end_stream(None)

    def on_body(self, chunk: bytes) -> None:
        if (
            self._events.between_events
            and chunk.find(b"\n") == len(chunk) - 2
            and chunk[-1] == 10
            and chunk.startswith(b"data: ")
            and 13 not in chunk
            and not self.done
        ):  # one whole event of one line, as nearly all chunks are, needs no parser
            self.read_event(b"", chunk[6:-2])
        elif self.status != 200:
            super().on_body(chunk)
        elif not self.done:
            try:
                for name, data in self._events.feed(chunk):
                    if not self.done:
                        self.read_event(name, data)
            except ValueError as error:
                self.finish(f"protocol: {error}")

    def end_body(self, error_if_incomplete: str) -> None:
        for name, data in self._events.close():
            if name == b"error" or not self.is_cut_off(data):
                self.read_event(name, data)
        self.end_stream(None if self.finish_reason else error_if_incomplete)

    def end_stream(self, error: str | None) -> None:
        """Decides the outcome once the last event has been read."""
        if self.done:
            return None
        stray = self._events.stray
        if self._events.garbled or (stray and not self.finish_reason and (error or not self.times)):
            if stray.lstrip().startswith(b"{") and self.OUTPUT_KEY in stray:
                return self.finish("protocol: the server sent one JSON document, not a stream of events")
            return self.finish(f"server_error: {error_message(stray)}")
        if error:
            return self.finish(error)
        if self.text and not self.output_tokens:  # a count of zero beside text means that the server did not count
            self.input_tokens, self.output_tokens = self.input_tokens or None, None
        if self.kept is not None:
            at_limit = (self.output_tokens or 0) >= self.asked_tokens  # some call that ending tool_calls
            self.kept.cut_off = at_limit or (self.finish_reason or "").lower() in _LIMITS
        if self.blanks:
            self._drop_false_blanks()
        if self.reasoning_tokens and not self.reasoning_bytes:  # it may be inline
            self.reasoning_bytes = max(self.text.find(b"</think>"), 0)
        if self.finished_at is not None and self._finish_carried_tokens(self.finished_at):
            self.times.append(self.finished_at)
        has_output = self.times and (self.text or self.output_tokens)
        return self.finish(None if has_output else "empty: the reply held no output")

    def _drop_false_blanks(self) -> None:
        """An event without text is a special token or part of a character, or else an opening or a keep-alive."""
        times, tokens = self.times, self.output_tokens
        surplus = 0 if tokens is None else len(times) - tokens
        dropped = max(surplus, 0)
        leading = sum(place == blank for place, blank in enumerate(self.blanks))
        if dropped < leading < len(times) and self.text[0] < 128:
            later_gap = (times[-1] - times[leading]) / max(len(times) - leading - 1, 1)
            out_of_step = times[leading] - times[dropped] > 4 * later_gap * (leading - dropped)
            if tokens is None or surplus < 0:  # the count cannot tell, as events may hold several tokens
                dropped = leading if out_of_step or leading == 1 else 0
            elif out_of_step and self.finish_reason == "stop" and (self.finished_at or 0) > times[-1]:
                dropped += 1  # the token that the count has room for is the end of the sequence
        if false := set(self.blanks[:dropped]):
            self.times = array("d", (time for place, time in enumerate(times) if place not in false))

    def _finish_carried_tokens(self, finished_at: float) -> bool:
        """Whether the finishing event stands for tokens that showed no text, such as the end-of-sequence token."""
        tokens = self.output_tokens or 0
        if not self.times:
            too_few = tokens == self.asked_tokens <= _CHARACTER_TOKENS
            held_by_parser = self.kept is not None and tokens > 0  # a tool call that its limit cut off
            return self.finish_reason == "length" and (too_few or held_by_parser or bool(self.reasoning_tokens))
        # Each event and each word is at least one token.
        return finished_at > self.times[-1] and tokens > len(self.times) and tokens > len(self.text.split())


def decode_leniently(data: bytes, kind: type[T]) -> T | None:
    """Accepts what strict JSON forbids but servers send: half a character, NaN, a count written as 8.0."""
    try:
        loose = json.loads(data.decode(errors="replace"), strict=False)
        repaired = json.dumps(loose, ensure_ascii=False).encode(errors="replace")
        return msgspec.convert(json.loads(repaired), kind, strict=False)
    except (ValueError, RecursionError):
        return None
