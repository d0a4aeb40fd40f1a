"""Every finding that a cell or a score can have. Each code is declared here once, with all of its effects.

A check raises one with `SATURATED.finding("what it saw")`. Where several are listed, they come in this file's order.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from reports.results import CellResult
from reports.store.records import Finding


@dataclass(frozen=True)
class Kind:
    code: str
    severity: Literal["problem", "warning", "score warning"]  # a problem makes its cell invalid
    description: str  # for the docs' tables
    remedy: str  # ends the message, unless the check has a more exact one
    # "separately": only against cells with the same finding. "never" also keeps it out of exports without verdicts.
    ranked: Literal["as usual", "separately", "never"] = "as usual"
    lead_note: str = ""  # shown with a lead, before the engines that have the finding
    export_note: str = ""  # completes "The figures are ..."; the code then marks the cell in vLLM's formats
    # "overload": too high a rate causes this problem, so the probe still bounds the capacity.
    capacity: Literal["overload", "fails the probe", "ends the search"] | None = None
    ends_sweep: bool = False  # no higher rate is tried
    tag: str = ""  # shown beside the cell throughout the page
    banner: str = ""  # shown at the top of the page, after `lead_note`
    grouped: bool = False  # says the same of every cell, so the terminal prints it once
    in_progress: bool = True  # named in the line that is printed as a trial ends

    def finding(self, observed: str, remedy: str | None = None, share: float | None = None) -> Finding:
        return Finding(self.code, " ".join(filter(None, (observed, remedy or self.remedy))), share)


class Tolerated(NamedTuple):
    """A problem that a check found within its tolerance, and that is therefore only a warning."""

    finding: Finding


def kind_of(finding: Finding) -> Kind:
    """The finding's declaration. A stored code that this release does not declare has no effects."""
    return KINDS.get(finding.code) or Kind(finding.code, "warning", "", "")


def kinds_in(cell: CellResult) -> list[Kind]:
    """The declarations of the cell's problems and warnings."""
    codes = {finding.code for finding in (*cell.problems, *cell.warnings)}
    return [kind for code, kind in KINDS.items() if code in codes]


def has_finding(cell: CellResult, kind: Kind) -> bool:
    return any(finding.code == kind.code for finding in (*cell.problems, *cell.warnings))


_FASTER_CLIENT = (
    "Give the client more cores or a machine of its own, or lower the load; `harness calibrate` finds its limit."
)

