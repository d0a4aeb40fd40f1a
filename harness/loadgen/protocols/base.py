"""What a protocol declares, and the base class that reads its HTTP replies."""

import json
import math
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import httptools
from msgspec import Struct

if TYPE_CHECKING:
    from workloads.request import PromptKind, Request, Task

_REDIRECTS = (301, 302, 303, 307, 308)
_KEPT_BYTES = 8000
_MOST_TOKENS = 1 << 40
_LONGEST_NAME = 200
_THEN = ", then "


class Protocol(Struct, frozen=True, kw_only=True):
    name: str  # as --api spells it
    forms: "tuple[PromptKind, ...]"  # the prompt forms that it carries, best first
    route: str  # appended to the API's base URL
    headers: Callable[[str], dict[str, str]]  # given the API key, which may be empty
    body: "Callable[[Request], dict[str, Any]]"  # the fields that depend on the request; Target.body cannot change them
    optional_fields: dict[str, Any] = {}  # sent unless the server rejects them, such as those that ask for usage
    length_fields: tuple[str, ...] = ("max_tokens",)  # the names that servers have for the limit on a reply's length
    forces_length: bool = True  # some of its servers can be told to go on past the end of the text
    task: "Task | None" = None  # None: it generates text
    reader: "type[ReplyReader]"


class ToolCall(Struct, array_like=True, gc=False):
    name: str = ""
    arguments: str = ""  # JSON text, as the server sent it


class KeptReply(Struct, array_like=True, gc=False):
    """What a reply said, for the checks that follow the timed loop. A reader adds each piece as it arrives."""

    content: list[str] = []  # the answer's pieces, without reasoning and tool calls
    calls: dict[int, tuple[list[str], list[str]]] = {}  # the pieces of each call's name and arguments, by its index
    cut_off: bool = False  # the reply ended at its length limit

    def add_to_call(self, index: int, name: str | None = None, arguments: str | None = None) -> None:
        names, pieces = self.calls.setdefault(index, ([], []))
        if name and names != [name]:  # some servers repeat the name in every event
            names.append(name)
        if arguments:
            pieces.append(arguments)

    @property
    def text(self) -> str:
        return "".join(self.content)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall("".join(names), "".join(pieces)) for names, pieces in self.calls.values()]


