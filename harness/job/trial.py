"""Runs one load against a ready engine, and gathers the evidence that is stored with its records."""

import math
import time
from collections.abc import Callable

from msgspec import structs

from engines.launchers import launcher_for
from engines.redact import redact
from engines.server.facts import details_since, server_facts
from engines.server.models import server_dialect
from engines.spec import Engine
from harness.host.machine import now, this_machine
from harness.job.cpu_use import CpuUse
from harness.job.members import ServerSampler, check_routable
from harness.job.monitor import (
    CPU_PERIOD,
    GPU_PERIOD,
    LONE_REQUEST_PERIOD,
    SERVER_PERIOD,
    Monitor,
    cpu_seconds_of_others,
    gpu_processes,
    read_gpus,
)
from harness.job.pace import Pace, latency_to_keep, watch_pace
from harness.job.server import ReadyServer
from harness.job.spec import Emit, Event
from harness.loadgen.generate import generate
from harness.loadgen.protocols import protocol_for
from harness.loadgen.spec import Progress
from reports import findings
from reports.analysis.objective import load_key
from reports.metrics.slo import Objective, parse_slo
from reports.store.cell_names import describe_load
from reports.store.records import Cell, Finding, Outcome, Records, Trial
from workloads.request import Load, Selection
from workloads.workload import Workload


def run_trial(
    server: ReadyServer, cell: Cell, repeat: int, workload: Workload, load: Load, selection: Selection, emit: Emit
) -> tuple[Trial, Records]:
    job, running = server.job, server.running
    engine = job.engine
    route = server.route(workload.forms)
    check_routable(running, route)
    pace = job.to_beat.get(load_key(cell))
    objectives = tail_objectives(job.run.slo) if cell.search == "capacity" or pace else {}
    objectives |= latency_to_keep(pace, load) if pace else {}
    has_fallen_behind = watch_pace(pace or Pace(), load)
    gpu_users = gpu_processes(engine.gpu_ids)
    details_before = server_facts(running).details if server.info.details else {}
    started_at = now()
    cpu, sampler = CpuUse(running.pids()), ServerSampler(running)
    monitor = Monitor(
        [
            (sampler.read, LONE_REQUEST_PERIOD if load.rate_type == "synchronous" else SERVER_PERIOD),
            (lambda: read_gpus(engine.gpu_ids if engine.nodes == 1 else ()), GPU_PERIOD),  # a part is no total
            (cpu.read, CPU_PERIOD),
        ]
    )
    report = progress_reporter(f"{workload.name}, {describe_load(cell)}", load, workload.mean_turns, monitor, emit)

    def watch(progress: Progress) -> bool:
        report(progress)
        gpu_users.update(gpu_processes(engine.gpu_ids))
        lost = has_fallen_behind(progress) or slo_already_missed(progress, objectives, load, workload.mean_turns)
        return lost or running.exited() is not None

    cpu_warnings = watch_cpu(engine)
    if budget := route.target.budget:
        budget.begin()
    with monitor:
        limits = {metric: objective.limit_s for metric, objective in objectives.items()}
        target = structs.replace(route.target, forcing_fields=tuple(server_dialect(running).ignore_eos))
        observed = generate(target, workload, route.form, selection, load, limits=limits, watch=watch)
    over_budget = budget and budget.settle(observed.records)
    clean = bool((observed.records.outcome == Outcome.SUCCEEDED).all()) and running.exited() is None
    clean |= bool(observed.errors) and all(error.startswith("http_429") for error in observed.errors)
    alive = clean or (server.still_generates() and running.exited() is None)
    details = server_facts(running).details if alive and server.info.details else {}
    trial = Trial(
        cell=cell,
        repeat=repeat,
        run_id=job.run.id,
        started_at=started_at,
        server=structs.replace(
            server.info,
            form=route.form.kind,
            api=protocol_for(route.target.api, route.form.kind).name,
            template_tokens=route.form.overhead,
            details=server.info.details | details_since(details_before, details),
        ),
        client=observed.client,
        window=observed.window,
        generated_prompts=workload.seeded,
        held_load=observed.held_load,
        stopped_early=observed.stopped and alive,
        errors=[redact(error) for error in observed.errors],  # a server's error may quote its own flags
        models=list(dict.fromkeys(filter(None, (*observed.models, None if workload.models else route.model)))),
        asked_models=list(workload.models),
        series=monitor.series(observed.origin),
        processes=cpu.processes(observed.origin),
        invalid_replies=observed.invalid_replies,
        unchecked_replies=observed.unchecked_replies,
        members=sampler.members(observed.origin),
        skipped_rows=workload.skipped,
    )
    if alive:
        trial.warnings += cpu_warnings()
    else:
        trial.problems.append(findings.ENGINE_DIED.finding(f"{how_it_ended(server)} during this cell."))
    if over_budget:
        trial.problems.append(findings.OVER_BUDGET.finding("The load was ended, as its next request could overspend."))
    if observed.all_failed:
        message = f"The load was ended, as every request was failing with {observed.all_failed[:200]!r}."
        trial.problems.append(findings.ALL_FAILED.finding(message))
    if not workload.task and "temperature" not in route.target.body | server.target.body:
        trial.warnings.append(findings.TEMPERATURE_REJECTED.finding("The server rejects the temperature."))
    if job.suite.ignore_eos and not (route.forces_length or workload.task) and not observed.records.free_length.all():
        trial.natural_lengths = True
    if server.listed and route.target.model not in server.listed:
        message = f"The server lists {', '.join(server.listed[:3])}, and not {route.target.model}."
        trial.warnings.append(findings.UNLISTED_MODEL.finding(message))
    if caveat := running.details.get("caveat"):
        trial.warnings.append(findings.CAVEAT.finding(str(caveat)))
    if others := gpu_users - server.own_gpu_processes - running.pids():
        message = f"Other processes used the GPU ({', '.join(map(str, sorted(others)))})."
        trial.warnings.append(findings.GPU_SHARED.finding(message))
    return trial, observed.records


