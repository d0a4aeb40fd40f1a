"""The shape of results.json. A missing value is None, never 0."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from msgspec import Struct, field

from reports.store.records import SCHEMA_VERSION, Cell, Client, Failure, Finding, Run, Server, TaskMetric, Unit


class Distribution(Struct, frozen=True, kw_only=True):
    n: int = 0
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    std: float | None = None


class Validity(Struct, frozen=True, kw_only=True):
    n: int  # the replies that were checked
    valid: int


@dataclass(frozen=True)
class Metric:
    """How a field of `Metrics` is judged and titled."""

    title: str  # in selectors and charts
    unit: str
    better: Literal["higher", "lower"] | None = None  # with a direction it gets intervals, and can be ranked and gated
    heading: str = ""  # for a table's column, where the title is too long
    abbreviation: str = ""  # heading and unit together, for the terminal and Markdown
    scale: float = 1  # from the stored value to `unit`


Figure = float | None


class Metrics(Struct, kw_only=True):
    """A cell's figures. Each field is the one declaration of its metric; `metrics.aggregate` computes its value."""

    requests_per_s: Annotated[Figure, Metric("Request throughput", "requests/s", "higher", "Requests", "req/s")] = None
    output_tokens_per_s: Annotated[
        Figure, Metric("Output throughput", "tokens/s", "higher", "Output", "output tok/s")
    ] = None
    inputs_per_s: Annotated[Figure, Metric("Input throughput", "inputs/s", "higher", "Inputs", "inputs/s")] = None
    total_tokens_per_s: Annotated[Figure, Metric("Total throughput", "input and output tokens/s", "higher")] = None
    ttft_ms: Annotated[Distribution, Metric("TTFT", "ms", "lower")] = Distribution()
    tpot_ms: Annotated[Distribution, Metric("TPOT", "ms", "lower")] = Distribution()
    itl_ms: Annotated[Distribution, Metric("ITL", "ms", "lower")] = Distribution()
    e2e_ms: Annotated[Distribution, Metric("End to end", "ms", "lower", "E2E")] = Distribution()
    ttft_from_due_ms: Annotated[Distribution, Metric("TTFT from due", "ms", "lower")] = Distribution()
    e2e_from_due_ms: Annotated[Distribution, Metric("End to end from due", "ms", "lower")] = Distribution()
    send_lag_ms: Annotated[Distribution, Metric("Send lag", "ms")] = Distribution()
    connect_ms: Annotated[Distribution, Metric("Wait for a connection", "ms")] = Distribution()
    sent_per_s: Annotated[Figure, Metric("Rate achieved", "requests/s")] = None
    sessions_per_s: Annotated[Figure, Metric("Session throughput", "sessions/s")] = None
    concurrent_users: Annotated[Figure, Metric("Concurrent users", "sessions")] = None
    peak_concurrency: Annotated[int | None, Metric("Peak concurrency", "requests")] = None
    slo_attainment: Annotated[Figure, Metric("In SLO", "%", "higher", abbreviation="within SLO", scale=100)] = None
    goodput_per_s: Annotated[Figure, Metric("Goodput", "requests/s", "higher", abbreviation="good req/s")] = None
    tool_calls: Annotated[Validity | None, Metric("Replies with tool calls", "count")] = None
    json_replies: Annotated[Validity | None, Metric("JSON replies", "count")] = None
    valid_share: Annotated[Figure, Metric("Valid replies", "%", abbreviation="valid replies", scale=100)] = None
    preemptions: Annotated[Figure, Metric("Preemptions", "count")] = None
    acceptance_rate: Annotated[Figure, Metric("Accepted", "% of drafted tokens", scale=100)] = None
    gpu_utilisation: Annotated[Figure, Metric("GPU busy", "%", scale=100)] = None
    gpu_memory_bytes: Annotated[Figure, Metric("GPU memory", "GiB", scale=2**-30)] = None
    joules_per_output_token: Annotated[Figure, Metric("Energy", "J per output token", "lower")] = None
    bandwidth_share: Annotated[Figure, Metric("Bandwidth", "% of peak", scale=100)] = None
    compute_share: Annotated[Figure, Metric("Compute", "% of peak", scale=100)] = None
    cost_per_million_output_tokens: Annotated[
        Figure, Metric("Cost", "per 1M output tokens", "lower", abbreviation="cost of 1M tok")
    ] = None
    cost_per_million_input_tokens: Annotated[  # only where nothing is generated
        Figure, Metric("Cost of input", "per 1M input tokens", "lower", abbreviation="cost of 1M tok")
    ] = None


