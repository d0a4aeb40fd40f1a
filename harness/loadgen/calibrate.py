"""Runs the load generator against the simulated engine, and compares what it reports with what really happened."""

import itertools
import math
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from rich.console import Console
from rich.table import Table

from harness.loadgen.generate import send_sessions
from harness.loadgen.limits import usable_cores, workers_for
from harness.loadgen.parent.bodies import encode_request
from harness.loadgen.protocols import protocol_for
from harness.loadgen.spec import LoadError, LoadResult, Target
from reports.store.records import Floats, Outcome
from workloads.request import Load, Request, Session

TTFT_MS, ITL_MS, TOKENS = 50, 10, 100
FIRST_RATE = 3200  # tokens/s; each step doubles it
SECONDS = 2.0
MOST_ERROR_MS = (1.0, 5.0)  # of the reported p50 and p99
MOST_LAG_MS = 25.0  # p99
MOST_MERGED_SHARE = 0.05
MOST_SERVER_DELAY_MS = 20.0  # 2% of a reply, and so of the rate
_HALVINGS = 2
_SERVER_TOKENS_PER_S = 50_000  # one simulated engine writes this many with room to spare


@dataclass(frozen=True, kw_only=True)
class Step:
    """One token rate. Errors are the reported percentile less the true one, at p50 and p99."""

    tokens_per_s: int
    workers: int
    failed: int
    ttft_error_ms: tuple[float, float]
    e2e_error_ms: tuple[float, float]
    lag_ms: float
    merged_share: float
    read_delay_ms: float
    busy_share: float
    server_delay_ms: float  # how far behind its plan the median reply ended
    clock: str

    @property
    def limit(self) -> str | None:
        """Why this rate could not be measured accurately, or None if it could."""
        errors = (*self.ttft_error_ms, *self.e2e_error_ms)
        if self.failed:
            return "requests failed"
        if self.server_delay_ms > MOST_SERVER_DELAY_MS:
            return "the simulator fell behind"
        if any(abs(error) > most for error, most in zip(errors, MOST_ERROR_MS * 2, strict=True)):
            return "times were off"
        if self.lag_ms > MOST_LAG_MS:
            return "requests left late"
        behind = self.merged_share > MOST_MERGED_SHARE and self.read_delay_ms > ITL_MS
        return "reads fell behind" if behind else None


def calibrate(console: Console) -> None:
    console.print(
        f"Calibrating against the simulated engine: first token after {TTFT_MS} ms, then one every {ITL_MS} ms. "
        f"Usable cores: {usable_cores()}."
    )
    with console.status("") as status:

        def attempt(tokens_per_s: int) -> Step:
            status.update(f"{tokens_per_s:,} tokens/s")
            return measure(tokens_per_s)

        steps = search(attempt)
    console.print(_table(steps))
    for line in conclusions(steps):
        console.print(line)


def search(attempt: Callable[[int], Step]) -> list[Step]:
    """Doubles the rate until it fails, then narrows the gap. A rate gets two tries: any machine pauses now and then."""
    steps: list[Step] = []

    def holds(tokens_per_s: int) -> bool:
        step = attempt(tokens_per_s)
        steps.append(attempt(tokens_per_s) if step.limit else step)
        return steps[-1].limit is None

    low, high = 0, FIRST_RATE
    while holds(high):
        low, high = high, 2 * high
    for _ in range(_HALVINGS if low else 0):
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return sorted(steps, key=lambda step: step.tokens_per_s)


