"""Requests, sessions and loads: the types that the load generator shares with workloads."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec import Struct

PromptKind = Literal["ids", "text", "chat"]
Task = Literal["embeddings", "rerank"]
"""What is asked of a server that generates nothing."""
Prompt = list[int] | str | list[dict[str, Any]]
"""Token ids, text, or chat messages."""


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


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class History:
    """The start of a prompt, as a chain of parts that a session's requests share, so that each part exists once."""

    before: "History | None"
    part: Prompt  # never empty; a later part of messages is best begun with the assistant's


@dataclass(frozen=True, slots=True)
class Request:
    """Messages, tools and schemas are spelled as in OpenAI's Chat Completions API, and other APIs translate them.

    A message has a `role` and a `content`, which is text, a list of parts, or None beside `tool_calls`. It may also
    have `name`, `reasoning_content`, `tool_calls` (whose `arguments` are JSON text) and `tool_call_id`.
    """

    prompt: Prompt  # all of it, or what follows `history`
    input_tokens: int | None  # as the server will count them; None where only the server can say
    output_tokens: int
    shared_tokens: int = 0  # leading tokens that another request of this trial also has, on purpose
    think_s: float = 0.0  # the pause between the end of the requests that it waits for and this one
    marked: bool = False  # a marker stands before the user's prompt
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    documents: tuple[str, ...] = ()  # a batch to embed, or to rank against `prompt`; then there are no output tokens
    images: int = 0  # among its messages and their history
    model: str | None = None  # a served name, such as an adapter's, in place of the server's model
    history: History | None = None  # protocols never see one: they are given `whole()`
    after: tuple[int, ...] | None = None  # the earlier requests of its session that it waits for; None: the previous
    likely_tokens: int | None = None  # our estimate of the input, where `shared_tokens` is an estimate too

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def asks_for_json(self) -> bool:
        return self.response_format is not None and self.response_format.get("type") != "text"

    @property
    def has_schema(self) -> bool:
        """Its reply may be a tool call or must be JSON. Such a reply ends by itself, and is checked afterwards."""
        return self.offers_tools or self.asks_for_json

    def whole(self) -> "Request":
        """The same request with its history written out. A history of text begins the first of its messages."""
        if (link := self.history) is None:
            return self
        parts: list[Any] = []
        while link:
            parts.append(link.part)
            link = link.before
        parts.reverse()
        own: Any = self.prompt
        if not isinstance(parts[0], str):
            own = [entry for part in (*parts, own) for entry in part]
        elif isinstance(own, str):
            own = "".join((*parts, own))
        else:
            own = [own[0] | {"content": "".join((*parts, own[0]["content"]))}, *own[1:]]
        return replace(self, prompt=own, history=None)

    @property
    def chat_fields(self) -> dict[str, Any]:
        """Those of `tools`, `tool_choice` and `response_format` that are set."""
        fields = {"tools": self.tools, "tool_choice": self.tool_choice, "response_format": self.response_format}
        return {name: value for name, value in fields.items() if value is not None}


Session = tuple[Request, ...]
"""The requests of one conversation or agent, each sent once those that it waits for have ended. Most have just one."""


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
