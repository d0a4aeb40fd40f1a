"""What a run observed. These types are the stored format: every figure is computed from them, later."""

import dataclasses
from enum import Flag, IntEnum, auto
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from reports.store.suite import RecordedSuite

SCHEMA_VERSION = 1
UNKNOWN = -1
"""Stands for a missing count in an integer column; a missing time is NaN."""

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

Unit = Literal["requests", "sessions"]


class Outcome(IntEnum):
    SUCCEEDED = 0
    FAILED = 1
    UNFINISHED = 2


class Check(IntEnum):
    """What became of a reply that had a schema to meet."""

    INVALID = 0
    VALID = 1
    NOT_COUNTED = 2  # there was nothing to check, or it could not be checked


def later_column(unknown: float) -> Any:
    """Declares a column that older runs lack. Their rows get `unknown`, whose type is the column's."""
    return dataclasses.field(default=None, metadata={"unknown": unknown})


@dataclasses.dataclass(frozen=True)
class Records:
    """One row per request, in the order of the plan. Times are seconds after the trial's clock origin."""

    due: Floats  # in a closed loop, when its slot came free
    sent: Floats  # just before its first byte was written; NaN if it never left
    ended: Floats  # when its outcome was settled
    connect_s: Floats  # how long it waited for a connection; 0 when one was ready
    outcome: Ints
    error: Ints  # index into Trial.errors, or UNKNOWN
    warmup: Flags  # not measured: it came before the measured sessions, or held the load after them
    asked_input: Ints  # UNKNOWN where only the server can count it, as with a user's chat messages
    asked_output: Ints
    planned_cached: Ints  # leading tokens that the workload shares with an earlier request on purpose
    input_tokens: Ints
    output_tokens: Ints
    cached_tokens: Ints  # UNKNOWN where the server does not say
    estimated: Flags  # the server sent no usage, so the counts come from the text
    event_count: Ints  # how many entries of `events` belong to the row
    events: Floats  # when each token-bearing event arrived, row after row
    # Any further column must be a `later_column`.
    session: Ints = later_column(unknown=UNKNOWN)  # its number in the trial; a session's turns are neighbouring rows
    marked: Flags = later_column(unknown=False)  # a marker stood before the user's prompt
    model: Ints = later_column(unknown=UNKNOWN)  # index into Trial.models
    reasoning_tokens: Ints = later_column(unknown=UNKNOWN)  # the part of output_tokens that the server calls reasoning
    inputs: Ints = later_column(unknown=0)  # the texts that it asks to embed or to rank
    images: Ints = later_column(unknown=0)
    likely_input: Ints = later_column(unknown=UNKNOWN)  # our estimate where only the server can count; without images
    # What was streamed, against which the server's counts are checked.
    text_bytes: Ints = later_column(unknown=UNKNOWN)
    reasoning_bytes: Ints = later_column(unknown=UNKNOWN)  # a part of those
    text_words: Ints = later_column(unknown=UNKNOWN)
    text_tokens: Ints = later_column(unknown=UNKNOWN)  # a generous count, made only where the events leave a doubt
    first_tokens: Ints = later_column(unknown=UNKNOWN)  # in the first event
    tool_call: Ints = later_column(unknown=UNKNOWN)  # a Check; UNKNOWN if the request offered no tools
    json_reply: Ints = later_column(unknown=UNKNOWN)  # likewise, if it asked for no JSON
    opens_with_call: Flags = later_column(unknown=False)  # no reasoning or answer came with its tool calls

    def __post_init__(self) -> None:
        for column in dataclasses.fields(self):
            if getattr(self, column.name) is None:
                object.__setattr__(self, column.name, np.full(len(self.due), column.metadata["unknown"]))

    @property
    def free_length(self) -> Flags:
        """The rows with tools or a schema, for which `asked_output` was only a limit."""
        rows: Flags = (self.tool_call != UNKNOWN) | (self.json_reply != UNKNOWN)
        return rows

    # Nearly every formula starts from these three, so they are worked out once.
    @cached_property
    def event_start(self) -> Ints:
        """Where each row's entries begin in `events`."""
        return np.cumsum(self.event_count) - self.event_count

    @cached_property
    def first_event(self) -> Floats:
        return self._event_at(self.event_start)

    @cached_property
    def last_event(self) -> Floats:
        return self._event_at(self.event_start + self.event_count - 1)

    def _event_at(self, index: Ints) -> Floats:
        times, rows = np.full(len(index), np.nan), self.event_count > 0
        times[rows] = self.events[index[rows]]
        times.flags.writeable = False
        return times


