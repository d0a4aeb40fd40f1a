"""Requests, sessions and loads: the types that the load generator shares with workloads."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

PromptKind = Literal["ids", "text", "chat"]


class PromptForm(Struct, frozen=True):
    """How a server takes prompts, and how many tokens it adds to one: a BOS, or a chat template."""

    kind: PromptKind
    overhead: int = 0


class Selection(Struct, frozen=True):
    """Selects a trial's requests from a workload. The engine is no part of it, so all engines get the same."""

    seed: int
    stream: str  # names the load and the repeat; each stream has its own synthetic prompts
    first_row: int = 0  # where a file's rows start; they wrap around at its end
    nonce: str = ""  # changes the words of synthetic prompts and of markers, and no row, length or time
    first_marked_pass: int | None = None  # over a file, from 0. 1 suits an empty cache; None marks no pass

    @property
    def key(self) -> str:
        """Seeds lengths and pauses."""
        return f"{self.seed}/{self.stream}"

    @property
    def words_key(self) -> str:
        """Seeds the words that the harness makes up."""
        return self.key + self.nonce


@dataclass(frozen=True, slots=True)
class Request:
    """Messages, tools and schemas are spelled as in OpenAI's Chat Completions API, and other APIs translate them.

    A message has a `role` and a `content`, which is text, a list of parts, or None beside `tool_calls`. It may also
    have `name`, `reasoning_content`, `tool_calls` (whose `arguments` are JSON text) and `tool_call_id`.
    """

    prompt: list[int] | str | list[dict[str, Any]]  # token ids, text, or chat messages
    input_tokens: int | None  # as the server will count them; None where only the server can say
    output_tokens: int
    shared_tokens: int = 0  # leading tokens that another request of this trial also has, on purpose
    think_s: float = 0.0  # the pause between the previous turn's end and this turn
    marked: bool = False  # a marker stands before the user's prompt
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None

    @property
    def chat_fields(self) -> dict[str, Any]:
        """Those of `tools`, `tool_choice` and `response_format` that are set."""
        fields = {"tools": self.tools, "tool_choice": self.tool_choice, "response_format": self.response_format}
        return {name: value for name, value in fields.items() if value is not None}


Session = tuple[Request, ...]
"""The turns of one conversation, sent one after another. Most have a single turn."""


class Load(Struct, frozen=True, kw_only=True):
    """When sessions start. An open loop has a `rate` or replays a trace; a closed loop has a `concurrency`."""

    rate_type: Literal["synchronous", "throughput", "constant", "poisson", "concurrency", "replay"]
    rate: float | None = None
    concurrency: int | None = None  # None with `throughput`: all at once
    requests: int | None = None  # measured sessions; exactly one of this and `duration_s` is set
    duration_s: float | None = None
    warmup: int = 0  # sessions before the measured ones
    burstiness: float | None = None  # the gamma shape of Poisson gaps: 1 is Poisson, lower is burstier
    replay_speed: float | None = None

    @property
    def at_once(self) -> int:
        """The most sessions that a load without a schedule can have open."""
        most = max(self.requests, self.warmup) if self.requests else None
        if self.concurrency:
            return min(self.concurrency, most or self.concurrency)
        return most or 1 if self.rate_type == "throughput" else 1
