"""Generates a load and returns what was observed. docs/load-generator.md describes the method."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

from harness.loadgen.limits import workers_needed
from harness.loadgen.parent.bodies import encode_request
from harness.loadgen.parent.phases import phases
from harness.loadgen.parent.recorder import Recorder
from harness.loadgen.parent.supervisor import Supervisor
from harness.loadgen.spec import LoadError, LoadResult, Progress, Reply, Target
from harness.loadgen.transport.client import Exchange, HttpClient
from harness.loadgen.transport.connection import Endpoint
from workloads.arrivals import arrival_times, at_replay_speed
from workloads.request import Load, PromptForm, Request, Selection, Session
from workloads.tokenizer.tokens import token_counter
from workloads.workload import Workload, session_source


def generate(
    target: Target,
    workload: Workload,
    form: PromptForm,
    selection: Selection,
    load: Load,
    *,
    workers: int | None = None,
    limits: Mapping[str, float] = {},
    watch: Callable[[Progress], bool] | None = None,
) -> LoadResult:
    """Sends the workload. `watch` is called about four times a second, and ends the load by returning True."""
    return send_sessions(
        target,
        at_replay_speed(session_source(workload, form, selection, load.warmup), load),
        arrival_times(load, workload, selection),
        load,
        workers=workers or workers_needed(load, workload),
        think_s=workload.think_s if workload.mean_turns > 1 else None,
        count_tokens=_lazy_counter(workload.tokenizer) if workload.tokenizer else None,
        limits=limits,
        watch=watch,
    )


def send_sessions(
    target: Target,
    source: Callable[[int], Session],
    arrivals: Iterator[float] | None,
    load: Load,
    *,
    workers: int = 1,
    think_s: float | None = None,
    count_tokens: Callable[[str], int] | None = None,
    limits: Mapping[str, float] = {},
    watch: Callable[[Progress], bool] | None = None,
) -> LoadResult:
    """Sends `source(0)`, `source(1)` and so on at the times in `arrivals`, or in a closed loop if that is None."""
    try:
        Endpoint(target.api_url, target.api_key_env, target.headers)
    except (OSError, ValueError) as error:
        raise LoadError(f"No request can be sent: {error}. Check the server's URL and key.") from None
    if (load.requests is None) == (load.duration_s is None):
        raise LoadError("A load needs either a number of requests or a duration.")
    if load.rate_type == "throughput" and arrivals is not None and load.requests is None:
        raise LoadError("Requests cannot be sent all at once for a duration. Give their number, or a concurrency.")
    slots = load.at_once if arrivals is None else None
    recorder = Recorder(load.warmup, limits, count_tokens)
    supervisor = Supervisor(target, source, load, slots, min(workers, slots or workers), recorder, watch)
    return supervisor.run(phases(load, arrivals, think_s))


def send_one(target: Target, prompt: Any, max_tokens: int) -> Reply:
    """Sends a single request from this process, with the HTTP client that loads use, and waits for the reply.

    `prompt` may be a whole Request.
    """
    request = prompt if isinstance(prompt, Request) else Request(prompt, None, max_tokens)
    try:
        endpoint = Endpoint(target.api_url, target.api_key_env, target.headers)
        exchange = Exchange(endpoint, encode_request(target, request), time.monotonic())
        client = HttpClient(endpoint, target.timeout_s)
    except (OSError, ValueError) as error:
        return Reply(error=f"connect: {error}", status=None)
    with closing(client):
        client.send(exchange)
        while client.in_flight:
            client.poll(0.05)
            client.expire()
    reader = exchange.reader
    try:
        vectors = [] if reader.error else reader.vectors()
    except ValueError as error:
        return Reply(error=f"protocol: a result is not a list of numbers ({error})", status=reader.status)
    return Reply(
        error=reader.error,
        status=reader.status,
        text=reader.text.decode(),
        model=reader.model and endpoint.printable(reader.model),
        input_tokens=reader.input_tokens,
        output_tokens=reader.output_tokens,
        cached_tokens=reader.cached_tokens,
        retry_after_s=reader.retry_after_s,
        vectors=vectors,
        ttft_s=reader.times[0] - exchange.sent if reader.times else None,
        e2e_s=reader.times[-1] - exchange.sent if reader.times else None,
    )


def _lazy_counter(tokenizer: str) -> Callable[[str], int]:
    counter = functools.cache(token_counter)  # most loads never need it
    return lambda text: counter(tokenizer)(text)