class Finding(Struct, frozen=True, omit_defaults=True):
    """A problem or a warning, as it is stored. `reports.findings` declares the codes, and makes these."""

    code: str
    message: str
    share: float | None = None  # of the hardware, where other processes took a measured part of it


class Gpu(Struct, frozen=True):
    name: str
    memory_bytes: int


class Machine(Struct, frozen=True, kw_only=True):
    os: str = ""
    python: str = ""
    cpu: str = ""
    cores: int = 0
    memory_bytes: int = 0
    gpus: list[Gpu] = []
    driver: str | None = None


class ModelFacts(Struct, frozen=True, kw_only=True):
    """What the hardware bounds are computed from; None where the model's config is not known."""

    revision: str | None = None
    context: int | None = None
    parameters: int | None = None
    active_parameters: int | None = None  # multiplied for each token: no input embedding, no idle experts
    head_parameters: int | None = None  # the part of those in the output head, which a prompt's tokens skip
    kv_values_per_token: int | None = None
    attention_width: int | None = None  # layers * query heads * head size
    expert_parameters: int | None = None  # of all the experts in all layers
    experts: int | None = None  # in each layer
    experts_per_token: int | None = None
    weight_bits: int | None = None  # of a quantized checkpoint's matrices
    dtype: str | None = None
    model_type: str | None = None
    quantization: str | None = None  # the checkpoint's method, or "none"
    recurrent: bool | None = None  # some layers keep a state of fixed size for each request


