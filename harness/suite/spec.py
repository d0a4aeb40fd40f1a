"""What a user asks for. Each field is a key of a suite file and, where it carries a Flag, a flag of `harness run`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_type_hints

from msgspec import Meta, Struct

from harness.loadgen.protocols import PROTOCOLS, ApiName
from workloads.definition import Definition

RateType = Literal["synchronous", "throughput", "constant", "poisson", "concurrency", "sweep", "replay", "capacity"]

MAX_OPEN_REQUESTS = 100_000
MAX_REQUESTS = 10_000_000
MAX_CELLS = 10_000
MAX_TRIALS = 100_000  # cells times repeats
MAX_LIST = 1000  # engines, models, loads, workloads or rates in one list
MAX_BUDGET = 100
WEEK_S = 7 * 24 * 3600

# The upper bounds also keep out infinity and NaN.
Rate = Annotated[float, Meta(gt=0, le=1_000_000)]
Seconds = Annotated[float, Meta(gt=0, le=WEEK_S)]
Concurrency = Annotated[int, Meta(ge=1, le=MAX_OPEN_REQUESTS)]
Count = Annotated[int, Meta(ge=1, le=1000)]
Name = Annotated[str, Meta(min_length=1)]

ENGINES, TRAFFIC, RESULTS, CLUSTERS = "Engines", "Traffic", "Results", "Modal and Slurm"
"""The panels of --help."""


@dataclass(frozen=True)
class Flag:
    """How a key is given on the command line. A list takes commas or a repeated flag."""

    panel: str
    metavar: str | None  # None: a switch that sets the key to false
    help: str
    name: str | None = None  # by default the key, with hyphens
    only_on: tuple[str, ...] = ()  # the values of --on that it applies to, if not all


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An engine in a suite: an adapter's name, a URL or a command. A list among its settings is an axis."""

    engine: Name | None = None
    url: Name | None = None
    command: Name | None = None
    label: Name | None = None
    models: list[Name] = []  # instead of the suite's
    settings: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return self.engine or ("url" if self.url else "command")


class LoadOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The keys of a load that take one value. `to_load` passes on each one that the generator's Load has too."""

    requests: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_REQUESTS)] | None,
        Flag(TRAFFIC, "N", "Measure this many requests, or sessions, in each repeat of a cell."),
    ] = None
    duration: Annotated[Seconds | None, Flag(TRAFFIC, "S", "Or measure for this many seconds. Default: 30.")] = None
    warmup: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_REQUESTS)] | None,
        Flag(TRAFFIC, "N", "Requests before the measured ones. Default: a few."),
    ] = None
    burstiness: Annotated[
        Annotated[float, Meta(ge=0.001, le=1_000_000)] | None,
        Flag(TRAFFIC, "X", "Gamma shape of the gaps: 1 is Poisson, less is burstier."),
    ] = None
    replay_speed: Annotated[Rate | None, Flag(TRAFFIC, "X", "2 replays a trace twice as fast.")] = None


class LoadSpec(LoadOptions, frozen=True, kw_only=True, omit_defaults=True):
    """A load as a suite writes it. Its lists expand into a grid."""

    data: Annotated[
        list[Definition], Flag(TRAFFIC, "D,D|all", "in_out_<in>_<out>, or a file. Default: in_out_128_1024.")
    ] = []
    rate_type: Annotated[
        list[RateType | Literal["all"]],
        Flag(
            TRAFFIC,
            "T,T|all",
            "synchronous (default), throughput, constant, poisson, concurrency, sweep, replay or capacity. "
            "all: the first three.",
        ),
    ] = []
    rate: Annotated[
        list[Rate],
        Flag(TRAFFIC, "R,R", "Requests/s, or sessions/s on multi-turn data. Default: 0.5 to 4, until saturated."),
    ] = []
    concurrency: Annotated[list[Concurrency], Flag(TRAFFIC, "N,N", "Requests in flight, or sessions under way.")] = []


def _on(places: str, metavar: str, help: str) -> Flag:
    return Flag(CLUSTERS, metavar, help, only_on=tuple(places.split()))