FAILED_REQUESTS = Kind(
    "failed_requests",
    "problem",
    "Failed and unfinished requests together exceed `max_failed_share`, 1% by default. Fewer are a warning",
    "See the engine's log, and lower the load if it was overloaded.",
    capacity="overload",
)
RATE_LIMITED = Kind(
    "rate_limited",
    "problem",
    "The server refused requests with status 429. In an open loop, a share up to `max_failed_share` is a warning",
    "Lower the load, or raise the quota.",
    capacity="overload",
    ends_sweep=True,
)
ALL_FAILED = Kind(
    "all_failed",
    "problem",
    "Every request was failing, so the load was ended",
    "See the engine's log.",
    capacity="overload",
    ends_sweep=True,
)
UNFINISHED_REQUESTS = Kind(
    "unfinished_requests",
    "problem",
    "Requests were still open when the cell ended. The same share is tolerated as for `failed_requests`",
    "Lower the load, or shorten the replies.",
    capacity="overload",
)
NO_SUCCESS = Kind(
    "no_success",
    "problem",
    "No measured request succeeded",
    "See the cell's errors and the engine's log.",
    capacity="overload",
)
EMPTY_WINDOW = Kind(
    "empty_window",
    "problem",
    "No token arrived within the measured window, so throughput is null",
    "Raise --duration, use --requests, or lower the load.",
    capacity="overload",
)
STOPPED_EARLY = Kind(
    "stopped_early",
    "problem",
    "A capacity probe, or a setting under tuning, was ended as soon as it had missed the SLO or plainly lost",
    "Use a lower rate.",
    capacity="overload",
)
OVER_BUDGET = Kind(
    "over_budget",
    "problem",
    "The load was cut short by `--token-budget`",
    "To measure the cell again, delete its file in trials/, raise --token-budget and add --resume.",
    capacity="ends the search",
    ends_sweep=True,
)
WRONG_OUTPUT_LENGTH = Kind(
    "wrong_output_length",
    "problem",
    "Over 1% of the replies differ from the asked length (with `--no-ignore-eos`: exceed it). Fewer are a warning",
    "The engine must honour ignore_eos and max_tokens; --no-ignore-eos measures natural lengths instead.",
)
WRONG_INPUT_LENGTH = Kind(
    "wrong_input_length",
    "problem",
    "Over 1% of the prompts of known length were counted differently by the server. Fewer are a warning",
    "Check that --tokenizer is the server's own, and that the server does not cut prompts short.",
)
USAGE_DISAGREES = Kind(
    "usage_disagrees",
    "problem",
    "The server's token counts cannot be what it streamed. If at most 2% of the tokens are in doubt, it is a warning",
    "Check the server's usage reports, and any gateway in front of it.",
)
MODEL_CHANGED = Kind(
    "model_changed",
    "problem",
    "The replies of one cell name different models, or another than the server's first reply did",
    "Turn off any fallback or routing between models, and measure again.",
)
UNPLANNED_CACHE_HITS = Kind(
    "unplanned_cache_hits",
    "problem",
    "Over 5% of the input came from the prefix cache, beyond what the workload shares on purpose",
    "Give --restart cell, or set prefix_cache=false.",
    lead_note="Cache hits, perhaps of preempted requests",
)
ROWS_REUSED = Kind(
    "rows_reused",
    "problem",
    "In a run stored by 0.1.0, the server had already seen some of the file's rows. A warning if it reported no hits",
    "Measure it again.",
)
CACHE_UNVERIFIED = Kind(
    "cache_unverified",
    "problem",
    "In a run stored by 0.1.0, a server that hides its cache hits may have seen the prompts before",
    "Measure it again.",
)
CLIENT_BOUND = Kind(
    "client_bound",
    "problem",
    "The load generator sent or read so late that the figures describe it, and not the engine",
    _FASTER_CLIENT,
    capacity="ends the search",
    ends_sweep=True,
)
ENGINE_DIED = Kind(
    "engine_died",
    "problem",
    "The engine exited or stopped generating during the cell",
    "See the engine's log. To measure the cell again, delete its file in trials/ and add --resume.",
    ends_sweep=True,
)
LOST_WORKER = Kind(
    "lost_worker",
    "problem",
    "A process of the load generator ended during the cell",
    "Check the machine's free memory, and run it again.",
)
MIXED_HARDWARE = Kind("mixed_hardware", "problem", "The repeats ran on different hardware", "Run them all on one kind.")
INCONSISTENT_RECORDS = Kind(
    "inconsistent_records",
    "problem",
    "The outcomes do not add up to the planned requests, or more were open than the cap allows",
    "Run it again, and report a bug if it recurs.",
)
SATURATED = Kind(
    "saturated",
    "warning",
    "In an open loop, the wait for a first token keeps rising, or requests pile up while tokens slow down. "
    "Its latency is not ranked",
    "Lower the rate for latencies that hold.",
    capacity="fails the probe",
    ends_sweep=True,
)
BATCH_LIMITED = Kind(
    "batch_limited",
    "warning",
    "Requests waited while the batch stood at the `max_running` that the harness chose. No engine leads such a cell, "
    "and a probe that failed sets no bound",
    "Set max_running: higher if the memory allows, or else to that number.",
    tag="batch limited",
)
DIFFERENT_ANSWERS = Kind(
    "different_answers",
    "warning",
    "The engine's greedy answers differ from the other engines' almost from their start, or its embeddings or ranks do",
    "Check its model and settings, and its accuracy with `harness eval`.",
    ranked="never",
    tag="different answers",
)
ANSWERS_VARY = Kind(
    "answers_vary",
    "warning",
    "The engine's greedy answers make sense, but are worded differently from the other engines'",
    "Check its accuracy with `harness eval`.",
    lead_note="Answers worded differently",
    tag="answers vary",
    grouped=True,
)
FEWER_VALID_REPLIES = Kind(
    "fewer_valid_replies",
    "warning",
    "The engine's tool calls or JSON replies are valid far less often than another engine's",
    "Check its tool parser, its chat template and that it enforces schemas.",
    ranked="never",
    tag="fewer valid replies",
)
INVALID_REPLIES = Kind(
    "invalid_replies",
    "warning",
    "Some tool calls or JSON replies break their schemas. That may be the model's doing",
    "Compare with another engine, and raise the output limit if replies were cut off.",
)
NO_TOOL_CALLS = Kind(
    "no_tool_calls",
    "warning",
    "Tools were offered, but no reply called one, so the figures may be those of plain chat",
    "Check that the model's chat template takes tools, and that the engine has the tool parser for it.",
)
UNCHECKED_REPLIES = Kind(
    "unchecked_replies",
    "warning",
    "Some replies could not be checked against their schemas, and are not counted",
    "Give each row a valid schema that holds all that it refers to.",
)
UNEQUAL_WORK = Kind(
    "unequal_work",
    "warning",
    "Mean input or output lengths differ from another engine's, so the two are not ranked against each other",
    "Send all engines the same form of prompt (--api), with one tokenizer and chat template.",
    tag="unequal work",
)
SHORT_WINDOW = Kind(
    "short_window",
    "warning",
    "The records hold no steady state, as in a short window of release 0.1.0. Throughput is null, and a probe that "
    "met its SLO sets no bound",
    "Measure it again.",
    tag="short window",
)
BUFFERED_STREAM = Kind(
    "buffered_stream",
    "warning",
    "Something held the stream back. The latencies that this spoils are null, and meet no SLO",
    "Turn off buffering in any proxy or content filter, or measure the engine directly.",
    tag="buffered stream",
)
HIDDEN_TOKENS = Kind(
    "hidden_tokens",
    "warning",
    "The server counted reasoning that it did not stream. The latencies that this spoils are null, and meet no SLO",
    "Have the server stream its reasoning or turn it off, or go by E2E latency.",
    tag="hidden tokens",
)
USAGE_UNVERIFIED = Kind(
    "usage_unverified",
    "warning",
    "In a run stored by 0.1.0, the server counted far more tokens than it sent events, and no text can bear that out",
    "Measure it again.",
    ranked="never",
    tag="unverified counts",
)
IMAGES_UNCOUNTED = Kind(
    "images_uncounted",
    "warning",
    "The server's count of the input has no room for the images, so it may have dropped them",
    "Check that the model takes images, and that the server does not leave them out.",
    ranked="never",
    tag="images not counted",
)
IMAGES_REPEATED = Kind(
    "images_repeated",
    "warning",
    "The server may have seen a file's images before. An engine that caches them then looks faster than on new ones",
    "Use generated images, or a file with a row for each request and --restart cell.",
    lead_note="Images may have been cached",
    tag="images repeated",
)
UNLISTED_MODEL = Kind(
    "unlisted_model",
    "warning",
    "The server's `/v1/models` does not list the name that was given",
    "Check served_name.",
    lead_note="Model not listed by the server",
    tag="unlisted model",
)
GPU_SHARED = Kind(
    "gpu_shared",
    "warning",
    "Other processes used the engine's GPU",
    "Stop them, or use --gpus.",
    lead_note="Perhaps slowed by other processes on the GPU",
    tag="shared GPU",
)
CPU_SHARED = Kind(
    "cpu_shared",
    "warning",
    "The engine ran on this machine's CPU, and other processes took a noticeable share of it",
    "Stop them, and measure again.",
    lead_note="Perhaps slowed by other processes on the CPU",
    tag="shared CPU",
)
SIMULATED = Kind(
    "simulated",
    "warning",
    "The figures are a simulator's",
    "Measure a real engine before deciding anything.",
    ranked="separately",
    lead_note="Simulated",
    export_note="simulated",
    tag="simulated",
    grouped=True,
    banner="These figures come from a simulator, and say nothing about a real engine.",
)
CAVEAT = Kind(
    "caveat",
    "warning",
    "The speed is not the engine's own, as with vLLM on substitute CPU kernels. The regression gate still applies",
    "",
    ranked="never",
    tag="not ranked",
)
DUMMY_WEIGHTS = Kind(
    "dummy_weights",
    "warning",
    "The model has its real shape and random weights",
    "Use the real weights for figures that you publish.",
    ranked="separately",
    lead_note="Dummy weights",
    export_note="from dummy weights",
    tag="dummy weights",
    banner="The model has its real shape and random weights, so answers were not checked.",
    grouped=True,
)
UNREAL_SPECULATION = Kind(
    "unreal_speculation",
    "warning",
    "Speculation ran on generated prompts or dummy weights, so its acceptance rate and speed are unlike real use",
    "Measure speculation on real weights, with your own prompts as --data.",
    ranked="never",
    tag="unreal speculation",
    grouped=True,
)
FORCED_ACCEPTANCE = Kind(
    "forced_acceptance",
    "warning",
    "Speculation accepted a set share of its guesses, right or not, so the replies are not the model's",
    "Use it only to time speculation, at a rate that you measured on real traffic.",
    ranked="separately",
    lead_note="Forced acceptance",
    export_note="from speculation at a forced acceptance rate",
    tag="forced acceptance",
    grouped=True,
)
UNVERIFIED = Kind(
    "unverified",
    "warning",
    "The figures were imported from another tool, and imported cells are never ranked",
    "Measure it with `harness run` to compare.",
    export_note="imported and unverified",
    grouped=True,
)
ESTIMATED_TOKENS = Kind(
    "estimated_tokens",
    "warning",
    "The server sent no usage, so token counts are estimated from the text",
    "Have it honour stream_options.include_usage for exact ones.",
    lead_note="Estimated token counts",
    tag="estimated tokens",
    grouped=True,
)
FEW_SAMPLES = Kind(
    "few_samples",
    "warning",
    "Under five requests lie beyond a percentile: p50 needs 10 requests, p90 50, p95 100 and p99 500",
    "Raise --requests, --duration or --repeats.",
    grouped=True,
    in_progress=False,
)
MISSED_CACHE_HITS = Kind(
    "missed_cache_hits",
    "warning",
    "The prefix cache served under half of the tokens that the workload shares",
    "If it is meant to be on, check prefix_cache and the size of the KV cache.",
    lead_note="Prefix cache off or missed",
)
RESTARTED = Kind("restarted", "warning", "The engine had ended, and was started again for this cell", "Read its log.")
IGNORE_EOS_REJECTED = Kind(
    "ignore_eos_rejected",
    "warning",
    "The server or its API does not take `ignore_eos`, so replies may end early. It is ranked only on equal work",
    "To let every engine's replies end by themselves, give --no-ignore-eos.",
    lead_note="Lengths not forced",
    tag="lengths not forced",
)
TEMPERATURE_REJECTED = Kind(
    "temperature_rejected",
    "warning",
    "The server rejects `temperature`, so it samples in its own way, and its answers are not compared",
    "Expect the lengths of natural replies to vary from run to run.",
    grouped=True,
)
CLIENT_LAG = Kind(
    "client_lag", "warning", "In an open loop, the latest 1% of requests left noticeably late", _FASTER_CLIENT
)
SLOW_CONNECT = Kind(
    "slow_connect",
    "warning",
    "Requests waited noticeably for a connection",
    "Check the server's listen backlog and the network.",
)
MERGED_READS = Kind(
    "merged_reads",
    "warning",
    "Over 10% of the client's reads held several events, so ITL percentiles are null",
    "Go by TPOT, or give the client more cores.",
)
CLOCK_STEPPED = Kind(
    "clock_stepped",
    "warning",
    "The system clock jumped, so a few times are less exact",
    "Let NTP slew the clock, and run it again.",
)
TRUNCATED = Kind("truncated", "score warning", "Prompts lost their start to fit the context", "Raise max_context.")
WINDOWED = Kind(
    "windowed",
    "score warning",
    "Texts longer than the context were scored in windows",
    "Compare only scores from the same context, which max_context sets.",
)
CACHE_UNTESTED = Kind(
    "cache_untested",
    "score warning",
    "Many requests fit in the part of the KV cache that is left unquantized, so the score hides the cost",
    "Use a task with long prompts or few-shot examples.",
)
DECODING_UNTESTED = Kind(
    "decoding_untested",
    "score warning",
    "The engine speculates, but the task generated nothing",
    "Use a generative task.",
)

KINDS = {kind.code: kind for kind in list(globals().values()) if isinstance(kind, Kind)}