class Source(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The git commit that an engine ran from."""

    commit: str
    repo: str | None = None  # the top of its working tree, on the machine that began the run
    modified: bool = False  # tracked files there differed from the commit
    command: str | None = None  # the user's own, with {checkout} in place of that folder


class Server(Struct, frozen=True, kw_only=True):
    """One start of one engine."""

    start_id: str  # trials with the same id shared a process
    on: str  # local, docker, modal or url
    hardware: str  # "2 x NVIDIA H100 80GB HBM3", "CPU: ... (8 cores)", or "unknown" behind a URL
    machine: Machine = field(default_factory=Machine)  # where the load generator ran
    command: str | None = None
    version: str | None = None
    source: Source | None = None
    plugin: str | None = None  # the name and version of the distribution that its adapter came from
    cold_start_s: float | None = None  # launch to first streamed generation
    form: str = "ids"  # how prompts were sent: ids, text or chat
    api: str | None = None  # None in older runs, where `form` tells
    template_tokens: int = 0  # BOS or chat template: the same in every prompt, so hits on them are normal
    kv_cache_tokens: int | None = None  # the capacity of its KV cache, if it tells
    effective_settings: dict[str, Any] = {}
    details: dict[str, Any] = {}  # image digest, GIL, each device's share
    model: ModelFacts = field(default_factory=ModelFacts)
    answers: list[str] | None = None  # greedy replies to the prompts that every engine gets; None if not asked
    answers_form: str | None = None  # text, chat or a task: only replies to the same form can be compared


class Client(Struct, frozen=True, kw_only=True):
    """The load generator's measurements of its own timing."""

    clock: Literal["kernel", "monotonic"]
    workers: int
    reads: int = 0
    merged_reads: int = 0  # reads that held several token-bearing events, which all carry the last one's time
    clock_steps: int = 0
    read_delay_p99_s: float | None = None  # from a byte's arrival to the client reading it; None without kernel stamps
    longest_stall_s: float = 0.0  # the longest that a worker was away from its sockets
    busy_share: float = 0.0  # CPU time over wall time, of the busiest worker
    lost_workers: int = 0


class Series(Struct, frozen=True):
    """Samples over time, on the trial's clock."""

    times: list[float]
    values: list[float]


class ProcessSamples(Struct, frozen=True, kw_only=True):
    """Counters of the CPU time of one of the engine's processes."""

    name: str
    cpu_seconds: Series
    thread: str  # the one that was most often its busiest
    thread_seconds: Series  # of whichever thread was the busiest between each two samples


class MemberSamples(Struct, frozen=True, kw_only=True):
    """The samples of one of several servers behind an address."""

    role: str  # members with the same role share the same work
    series: dict[str, Series]  # named as in Trial.series, which holds their sums


class Part(Flag):
    """The parts of a cell's identity. Cells are ranked together if WORKLOAD, CONTENT, LOAD and CONDITIONS agree."""

    ENGINE = auto()  # what is measured
    WORKLOAD = auto()  # what is sent: cells that differ here are never matched, not even from run to run
    CONTENT = auto()  # what the workload's name stood for on that day; the only part that is not in the id
    LOAD = auto()  # how hard the engine is pushed
    CONDITIONS = auto()  # the load's finer settings: `compare` matches cells that differ here, with a warning
    ARRIVALS = auto()  # marks those fields of LOAD and CONDITIONS that tell two capacity searches apart
    SEARCH = auto()


class Cell(Struct, kw_only=True):
    """One engine setting under one workload and one load. A new field's default must mean "as in older runs"."""

    engine: Annotated[str, Part.ENGINE]
    label: Annotated[str, Part.ENGINE]
    model: Annotated[str, Part.WORKLOAD]
    gpus: int | None  # 0 on a CPU, None behind a URL
    settings: Annotated[dict[str, Any], Part.ENGINE]  # what the user set
    data: Annotated[str, Part.WORKLOAD]
    data_digest: Annotated[str, Part.CONTENT] = ""  # of the workload's definition or file, whatever the seed
    # How requests were sent: synchronous, throughput, constant, poisson, concurrency or replay.
    rate_type: Annotated[str, Part.LOAD | Part.ARRIVALS]
    rate: Annotated[float | None, Part.LOAD] = None
    concurrency: Annotated[int | None, Part.LOAD] = None  # the cap on open requests
    planned_requests: Annotated[int | None, Part.CONDITIONS] = None
    duration_s: Annotated[float | None, Part.CONDITIONS] = None
    burstiness: Annotated[float | None, Part.CONDITIONS | Part.ARRIVALS] = None
    replay_speed: Annotated[float | None, Part.CONDITIONS] = None
    ignore_eos: Annotated[bool, Part.CONDITIONS] = True
    search: Annotated[Literal["sweep", "capacity"] | None, Part.SEARCH] = None  # the search that chose this load
    # Set only where it alone tells the cell from another of its run.
    warmup: Annotated[int | None, Part.CONDITIONS | Part.ARRIVALS] = None
    task: Annotated[Literal["embeddings", "rerank"] | None, Part.WORKLOAD] = None  # None: text is generated
    sampling: Annotated[dict[str, Any], Part.WORKLOAD] = {}  # empty: greedy
    unit: Unit = "requests"  # what rate, concurrency, planned_requests and warmup count; it follows from the data
    named_by_size: bool = False  # set in a report where only its count or duration tells its load from another

    @property
    def is_open_loop(self) -> bool:
        """Requests leave on a schedule, whether or not earlier ones have ended."""
        return self.rate is not None or self.rate_type == "replay"


class Trial(Struct, kw_only=True):
    """One repeat of one cell: all that is stored beside its records."""

    cell: Cell
    repeat: int  # from 0
    run_id: str | None = None  # the first release did not record it
    started_at: str
    server: Server
    client: Client
    window: tuple[float, float] | None = None  # set when the cell ran for a duration, or its load was held
    held_load: bool = False  # unmeasured sessions followed until the measured ones had ended
    selection: str | None = None  # equal for trials that were given the same requests; None in older runs
    planned_warmup: int | None = None  # as a value of --warmup, with its default filled in; None in older runs
    generated_prompts: bool | None = None  # some prompts are random text, and not a user's; None in older runs
    natural_lengths: bool = False  # the cell asks for forced lengths, and this server or API takes no such request
    stopped_early: bool = False  # it had already missed its SLO, or plainly lost to another setting
    errors: list[str] = []  # "kind: message"
    models: list[str] = []  # the names that the replies gave, and the probe's reply too
    asked_models: list[str] = []  # the served names that its sessions took in turn, if the workload gives any
    # Gauges: running, waiting, kv_usage (0-1), gpu_utilisation (0-1), gpu_memory_bytes, gpu_watts.
    # Counters: preemptions, prefix_hit_tokens, draft_tokens, accepted_tokens, requests, output_tokens, gpu_joules,
    # cpu_seconds.
    series: dict[str, Series] = {}
    processes: list[ProcessSamples] = []  # the busiest first; empty behind a URL and in older runs
    members: list[MemberSamples] = []  # empty for a single server
    skipped_rows: dict[str, int] = {}  # rows of the data that were not used, by reason
    invalid_replies: dict[str, int] = {}  # the measured ones that broke their tools or schemas, by reason
    unchecked_replies: dict[str, int] = {}  # likewise, those that could not be checked
    problems: list[Finding] = []  # seen by the harness and not in the records, such as engine_died
    warnings: list[Finding] = []


class TaskMetric(Struct, kw_only=True):
    """One metric of one task, as lm-eval computed it."""

    task: str
    metric: str  # with its filter, if it has one: "exact_match,strict-match"
    value: float | None
    stderr: float | None
    n: int
    higher_is_better: bool | None = None
    shots: int | None = None
    questions: str  # a digest of the prompts and their right answers


class Evaluation(Struct, kw_only=True):
    """One engine's scores on one lm-eval task, or group of tasks."""

    engine: str
    label: str
    model: str
    settings: dict[str, Any]
    server: Server
    run_id: str | None = None  # the first release did not record it
    lm_eval_version: str
    context: int
    truncated: int = 0  # prompts that did not fit the context
    marks: list[TaskMetric] = []
    warnings: list[Finding] = []  # seen by the harness as it asked


class Skipped(Struct, frozen=True):
    engine: str
    reason: str
    remedy: str


class Failure(Struct, frozen=True, kw_only=True):
    """A job that could not start or go on."""

    label: str
    model: str
    repeat: int
    message: str
    exit_code: int | None = None
    log: str | None = None  # relative to the run's folder
    log_tail: str = ""
    cut_short: bool = False  # by the cluster that it ran on, and through no fault of the engine
    bad_input: bool = False  # the user must choose, and that showed only once the server was up
    folder: str | None = None  # in results, with a log: the run's folder, relative to its output folder


class Run(Struct, kw_only=True):
    id: str  # sorts by time
    started_at: str
    command: str
    harness_version: str
    seed: int
    machine: Machine
    name: str | None = None  # the suite's
    tag: str | None = None  # the user's name for the run
    baseline: str | None = None  # the label that the standings are measured against
    slo: str | None = None
    price_per_hour: float | None = None  # of the hardware that one engine uses
    price_per_gpu_hour: float | None = None
    peak: float | None = None  # the traffic that a capacity is sized for
    max_failed_share: float = 0.01
    skipped: list[Skipped] = []
    suite: RecordedSuite = field(default_factory=RecordedSuite)

    def hourly_price(self, gpus: int | None) -> float | None:
        """Of an engine on so many GPUs."""
        return self.price_per_gpu_hour * gpus if self.price_per_gpu_hour and gpus else self.price_per_hour

    @property
    def is_evaluation(self) -> bool:
        return bool(self.suite.tasks)