class Requests(Struct, kw_only=True):
    sent: int = 0
    succeeded: int = 0
    failed: int = 0
    throttled: int = 0  # the part of `failed` that was refused with status 429
    unfinished: int = 0


class Tokens(Struct, kw_only=True):
    input: int | None = None
    output: int | None = None
    cached: int | None = None
    planned_cached: int | None = None
    estimated: bool = False
    free_length: bool = False  # some requests had tools or a schema, so their replies ended by themselves
    # The lengths of the first requests, which every engine got however far it came; 0 for one that failed.
    first_inputs: list[int] = []
    first_outputs: list[int] = []


class Interval(Struct, frozen=True, kw_only=True):
    """A 95% interval across repeats."""

    low: float
    high: float
    repeats: int
    single_start: bool  # the repeats shared one server, so the variation between starts is missing


class Member(Struct, frozen=True, kw_only=True):
    """What one server behind a router did in a trial, warm-up included. None where it has no such counter."""

    role: str  # replica, prefill or decode
    requests: int | None
    output_tokens: int | None
    cached_tokens: int | None


class Repeat(Struct, kw_only=True):
    metrics: Metrics
    repeat: int = 0
    server: Server | None = None
    client: Client | None = None
    records: str | None = None  # the raw file, relative to the output folder
    selection: str | None = None  # equal for repeats that were given the same requests, in any run
    marked_requests: int = 0  # the measured requests in which a marker stood before the user's prompt
    members: list[Member] = []  # empty for a server without a router


BottleneckCode = Literal[
    "kv_cache_full", "batch_cap", "prefill", "memory_bandwidth", "compute", "host", "uneven_replicas", "underloaded"
]


class Bottleneck(Struct, frozen=True, kw_only=True):
    code: str  # a BottleneckCode, or that of a later release
    evidence: str
    remedy: str  # its flags and commands stand in backticks


class TimeSplit(Struct, frozen=True):
    """Shares of the time for which requests were open. They add up to 1."""

    queueing: float
    prefill: float  # a request's own, and that of others which held it up
    decode: float


class CellResult(Cell, kw_only=True):
    id: str  # equal for the same cell in another run
    hardware: str
    valid: bool
    problems: list[Finding] = []
    warnings: list[Finding] = []
    requests: Requests = field(default_factory=Requests)
    tokens: Tokens = field(default_factory=Tokens)
    metrics: Metrics = field(default_factory=Metrics)
    repeats: list[Repeat] = []
    intervals: dict[str, Interval] = {}  # by metric path: "output_tokens_per_s", "ttft_ms.p50"
    slo_met: bool | None = None
    bottleneck: Bottleneck | None = None
    time_split: TimeSplit | None = None
    errors: dict[str, int] = {}  # how often each message came
    skipped_rows: dict[str, int] = {}
    run_id: str = ""
    reproduce: str | None = None  # a command that measures this cell alone
    reproduce_note: str | None = None  # what that command cannot say
    imported_from: str | None = None  # another tool's figures: unverified and never ranked