class Suite(LoadSpec, frozen=True, kw_only=True, omit_defaults=True):
    """Its own load keys are the defaults of its `loads`, or the only load if it lists none."""

    name: Name | None = None
    engines: list[Entry] = []  # --engine, --url and --command
    settings: dict[str, Any] = {}  # --set
    loads: list[LoadSpec] = []
    models: Annotated[
        list[Name], Flag(ENGINES, "M,M|all", "A hub name or a folder; with --url, the served name.", "model")
    ] = []
    tokenizer: Annotated[Name | None, Flag(ENGINES, "T", "A hub name or a folder. Default: the model's.")] = None
    on: Annotated[
        Literal["local", "docker", "modal", "slurm"],
        Flag(ENGINES, "local|docker|modal|slurm", "Where engines run. Default: local."),
    ] = "local"
    gpus: Annotated[
        list[Annotated[int, Meta(ge=0)]] | None,  # empty: use the CPU
        Flag(
            ENGINES,
            "0,1|none",
            "The GPUs that engines may use. Default: all visible.",
            only_on=("local", "docker", "slurm"),
        ),
    ] = None
    parallel: Annotated[
        Count | None, Flag(ENGINES, "N", "Jobs at once, on disjoint GPUs. Default: 1; 4 on a cluster.")
    ] = None
    restart: Annotated[
        Literal["repeat", "cell", "never"], Flag(ENGINES, "repeat|cell|never", "When to start afresh. Default: repeat.")
    ] = "repeat"
    api: Annotated[
        ApiName | None, Flag(ENGINES, "API", f"{', '.join(PROTOCOLS)}. Default: token ids, else text, else chat.")
    ] = None
    api_key_env: Annotated[
        Name | None, Flag(ENGINES, "NAME", "The environment variable that holds the API key of one host.")
    ] = None
    repeats: Annotated[Count | None, Flag(TRAFFIC, "N", "Default: 1 on a CPU, else 3.")] = None
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None, Flag(TRAFFIC, "N", "Default: fresh for each run.")
    ] = None
    timeout: Annotated[Seconds, Flag(TRAFFIC, "S", "The longest wait for a request's next token. Default: 300.")] = (
        300.0
    )
    ignore_eos: Annotated[bool, Flag(TRAFFIC, None, "Let replies end by themselves.", "no-ignore-eos")] = True
    sampling: Annotated[
        dict[str, Any], Flag(TRAFFIC, "K=V,K=V", "Such as temperature=0.7,top_p=0.9, for all engines. Default: greedy.")
    ] = {}
    token_budget: Annotated[
        Annotated[int, Meta(ge=1, le=10**15)] | None,
        Flag(TRAFFIC, "N", "The most input and asked output tokens for each server.", only_on=("local", "docker")),
    ] = None
    slo: Annotated[Name | None, Flag(RESULTS, "SLO", "Such as 'ttft.p99<500ms,tpot.p95<30ms'.")] = None
    price_per_hour: Annotated[Rate | None, Flag(RESULTS, "X", "Of one engine's hardware, for the cost of tokens.")] = (
        None
    )
    price_per_gpu_hour: Annotated[Rate | None, Flag(RESULTS, "X", "Likewise, for layouts of unequal size.")] = None
    peak: Annotated[
        Rate | None, Flag(RESULTS, "X", "Requests/s or sessions/s to size for, from a capacity search.")
    ] = None
    tag: Annotated[str | None, Flag(RESULTS, "NAME", "A name by which other commands find this run.")] = None
    baseline: Annotated[
        Name | None, Flag(RESULTS, "LABEL", "The engine that the standings compare with. Default: the first.")
    ] = None
    max_failed_share: Annotated[float, Meta(ge=0, lt=1)] = 0.01
    # These three are for `harness tune`. `harness run` measures such a suite at its defaults.
    budget: Annotated[int, Meta(ge=1, le=MAX_BUDGET)] | None = None
    space: dict[str, Any] = {}
    objective: Name | None = None
    # These six are for `harness bisect`.
    repo: Name | None = None
    good: Name | None = None
    bad: Name | None = None
    build: Name | None = None
    metric: list[Name] = []
    threshold: Annotated[float, Meta(ge=0, le=1000)] | None = None
    gpu_type: Annotated[str | None, _on("modal", "TYPE", "On Modal. Default: $GPU_TYPE, or a100.")] = None
    n_gpu: Annotated[int | str | None, _on("modal slurm", "N", "GPUs for each node. Default: $N_GPU, or 1.")] = None
    nnodes: Annotated[int | str | None, _on("modal slurm", "N", "Nodes. Default: $NNODES, or 1.")] = None
    rdma: Annotated[int | str | None, _on("modal", "0|1", "RDMA between Modal's nodes. Default: $RDMA, or 0.")] = None
    slurm: Annotated[str | None, _on("slurm", "'FLAGS'", "For sbatch, as in '--partition=gpu --time=60'.")] = None


FLAGS: dict[str, Flag] = {
    key: note
    for key, hint in get_type_hints(Suite, include_extras=True).items()
    for note in getattr(hint, "__metadata__", ())
    if isinstance(note, Flag)
}


def flag_name(key: str) -> str:
    """As it is typed: `models` gives --model."""
    named = FLAGS[key].name if key in FLAGS else key.removesuffix("s")
    return f"--{named or key.replace('_', '-')}"
