"""One start of an engine: launched, proven ready by a real request, and described."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from engines.catalog import plugin_of
from engines.launchers.spec import Running
from engines.redact import redact_settings
from engines.server.ask import key_remedy
from engines.server.facts import server_facts
from engines.server.health import wait_healthy
from engines.server.metrics import read_metrics
from engines.server.models import server_dialect
from engines.spec import Dialect, EngineError
from harness.errors import InputError
from harness.host import hub
from harness.host.machine import hardware_name, this_machine
from harness.job.batch_probe import collect_batch_answers, find_batch_route
from harness.job.budget import Budget, OverBudgetError
from harness.job.failures import CutShort, EngineDied
from harness.job.members import prove_members
from harness.job.monitor import gpu_processes
from harness.job.probe import Route, collect_answers, find_route, first_prompt, send_within_budget
from harness.job.served_model import served_model
from harness.job.spec import Job
from harness.job.weights import fetch_model, model_facts_of
from harness.loadgen.protocols import forms_of, task_of
from harness.loadgen.spec import Target
from reports.metrics.resources import device_of
from reports.store.records import Server
from workloads.request import PromptKind

SETTLE_TIMEOUT_S = 30.0
LAST_TRIES = 3  # a server that fails some of its requests is not dead
EXIT_TIMEOUT_S = 5.0  # a dying engine closes its port before it has an exit status


@dataclass
class ReadyServer:
    """A server that has generated, with the routes on which it takes requests."""

    job: Job
    running: Running
    model: str  # as cells record it
    tokenizer: str | None
    target: Target
    ready_by: float
    context: int | None = None
    listed: tuple[str, ...] = ()  # the models that it says it serves
    routes: dict[tuple[PromptKind, ...], Route] = field(default_factory=dict)
    own_gpu_processes: set[int] = field(default_factory=set)
    info: Server = field(init=False)  # as trials record it

    def route(self, usable: Sequence[PromptKind]) -> Route:
        """The best way in which this server takes prompts of one of these forms."""
        dialect = server_dialect(self.running)
        kinds = usable_forms(self.job, usable, dialect)
        if self.tokenizer is None:
            kinds = tuple(kind for kind in kinds if kind != "ids")
        if kinds not in self.routes and task_of(self.target.api):
            self.routes[kinds] = find_batch_route(
                self.target,
                self.tokenizer,
                bases=self.running.api_bases,
                key_remedy=key_remedy(self.job.engine),
                still_starting=self.still_starting,
            )
        elif kinds not in self.routes:
            self.routes[kinds] = find_route(
                self.target,
                dialect,
                kinds,
                self.tokenizer,
                bases=self.running.api_bases,
                ignore_eos=self.job.suite.ignore_eos,
                sampling=self.job.suite.sampling,
                key_remedy=key_remedy(self.job.engine),
                still_starting=self.still_starting,
            )
        return self.routes[kinds]

    def still_starting(self) -> bool:
        return self.running.exited() is None and time.monotonic() < self.ready_by

    def still_generates(self) -> bool:
        """Waits until abandoned requests have left the server. False if it no longer generates."""
        route = next(iter(self.routes.values()))
        deadline = time.monotonic() + min(SETTLE_TIMEOUT_S, self.job.suite.timeout)
        while self.running.exited() is None and time.monotonic() < deadline:
            metrics = read_metrics(self.running)
            if not metrics.get("running") and not metrics.get("waiting"):
                break
            time.sleep(0.1)
        for _ in range(LAST_TRIES):
            try:
                reply = send_within_budget(route.target, first_prompt(route.target, route.form.kind, self.tokenizer), 2)
            except OverBudgetError:
                return True  # for all that we may know
            if reply.error is None or (reply.status is not None and reply.status < 500):
                return True
            if reply.status is None:
                break
        deadline = time.monotonic() + (EXIT_TIMEOUT_S if self.job.launcher.managed else 0)
        while self.running.exited() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        return False


def usable_forms(job: Job, usable: Sequence[PromptKind], dialect: Dialect) -> tuple[PromptKind, ...]:
    offered = dialect.forms
    kinds = tuple(kind for kind in usable if kind in offered and kind in forms_of(job.engine.api))
    if not kinds:
        raise InputError(
            f"{job.engine.label} takes prompts as {' or '.join(offered)}, and this data goes as {' or '.join(usable)}"
            + (f", which --api {job.engine.api} rules out. Drop --api." if job.engine.api else ". Choose other data.")
        )
    return kinds


@contextlib.contextmanager
def start_server(
    job: Job, log: Path, say: Callable[[str], None], *, answers: bool, folder: Path | None = None
) -> Iterator[ReadyServer]:
    """`folder` is the run's, where the tokens that count against its budget are kept."""
    engine, launcher, limit = job.engine, job.launcher, job.suite.token_budget
    task = task_of(engine.api)
    hardware = hardware_name(this_machine(), engine.gpu_ids * engine.nodes) if launcher.managed else "unknown"
    if job.expected_device not in (None, device_of(hardware)):
        raise CutShort(
            f"It was given {device_of(hardware)}, and the earlier starts ran on {job.expected_device}. "
            "Go on with --resume. On Slurm, a --constraint in --slurm keeps to one kind of node."
        )
    fetch_model(engine, say)
    launcher.fetch(say)
    already_on_gpus = gpu_processes(engine.gpu_ids)
    say("starting" if launcher.managed else "connecting")
    began = time.monotonic()
    with launcher.start(log) as running:
        timeout = launcher.ready_timeout_s if launcher.managed else min(launcher.ready_timeout_s, job.suite.timeout)
        with recording_exit_code(running):
            wait_healthy(running, timeout)
            facts = server_facts(running)
            version = running.version or facts.version
            if job.expected_version not in (None, version):
                raise EngineError(f"It was version {job.expected_version} and is now {version}. Start a new run.")
            served = running.served_name if launcher.known_engine else served_model(engine, facts)
            model = engine.model or served
            tokenizer = hub.find_tokenizer(job.tokenizer, model, facts.root)
            server = ReadyServer(
                job=job,
                running=running,
                model=model,
                tokenizer=tokenizer,
                target=Target(
                    url=running.url + (running.query and f"?{running.query}"),
                    model=served,
                    api=engine.api,
                    body=engine.settings.get("body", {}),
                    headers=engine.headers,
                    budget=Budget(limit, folder, engine, tokenizer) if limit and folder else None,
                    timeout_s=job.suite.timeout,
                ),
                ready_by=began + timeout,
                context=facts.context,
                listed=facts.listed,
            )
            prove_members(running, server.route(forms_of(engine.api)), server.tokenizer, server.still_starting)
            cold_start_s = time.monotonic() - began
            text_route = route_for_answers(server) if answers else None
        server.own_gpu_processes = gpu_processes(engine.gpu_ids) - already_on_gpus
        server.info = Server(
            start_id=secrets.token_hex(6) if launcher.managed else f"{engine.label} in {job.run.id}",
            on=job.on,
            hardware=hardware,
            machine=this_machine(),
            command=running.command,
            version=version,
            source=job.source,
            plugin=plugin_of(engine),
            cold_start_s=round(cold_start_s, 2) if launcher.managed else None,
            kv_cache_tokens=facts.kv_cache_tokens,
            effective_settings=redact_settings(running.effective | facts.settings),
            details=running.details | facts.details,
            model=model_facts_of(engine),
            answers=(collect_batch_answers if task else collect_answers)(text_route) if text_route else None,
            answers_form=(task or text_route.form.kind) if text_route else None,
        )
        yield server


def route_for_answers(server: ReadyServer) -> Route | None:
    """None for a server that takes only token ids. Its speed can be measured all the same."""
    try:
        return server.route(("text", "chat"))
    except OverBudgetError:
        raise
    except (InputError, EngineError):
        return None


@contextlib.contextmanager
def recording_exit_code(running: Running) -> Iterator[None]:
    """The exit status is lost once the launcher has cleaned up."""
    try:
        yield
    except EngineError as error:
        if ended := running.exited():
            raise EngineDied(str(error), ended.code) from None
        raise
