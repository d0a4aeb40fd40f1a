"""What is measured, as plain data: an engine as asked for, how it starts, and how to talk to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

Device = Literal["cpu", "cuda"]
Role = Literal["server", "replica", "prefill", "decode"]


class EngineError(Exception):
    """An engine that cannot be set up, started or reached. The message names the cause and the remedy."""


class Refusal(EngineError):
    """Settings or a model that one engine cannot take. `reason` continues a sentence that begins with its label."""

    def __init__(self, label: str, reason: str, remedy: str) -> None:
        super().__init__(f"{label} {reason}. {remedy}")
        self.reason, self.remedy = reason, remedy


class Engine(Struct, frozen=True, kw_only=True):
    """One engine with one model and one set of settings."""

    name: str  # an adapter's, or "url" or "command"
    label: str
    model: str  # a hub name or a folder; with a URL or a command, the served name ("" = ask the server)
    settings: dict[str, Any] = {}  # what the user set
    on: Literal["local", "docker", "slurm"] = "local"
    nodes: int = 1  # that it spans, each with as many GPUs as the first
    device: Device = "cpu"
    gpu_ids: tuple[int, ...] = ()  # NVML indices of the GPUs that it runs on
    url: str | None = None
    command: str | None = None  # with a {port} placeholder
    route: str = ""  # the end of `url`'s path, if that names an API's route
    api: str | None = None  # None: the first on which it answers
    api_key_env: str | None = None
    headers: dict[str, str] = {}  # of every request to it, its key's included; ${NAME} stands for a variable's value
    foreign_key_envs: tuple[str, ...] = ()  # the variables that hold other servers' keys, which it must not inherit
    context: int | None = None  # the longest request that the plan holds, prompt and reply together
    peak: int = 0  # the most requests that the plan may have open at once
    batch: int = 1  # the most texts that a request of the plan asks to embed or to rank
    images: int = 0  # the most in a request of the plan
    cache_room: int | None = None  # the tokens of KV cache that its memory has room for, where that is known
    model_context: int | None = None  # from the model's config
    model_type: str | None = None  # likewise
    model_quantization: str | None = None  # likewise: a method, or "none"
    model_is_recurrent: bool = False  # likewise
    tool_format: str | None = None  # how the model writes tool calls; None if the data has no tools or schemas
    reasoning_format: str | None = None  # likewise. Both are keys of the tables in adapters.parsers
    model_is_dense: bool = False  # likewise: it is known to have no experts
    prompt_form: Literal["ids", "text", "chat"] = "ids"  # the last of these that any of the plan's prompts needs
    has_strict_tools: bool = False  # some of the plan's requests have a tool that says `strict`
    role: Role = "server"  # any other makes it one member of a deployment
    registry: str = ""  # the address at which such a member announces itself, if its router has one

    @property
    def pools(self) -> bool:
        """It is to embed or to rank, and so generates nothing."""
        return self.api in ("embeddings", "rerank")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """What a server understands. The defaults describe an unknown OpenAI-compatible one; a probe narrows them."""

    forms: tuple[Literal["ids", "text", "chat"], ...] = ("ids", "text", "chat")  # those worth probing, best first
    body: Mapping[str, Any] = field(default_factory=dict)  # added to every request, to level sampling
    greedy: Mapping[str, Any] = field(default_factory=dict)  # added to requests at temperature 0
    spellings: Mapping[str, str] = field(default_factory=dict)  # its own names for keys of --sampling
    ignore_eos: Mapping[str, Any] = field(default_factory=lambda: {"ignore_eos": True})  # added to force the length
    unforced_apis: tuple[str, ...] = ()  # those on which it accepts `ignore_eos`, and pays no heed to it
    withheld_tokens: Mapping[str, int] = field(default_factory=dict)  # by API, the most that it takes off a limit
    health: str = "/v1/models"
    metrics_path: str | None = "/metrics"
    # The server's names for: running, waiting, kv_usage, preemptions, prefix_hit_tokens, requests, output_tokens.
    metrics: Mapping[str, str] = field(default_factory=dict)
    late_counters: tuple[str, ...] = ()  # those of `metrics` that it leaves out until they first rise
    reserved_tokens: int = 0  # the part of the context that it states which no request may use
    flush: str | None = None  # a POST here empties the prefix cache; {slot} stands for each of the server's slots
    info: str | None = None  # a GET here gives the version, and perhaps the settings
    owner: str | None = None  # its `owned_by` in /v1/models, by which it is recognised behind a URL


@dataclass(frozen=True, kw_only=True)
class Site:
    """Where a launcher will run the engine, as the engine sees it."""

    host: str
    port: int
    scratch: str  # a folder that is the engine's own, and holds Launch.files
    model: str  # the hub name, or the model's folder there
    version: str  # installed, or else the adapter's pinned one
    bin: str | None = None  # the folder of its programs; None: on the PATH, as in its image
    python: str = "python3"  # the interpreter of its environment

    def program(self, name: str) -> str:
        return f"{self.bin}/{name}" if self.bin else name


@dataclass(frozen=True, kw_only=True)
class Launch:
    commands: tuple[tuple[str, ...], ...]  # one for each process; the first serves the API
    served_name: str
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # written into Site.scratch first
    effective: Mapping[str, Any] = field(default_factory=dict)  # the common settings as passed, levelled ones included
    reads: tuple[str, ...] = ()  # this machine's files, besides the model, that the commands name by absolute path
    check: tuple[str, ...] = ()  # an in-tree engine's quick command that exits 2, with the reason, if it would refuse
    caveat: str | None = None  # why its figures must not be taken for the engine's own


@dataclass(frozen=True)
class Setting:
    kind: type  # bool, int (at least 1), float (a fraction), str, list (of words) or dict (of variables)
    choices: tuple[str, ...] = ()
    neutral: Any = None  # the value that asks for nothing, which every engine can honour


@dataclass(frozen=True)
class Axis:
    """A setting that `harness tune` varies. Leaving it unset is always one of the choices."""

    key: str
    values: tuple[Any, ...]  # besides the default. Numbers count as ordered, and anything else does not
    default: float | None = None  # what the engine takes unasked, where that is a known number
    advised: Any = None  # the one of `values` that its makers advise for this load, if any


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What an engine's axes may depend on, besides the device and the load that `Engine` describes."""

    version: str
    goal: Literal["throughput", "latency"]
    slo: tuple[str, ...] = ()  # the latencies that the SLO limits: ttft, tpot, itl, e2e
    gpu: str = ""  # its name, where that is known
    gpu_bytes: int | None = None  # the memory of one GPU, likewise
    cores: int | None = None  # likewise