class ReplyReader:
    """Parses one HTTP reply. A subclass interprets the body of a 200, fills in the attributes, and calls `finish`."""

    __slots__ = (
        "_http", "arrived", "asked_tokens", "body", "cached_tokens", "done", "error", "finished_at", "first_bytes",
        "input_tokens", "kept", "model", "output_tokens", "reasoning_bytes", "reasoning_tokens", "retry_after_s",
        "status", "text", "times",
    )  # fmt: skip
    ACCEPTS = "application/json"

    def __init__(self, asked_tokens: int) -> None:
        self.asked_tokens = asked_tokens  # where nothing is generated, the results that are due
        self.arrived = 0.0  # when the bytes now being read arrived
        self.times = array("d")  # when each event with generated output arrived; a success has at least one
        self.text = bytearray()  # all that was generated: reasoning, answer and tool calls
        self.kept: KeptReply | None = None  # the caller sets it before any byte comes, if the reply will be checked
        self.first_bytes = 0  # how much of the text came in the first event that had any
        self.reasoning_bytes = 0  # how much of it is reasoning
        self.model: str | None = None  # as the reply names it
        self.status: int | None = None
        self.retry_after_s: float | None = None  # how long a server that refused the request asks to be left alone
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.reasoning_tokens: int | None = None  # a part of output_tokens
        self.finished_at: float | None = None  # when the server said that generation was over; usage may follow
        self.error: str | None = None
        self.done = False  # the outcome is final, and later bytes are ignored
        self.body = bytearray()
        self._http: Any = httptools.HttpResponseParser(self)

    def end_body(self, error_if_incomplete: str) -> None:
        """Called when no more of the body will come. It must call `finish`."""
        raise NotImplementedError

    def vectors(self) -> list[list[float]]:
        """The numbers that a success holds for each input of a batch. Never called in the timed loop."""
        return []

    def progressed_at(self) -> float | None:
        """When the latest token arrived."""
        return self.times[-1] if self.times else None

    def end_if_endless(self) -> None:
        """Fails a reply that goes on past any use. It is called now and then, and so costs a token nothing."""
        if self.status != 200 and len(self.body) >= _KEPT_BYTES:
            self.end("")

    def feed(self, data: bytes, arrived: float) -> None:
        self.arrived = arrived
        try:
            self._http.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.end(f"protocol: the reply is not valid HTTP ({error})")

    def end(self, error_if_incomplete: str) -> None:
        """No more bytes will come. An error that the server gave takes precedence over the one given here."""
        if self.status not in (None, 200):
            moved = self.status in _REDIRECTS and "a redirect, which is never followed; give the URL that it leads to"
            self.finish(f"http_{self.status}: {moved or error_message(self.body[:_KEPT_BYTES]) or 'no message'}")
        elif not self.done:
            self.end_body(error_if_incomplete)

    def finish(self, error: str | None) -> None:
        """Sets the outcome, unless there is one already. An error reads "kind: message"."""
        if not self.done:
            self.done, self.error = True, error
            self._http = None  # it refers back to this reader, and the garbage collector is off

    def note_usage(
        self,
        input_tokens: int | None,
        output_tokens: int | None,
        cached_tokens: int | None,
        reasoning: int | None = None,
    ) -> None:
        """Keeps the server's counts, except those that are absent or impossible."""
        if input_tokens is not None and 0 <= input_tokens < _MOST_TOKENS:
            self.input_tokens = input_tokens
        if output_tokens is not None and 0 <= output_tokens < _MOST_TOKENS:
            self.output_tokens = output_tokens
        if cached_tokens is not None and 0 <= cached_tokens < _MOST_TOKENS:
            self.cached_tokens = cached_tokens
        if reasoning is not None and 0 <= reasoning < _MOST_TOKENS:
            self.reasoning_tokens = reasoning

    def note_model(self, model: Any) -> None:
        if model and isinstance(model, str):
            name = model[:_LONGEST_NAME]
            if self.model is None:
                self.model = name
            elif self.model != name and _THEN not in self.model:
                self.model += _THEN + name

    # httptools calls the next four.

    def on_header(self, name: bytes, value: bytes) -> None:
        if name[0] in b"Rr" and not self.done and self._http.get_status_code() >= 400:
            if name.lower() == b"retry-after-ms":  # Azure's and OpenAI's, and the more exact
                self.retry_after_s = _seconds(value, 0.001) or self.retry_after_s
            elif name.lower() == b"retry-after":
                self.retry_after_s = self.retry_after_s or _seconds(value, 1.0)

    def on_headers_complete(self) -> None:
        if not self.done and (status := self._http.get_status_code()) >= 200:
            self.status = status

    def on_body(self, chunk: bytes) -> None:
        """Collects the body, or only its start for an error. A protocol that streams overrides this."""
        if self.status == 200 or len(self.body) < _KEPT_BYTES:
            self.body += chunk

    def on_message_complete(self) -> None:
        if self.status is not None:
            self.end("truncated: the stream ended without a finish reason")


def _seconds(value: bytes, unit: float) -> float | None:
    """A wait that is given as a number, or as an HTTP date."""
    try:
        seconds = float(value) * unit
    except ValueError:
        from email.utils import mktime_tz, parsedate_tz

        seconds = math.nan
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(value.decode("latin-1")):
                seconds = mktime_tz(date) - time.time()
    return seconds if 0 < seconds < math.inf else None


def error_message(body: bytes | bytearray) -> str:
    """The message in an error body, however the server nests it, on one line."""
    text = body.decode(errors="replace")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    for key in ("error", "detail", "message"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    return " ".join((value if isinstance(value, str) else text).split()).encode(errors="replace").decode()
