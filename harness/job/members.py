"""The servers behind a router: proof that each generates, and each one's own samples."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec import structs

from engines.deployment.choice import objection, refusal
from engines.launchers.routed import RoutedServer
from engines.launchers.spec import Running
from engines.server.metrics import metrics_of_members, read_metrics
from engines.server.models import server_dialect
from engines.spec import EngineError
from harness.job.monitor import as_series
from harness.job.probe import Route, send_until_ready
from harness.loadgen.spec import Target
from reports.store.records import MemberSamples

MOST_BURSTS = 8


def prove_members(running: Running, route: Route, tokenizer: str | None, still_starting: Callable[[], bool]) -> None:
    """Returns when every member has generated. A request through the router proves only the one that it went to."""

    def generate(name: str, target: Target) -> None:
        if error := send_until_ready(target, route.form.kind, tokenizer, still_starting).error:
            raise EngineError(f"{running.engine.label} ({name}) generated nothing: {error}. Check its log.")

    replicas = {name: part for name, part in running.parts.items() if part.engine.role == "replica"}
    for name, replica in replicas.items():
        generate(name, structs.replace(route.target, url=replica.url))
    if replicas or not running.members:
        return
    # Half of a split cannot answer alone. Each pair also shakes hands on first use, which must not be timed.
    prefills = sum(member.engine.role == "prefill" for member in running.members)
    burst = 2 * prefills * (len(running.members) - prefills)
    for _ in range(MOST_BURSTS):
        with ThreadPoolExecutor(burst) as pool:
            list(pool.map(generate, ["router"] * burst, [route.target] * burst))
        idle = [n for n, part in running.parts.items() if part in running.members and _is_idle(part)]
        if not idle:
            return
    raise EngineError(f"The router of {running.engine.label} sent nothing to {idle[0]}. Check the router's log.")


def _is_idle(member: Running) -> bool:
    return read_metrics(member).get("requests") == 0


def check_routable(running: Running, route: Route) -> None:
    """The plan has chosen a router that suits. Only now are the whole request and a command's make known."""
    if not isinstance(running, RoutedServer):
        return
    router, owner = running.effective["router_program"], server_dialect(running).owner
    engine = structs.replace(running.engine, prompt_form=route.form.kind)
    if reason := objection(router, engine, running.deployment, owner, route.target.body):
        raise refusal(engine, {router: reason})


class ServerSampler:
    """`read` is a reader for the monitor. It gives the totals, and keeps each member's part for `members`."""

    def __init__(self, running: Running) -> None:
        self._running = running
        self._samples: list[list[tuple[float, dict[str, float]]]] = [[] for _ in running.members]

    def read(self) -> dict[str, float]:
        if not self._running.members:
            return read_metrics(self._running)
        for member, samples in zip(self._running.members, self._samples, strict=True):
            values = read_metrics(member)
            samples.append((time.monotonic(), values))
        return metrics_of_members(self._running, [samples[-1][1] for samples in self._samples])

    def members(self, origin: float) -> list[MemberSamples]:
        pairs = zip(self._running.members, self._samples, strict=True)
        return [MemberSamples(role=member.engine.role, series=as_series(samples, origin)) for member, samples in pairs]