@dataclass(frozen=True, kw_only=True)
class Installation:
    """An environment on this machine that holds an engine."""

    bin: str
    python: str
    version: str
    packages: Mapping[str, str]  # versions by normalised name


@dataclass(frozen=True, kw_only=True)
class Availability:
    version: str | None = None
    reason: str | None = None  # why it cannot run; None if it can
    remedy: str = ""


@dataclass(frozen=True, kw_only=True)
class ServerFacts:
    """What a server says about itself."""

    served_name: str = ""
    root: str | None = None  # the model behind that name, if the server says
    listed: tuple[str, ...] = ()  # every name at /v1/models
    bases: tuple[str, ...] = ()  # one name for each listed model that is no adapter or alias of another
    version: str | None = None
    context: int | None = None
    kv_cache_tokens: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """All that the harness knows about one engine."""

    name: str
    version: str  # the pinned release
    launch: Callable[[Engine, Site], Launch]  # pure; raises EngineError for a setting that it cannot honour
    dialect: Dialect = field(default_factory=Dialect)
    image: str | None = None
    settings: Mapping[str, Setting] = field(default_factory=dict)  # its own, besides the common ones
    axes: Callable[[Engine, Conditions], Sequence[Axis]] | None = None  # for tuning; None: the common limits
    apis: tuple[str, ...] = ()  # those that it can serve, besides completions and chat
    takes_images: bool = False
    devices: tuple[Device, ...] = ("cpu", "cuda")
    program: str | None = None  # what its environment's bin folder must hold
    packages: tuple[str, ...] = ()  # what its environment must hold; the first one's version is the engine's
    version_flag: str | None = None  # without packages: the flag on which its program prints its version and ends
    generic: bool = False  # it starts whatever the user names, so nothing is known of the engine or its model
    plugin: str | None = None  # the distribution that it came from, with its version; the catalog fills this in
    in_tree: bool = False  # its server is a module of this project
    requirements: tuple[str, ...] = ()  # what `harness engines install` installs
    prereleases: bool = False  # some of their dependencies are pre-releases, which uv takes only when told to
    also_needs: str = ""  # what `install` cannot bring, as a sentence
    size_gb: float | None = None  # roughly what that takes, with PyTorch for CUDA
    remedy: str = ""  # how else to get it
    cpu_remedy: str = ""  # takes the place of those two where what they install needs a GPU
    key_env: str | None = None  # the variable from which it reads the API key that it then requires
    model_folder: bool = False  # it cannot download, so Site.model is always a folder
    consolidated_weights: bool = False  # where a repository has its weights twice, it loads consolidated.safetensors
    listens_everywhere: bool = False  # its API takes connections on every interface, whatever host it is given
    disaggregates: bool = False  # `launch` honours the roles prefill and decode, and the harness has its router
    obstacle: Callable[[Engine, Installation], Availability | None] | None = None  # what else keeps it from running