def watch_cpu(engine: Engine) -> Callable[[], list[Finding]]:
    """Returns a function that warns if other processes have used the engine's cores since this call."""
    if not launcher_for(engine).runs_on_our_cpu:
        return list
    began, before = time.monotonic(), cpu_seconds_of_others()

    def warnings() -> list[Finding]:
        # The kernel counts in ticks, which are too coarse for a very short trial.
        taken, cores = (cpu_seconds_of_others() - before) / max(time.monotonic() - began, 1), this_machine().cores
        message = (
            f"Other processes used {taken:.1f} of the {cores} cores, which can slow an engine on the CPU many times "
            "over."
        )
        return [findings.CPU_SHARED.finding(message, share=taken / cores)] if taken > max(0.25, 0.1 * cores) else []

    return warnings


def how_it_ended(server: ReadyServer) -> str:
    ended = server.running.exited()
    if ended is None:
        return "The engine stopped generating"
    cause = "ran out of memory" if ended.out_of_memory else f"exited with status {ended.code}"
    return f"Its {ended.part} {cause}" if ended.part else f"The engine {cause}"


def tail_objectives(slo: str | None) -> dict[str, Objective]:
    """Each metric's objective at the highest percentile, which is the first that a probe can be seen to miss."""
    goals = sorted(parse_slo(slo) if slo else (), key=lambda goal: goal.percentile)
    return {goal.metric: goal for goal in goals if goal.metric != "itl"}  # the generator counts requests, not gaps


def slo_already_missed(progress: Progress, objectives: dict[str, Objective], load: Load, turns: float) -> bool:
    """So many requests have missed a limit that the percentile must miss it, whatever the rest do."""
    expected = load.requests or (load.rate or 0) * (load.duration_s or 0)
    if not objectives or not expected:  # a timed closed loop sends as many as the engine lets it
        return False
    if load.duration_s and load.burstiness:
        expected += 4 * math.sqrt(expected / load.burstiness)
    if turns > 1:  # the load counts sessions, whose turns may vary in number
        expected = (expected + 2 * math.sqrt(expected)) * turns
    return any(
        max(progress.over_limit.get(metric, 0), progress.failed) > expected * (1 - goal.percentile / 100) + 1
        for metric, goal in objectives.items()
    )


def progress_reporter(name: str, load: Load, turns: float, monitor: Monitor, emit: Emit) -> Callable[[Progress], None]:
    last = (0.0, 0)
    first_sent_s: float | None = None

    def report(progress: Progress) -> None:
        nonlocal last, first_sent_s
        if first_sent_s is None and progress.sent:
            first_sent_s = progress.elapsed_s
        if progress.elapsed_s - last[0] < 1:
            return
        rate = (progress.events - last[1]) / (progress.elapsed_s - last[0])
        last = progress.elapsed_s, progress.events
        if first_sent_s is None:
            emit(Event(kind="progress", text=f"{name}: warming up", fraction=0.0))
            return
        done = progress.succeeded + progress.failed
        fraction = done / turns / load.requests if load.requests else (last[0] - first_sent_s) / (load.duration_s or 1)
        failed = f", {progress.failed} failed" if progress.failed else ""
        text = f"{name}: {done} done{failed}, {rate:,.0f} events/s"
        values = {"events_per_s": rate, **monitor.latest}
        emit(Event(kind="progress", text=text, fraction=min(fraction, 1.0), values=values))

    return report