class Capacity(Struct, kw_only=True):
    """The highest rate that meets the SLO lies between `low` and `high`."""

    label: str
    model: str
    data: str
    hardware: str
    gpus: int | None
    slo: str
    low: float | None  # None: no probe met it
    high: float | None  # None: no probe missed it
    arrivals: str = ""  # tells the search from the usual one, of evenly spaced arrivals and the default warm-up
    unit: Unit = "requests"  # what `low` and `high` count, a second
    requests_per_s: float | None = None  # as measured at `low`
    concurrent_users: float | None = None  # likewise
    cost_per_million_output_tokens: float | None = None  # likewise
    price_per_hour: float | None = None  # of one server
    peak: float | None = None  # the traffic to size for, in `unit` a second
    servers: int | None = None  # that carry `peak`, each at no more than `low`
    cost_per_hour: float | None = None  # of those servers
    probes: int
    note: str = ""  # why the bracket deserves less trust, if it does


class Agreement(Struct, kw_only=True):
    """How far one engine's greedy answers match the other engines' on the same model."""

    label: str
    model: str
    score: float | None  # 0-1; None where the check does not apply
    note: str
    stands_out: bool = False  # so it is not ranked
    varies: bool = False  # its answers differ a little, and it is ranked


class Speed(Struct, frozen=True, kw_only=True):
    cell: str  # its id
    data: str
    load: str
    output_tokens_per_s: float | None
    tpot_ms: float | None  # the median


class Score(TaskMetric, kw_only=True):
    engine: str
    label: str
    model: str
    settings: dict[str, Any]
    hardware: str
    version: str | None
    setup: str  # equal for the same engine, model and settings in another run
    speed: Speed | None = None
    warnings: list[Finding] = []
    run_id: str
    command: str


class Tried(Struct, kw_only=True):
    """One setting in a tuning's search. Its figure is from one start, and the best of them is too good by luck."""

    settings: dict[str, Any]  # those that the search set
    value: float | None  # of the objective; over several cells, the geometric mean
    outcome: Literal["measured", "invalid", "missed_slo", "did_not_start"]
    ratio: float | None = None  # to the defaults; above 1 is better
    ended_early: bool = False  # it had plainly lost
    note: str = ""
    step: str = ""  # its records and logs, relative to the run's folder


class Gain(Struct, frozen=True, kw_only=True):
    """Tuned against defaults, with a 95% interval if there were repeats. Above 1 is better."""

    ratio: float
    low: float | None
    high: float | None


class Worse(Struct, frozen=True, kw_only=True):
    metric: str  # its path
    load: str
    default: float
    tuned: float
    factor: float  # by which it is worse
    clear: bool  # its 95% interval excludes no change


class Tuning(Struct, kw_only=True):
    label: str
    model: str
    objective: str
    budget: int
    tried: list[Tried]
    best: dict[str, Any]  # empty if nothing beat the defaults
    gain: Gain | None = None  # this and the rest come from the second measurement alone
    confirmed: bool = False
    worse: list[Worse] = []
    command: str | None = None  # that served `best`
    note: str = ""
    run_id: str = ""


Certainty = Literal["clear", "too close to call", "too few requests", "one repeat", "single start"]


class StandingRow(Struct, frozen=True, kw_only=True):
    """One engine against the baseline. Above 1 is better, for latency too."""

    label: str
    engine: str
    gpus: int | None
    precision: str | None  # set only where the rows differ in it
    ratio: float  # the geometric mean of `ratios`
    low: float | None  # a 95% interval across fresh servers; None without two of them on each side
    high: float | None
    worst: float
    best: float
    wins: int  # the workloads on which it had the best figure of all rows, however narrowly
    too_close: bool  # it is a rival of the leader's, and too close to call
    ratios: list[float]  # in the order of the standing's `data`


class Standing(Struct, frozen=True, kw_only=True):
    """Engines ranked over all the workloads that they share, for one model on one kind of hardware."""

    model: str
    metric: Literal["throughput", "latency"]
    task: str | None = None  # as in its cells
    hardware: str
    per_gpu: bool
    baseline: str
    workloads: int
    data: list[str]  # their names
    loads: list[str]  # the load at which each was decided
    rows: list[StandingRow]  # best first
    leader: int = 0  # the place in `rows` of the one that stands for the first engine
    rival: int = 1  # and of the one that the answer holds it against
    verdict: Certainty  # of the leader's margin over all rows of the other engines
    caveats: list[str]