def measure(tokens_per_s: int, seconds: float = SECONDS) -> Step:
    rate = tokens_per_s / TOKENS
    load = Load(rate_type="constant", rate=rate, requests=round(rate * seconds))
    servers = max(min(math.ceil(tokens_per_s / _SERVER_TOKENS_PER_S), usable_cores() // 2), 1)
    workers = min(workers_for(rate, TOKENS), max(usable_cores() - servers, 1))
    with _simulators(servers) as (url, truths):
        target = Target(url=url, model="simulated", body=protocol_for(None, "ids").optional_fields, timeout_s=10)
        arrivals = (index / rate for index in itertools.count())
        observed = send_sessions(target, _session, arrivals, load, workers=workers)
        truth = {row["body_crc"]: row for row in truths()}
    crcs = [zlib.crc32(encode_request(target, _session(i)[0]).body) for i in range(load.requests or 0)]
    return _compare(tokens_per_s, observed, [truth.get(crc) for crc in crcs])


def conclusions(steps: list[Step]) -> list[str]:
    held = [step for step in steps if step.limit is None]
    first, beyond = steps[0], next(step for step in steps if step.limit)
    clock = "the kernel's stamps" if first.clock == "kernel" else "the clock at each read"
    error = (
        f"Timing error: TTFT is off by {first.ttft_error_ms[0]:.2f} ms at p50 and {first.ttft_error_ms[1]:.2f} ms "
        f"at p99, at {first.tokens_per_s:,} tokens/s, by {clock}."
    )
    if not held:
        return [
            error,
            f"Highest measurable rate: under {first.tokens_per_s:,} tokens/s, where {first.limit}. "
            "This machine is busy or paused often: stop other work, and calibrate again.",
        ]
    more = " The client may manage more against a faster server." if "simulator" in str(beyond.limit) else ""
    highest = f"Highest measurable rate: {held[-1].tokens_per_s:,} tokens/s."
    return [error, f"{highest} At {beyond.tokens_per_s:,}, {beyond.limit}.{more}"]


def _session(index: int) -> Session:
    return (Request([index, *range(127)], 128, TOKENS),)


def _compare(tokens_per_s: int, observed: LoadResult, truths: list[dict[str, Any] | None]) -> Step:
    records, client = observed.records, observed.client
    good = (records.outcome == Outcome.SUCCEEDED) & np.array([truth is not None for truth in truths])
    if not good.any():
        raise LoadError(f"No request to the simulated engine succeeded: {'; '.join(observed.errors[:3])}")

    def true(name: str) -> Floats:
        return np.array([truth[name] for truth, kept in zip(truths, good, strict=True) if kept and truth])

    def error_ms(event: Any, name: str) -> tuple[float, float]:
        reported, real = records.events[event[good]] - records.sent[good], true(name) - true("arrived")
        p50, p99 = (np.percentile(reported, [50, 99]) - np.percentile(real, [50, 99])) * 1e3
        return float(p50), float(p99)

    ends = np.cumsum(records.event_count)
    return Step(
        tokens_per_s=tokens_per_s,
        workers=client.workers,
        failed=int((~good).sum()),
        ttft_error_ms=error_ms(ends - records.event_count, "first"),
        e2e_error_ms=error_ms(ends - 1, "last"),
        lag_ms=float(np.percentile((records.sent - records.due)[good], 99)) * 1e3,
        merged_share=client.merged_reads / client.reads,
        read_delay_ms=(client.read_delay_p99_s or client.longest_stall_s) * 1e3,
        busy_share=client.busy_share,
        server_delay_ms=float(np.median(true("last") - true("arrived"))) * 1e3 - TTFT_MS - (TOKENS - 1) * ITL_MS,
        clock=client.clock,
    )


def _table(steps: list[Step]) -> Table:
    table = Table(
        box=None,
        pad_edge=False,
        caption="Errors: how far the reported p50 / p99 is from the true one, in ms.",
        caption_justify="left",
    )
    for heading in ("Tokens/s", "TTFT error", "E2E error", "Send lag p99", "Workers", "Busy"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Result")
    for step in steps:
        table.add_row(
            f"{step.tokens_per_s:,}",
            *("{:.2f} / {:.2f}".format(*errors) for errors in (step.ttft_error_ms, step.e2e_error_ms)),
            f"{step.lag_ms:.2f} ms",
            str(step.workers),
            f"{step.busy_share:.0%}",
            step.limit or "held",
        )
    return table


@contextmanager
def _simulators(count: int) -> Iterator[tuple[str, Callable[[], list[dict[str, Any]]]]]:
    """Yields their shared URL, and a function that ends them and returns their true times."""
    with ExitStack() as stack:
        port, processes = "0", []
        for _ in range(count):
            flags = f"--port {port} --share-port --until-eof --ttft-ms {TTFT_MS} --itl-ms {ITL_MS}"
            command = [sys.executable, "-P", "-m", "engines.sim", *flags.split()]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            assert process.stdout
            if not (line := process.stdout.readline().decode().strip()):
                raise LoadError("The simulated engine did not start; its own message is above.")
            url, port = line.split()[-1], line.rpartition(":")[2]
            processes.append(process)

        def truths() -> list[dict[str, Any]]:
            return [row for each in processes for row in msgspec.json.decode(each.communicate()[0] or b"[]")]

        yield url, truths
