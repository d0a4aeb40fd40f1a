"""What the load generator is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from harness.errors import InputError
from harness.loadgen.protocols import ApiName
from reports.store.records import Client, Records


class LoadError(InputError):
    """A load that this machine cannot generate. The message names the cause and the remedy."""


class Target(Struct, frozen=True, kw_only=True):
    """A server, and what every request to it carries."""

    url: str  # without /v1; may have a path and a query of its own
    base: str = "/v1"  # where the API lies under `url`
    model: str
    api: ApiName | None = None  # None: each request goes to the first API that carries its form of prompt
    body: dict[str, Any] = {}  # further fields, such as sampling, stream_options and ignore_eos
    forcing_fields: tuple[str, ...] = ()  # those of `body` that force a reply's length, which a schema rules out
    length_field: str = "max_tokens"  # what this server calls the limit on a reply's length
    withheld_tokens: int = 0  # what it takes off that limit, and is therefore added to it
    api_key_env: str | None = None  # the variable that holds the key, so that the key itself is never passed around
    headers: dict[str, str] = {}  # over the protocol's own; ${NAME} stands for a variable's value, for the same reason
    budget: Any = None  # a Budget, which admits each session before it is built, and is told the server's counts
    timeout_s: float = 300.0  # the longest wait for a request's next token
    drain_s: float = 600.0  # how long open requests may outlast the window

    @property
    def api_url(self) -> str:
        return self.address("")

    def address(self, route: str) -> str:
        path, mark, query = self.url.partition("?")
        return path.rstrip("/") + self.base + route + mark + query


@dataclass(frozen=True, kw_only=True)
class Reply:
    """The outcome of a single request."""

    error: str | None  # "kind: message"; None on success
    status: int | None  # None if no HTTP reply came
    text: str = ""
    model: str | None = None  # as the reply names it
    input_tokens: int | None = None  # from the server's usage
    output_tokens: int | None = None
    cached_tokens: int | None = None
    retry_after_s: float | None = None
    vectors: Sequence[Sequence[float]] = ()  # for each input of a batch, its embedding or its one score
    ttft_s: float | None = None
    e2e_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Counts so far, over all workers, without the warm-up."""

    elapsed_s: float
    sent: int
    succeeded: int
    failed: int
    events: int
    over_limit: dict[str, int]  # for each watched limit, the requests already known to miss it


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    records: Records
    errors: list[str]
    models: list[str]
    invalid_replies: dict[str, int]  # by reason
    unchecked_replies: dict[str, int]
    client: Client
    origin: float  # time.monotonic() at the records' zero
    window: tuple[float, float] | None
    held_load: bool  # unmeasured sessions followed until the measured ones had ended
    stopped: bool  # `watch` ended the load early
    all_failed: str | None = None  # the latest error, if the load was ended because every request was failing