class Results(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    run: Run
    complete: bool = True  # False: the run was cut short or has lost a trial, and can be resumed
    missing: list[str] = []  # trials that the run made, and that are gone
    left_out: dict[str, str] = {}  # files among the records that the run did not make, each with the reason
    standings: list[Standing] = []
    cells: list[CellResult] = []
    failures: list[Failure] = []
    capacity: list[Capacity] = []
    agreement: list[Agreement] = []
    tuning: list[Tuning] = []
    scores: list[Score] = []
    unscored: list[Failure] = []  # of the latest evaluation; they fail no run, and their logs are relative to --out
    merged_runs: list[Run] = []  # further runs whose cells are here
    merged_after: str | None = None  # of a merged report: the latest run that its folder held when it was written


_HINTS = get_type_hints(Metrics, include_extras=True)
METRICS: dict[str, Metric] = {name: hint.__metadata__[0] for name, hint in _HINTS.items()}
LATENCIES = tuple(name for name, hint in _HINTS.items() if hint.__origin__ is Distribution and METRICS[name].better)
VALIDITIES = {"tool_calls": "tool call", "json_replies": "JSON reply"}
STATISTICS = ("mean", "p50", "p90", "p95", "p99")
_PATHS = {
    path: declared.better
    for name, declared in sorted(METRICS.items(), key=lambda item: not item[0].endswith("_per_s"))  # rates first
    for path in ([f"{name}.{statistic}" for statistic in STATISTICS] if name in LATENCIES else [name])
}
HIGHER_IS_BETTER = tuple(path for path, better in _PATHS.items() if better == "higher")
METRIC_PATHS = (*HIGHER_IS_BETTER, *(path for path, better in _PATHS.items() if better == "lower"))
"""The figures that have a better and a worse direction, such as "ttft_ms.p50"."""


def metric(metrics: Metrics, path: str) -> float | None:
    """The value at a path such as "output_tokens_per_s" or "ttft_ms.p50"."""
    value: Any = metrics
    for name in path.split("."):
        value = getattr(value, name)
    return None if value is None else float(value)


def value_of(cell: CellResult, path: str, per_gpu: bool = False) -> float | None:
    """The cell's figure at a metric path. With `per_gpu` it is divided by the GPU count, and None without GPUs."""
    value = metric(cell.metrics, path)
    if value is None or not per_gpu:
        return value
    return value / cell.gpus if cell.gpus else None


def paths_for(task: str | None, paths: Iterable[str]) -> list[str]:
    """The paths that stand for these where nothing is generated: inputs for output, and the whole reply for a token."""
    if task is None:
        return list(paths)
    own = (path.replace("output_tokens_per_s", "inputs_per_s").replace("ttft_", "e2e_") for path in paths)
    own = (path.replace("million_output", "million_input") for path in own)
    return list(dict.fromkeys(path for path in own if not path.startswith(("tpot_", "itl_"))))


def throughput_path(cell: Cell) -> str:
    return "inputs_per_s" if cell.task else "output_tokens_per_s"


def throughput(cell: CellResult) -> float:
    """0 where it has none."""
    return value_of(cell, throughput_path(cell)) or 0


Mask = Callable[[Results], Results]
"""Takes out the secrets that an older release stored. The caller knows the rule, and passes it to whatever writes."""


Masking = Callable[[Results], Callable[[Any], Any]]
"""Gives the function that masks those results, or any record behind them, such as a Run or a Trial."""

T = TypeVar("T")


def unmasked(value: T) -> T:
    return value


def no_masking(results: Results) -> Callable[[Any], Any]:
    return unmasked
