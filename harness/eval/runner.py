"""`harness eval`: starts each engine as a run would, and scores it on lm-eval's tasks."""

import contextlib
import importlib.util
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs
from rich.console import Console

from engines.redact import redact_settings
from engines.spec import EngineError
from harness.backends import backend_for
from harness.errors import InputError, StoppedError
from harness.interrupts import interruptible
from harness.job.failures import JOB_ERRORS, EngineDied, new_log, store_failure
from harness.job.server import start_server
from harness.job.spec import Job
from harness.plan.candidates import choose_engines
from harness.plan.models import inspect_models
from harness.plan.planner import make_jobs
from harness.plan.remask_stored import masked
from harness.plan.run_record import new_run, recorded_suite
from harness.plan.servers import query_running
from harness.suite.spec import Suite
from reports import findings
from reports.analysis.quality import scores_alone
from reports.errors import ReportError
from reports.metrics.precision import speculates
from reports.publish import publish_scores
from reports.results import Results
from reports.store import run_folder
from reports.store.records import Evaluation, Finding, Run
from reports.store.suite import RecordedSuite
from reports.text.terminal import plain

if TYPE_CHECKING:
    from harness.eval.client import ServedModel
    from harness.eval.tasks import TaskSet

SEED = 1234  # lm-eval's own default, so that it picks the same few-shot examples
PROGRESS_PERIOD_S = 15.0  # where there is no terminal to redraw
SHORT_SHARE = 0.1  # of the requests; fewer short ones hardly thin out what a quantized cache costs
QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DISABLE_MULTIPROC": "1",  # lm-eval's bootstrap would fork this process, with its threads and its engine
}


def evaluate(suite: Suite, tasks: list[str], limit: int | None, command: str, out: Path, console: Console) -> Results:
    """Publishes the folder's whole report, and returns this evaluation alone: its own failures decide its status."""
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError("harness eval needs lm-eval. Install the extra `eval`: pip install '.[eval]' in the checkout.")
    os.environ.update(QUIET_LIBRARIES)
    with interruptible():
        run, jobs = plan_jobs(suite, tasks, limit, command)
        with status_line(console) as say:
            say("Loading the tasks")
            from harness.eval.tasks import load_task_sets

            task_sets = load_task_sets(tasks, limit, run.seed)
        folder = run_folder.create_eval(out, run)
        try:
            for job in jobs:
                score_engine(job, task_sets, folder, console)
            published = publish_scores(out, masked)
        except KeyboardInterrupt:
            console.print("Interrupted. The scores of finished tasks are kept.")
            with contextlib.suppress(ReportError, OSError):
                publish_scores(out, masked)
            raise
        except (ReportError, OSError) as error:
            raise StoppedError(f"{error} Finished scores are kept: `harness report` shows them.") from error
    # A run that began meanwhile keeps scores of other engines out of the report.
    scores = [score for score in published.scores if score.run_id == run.id] or scores_alone(folder).scores
    return Results(run=run, scores=scores, failures=run_folder.read_failures(folder))


def plan_jobs(suite: Suite, tasks: list[str], limit: int | None, command: str) -> tuple[Run, list[Job]]:
    if not tasks:
        raise InputError("--tasks names no task. Give one of lm-eval's, such as arc_easy, or a task's YAML file.")
    suite = structs.replace(suite, seed=SEED, ignore_eos=False)
    if not (backend := backend_for(suite)).is_this_machine:
        raise InputError(
            f"harness eval cannot run on {suite.on}. Start the engine with `harness serve`, and give its --url."
        )
    candidates, skipped = choose_engines(backend)
    if any(each.engine.settings.get("dummy_weights") for each in candidates):
        raise InputError("Random weights have no accuracy to measure. Leave dummy_weights out.")
    candidates = query_running(candidates)
    models = inspect_models(candidates, suite, dry_run=False)
    for each in candidates:
        backend.check_fit(each.engine, models[each.engine.model].facts)
        if each.facts and models[each.engine.model].tokenizer is None:
            raise InputError(f"No tokenizer is known for {each.engine.model}. Name it with --tokenizer.")
    recorded = recorded_suite(suite, candidates, [], models)
    asked = RecordedSuite(
        engines=recorded.engines, tokenizer=suite.tokenizer, on=suite.on, gpus=suite.gpus, tasks=tasks, limit=limit
    )
    run = new_run(suite, command, skipped, asked)
    return run, make_jobs(suite, run, candidates, [], models)


def score_engine(job: Job, task_sets: list["TaskSet"], folder: Path, console: Console) -> None:
    """A task that fails costs only itself, and an engine that fails only its own tasks."""
    from harness.eval.client import ServedModel
    from harness.eval.tasks import LM_EVAL_VERSION

    engine, log = job.engine, new_log(folder, job.engine.label, 0)

    def fail(error: Exception, log: Path | None) -> None:
        failure = store_failure(folder, engine.label, engine.model, 0, error, log)
        console.print(plain(f"{engine.label} failed: {failure.text}", "red"), soft_wrap=True)

    try:
        with status_line(console, engine.label) as say, start_server(job, log, say, answers=False) as server:
            for task_set in task_sets:
                served = ServedModel(server, task_set.name, say)
                try:
                    marks, samples = task_set.score(served)
                except EngineError as error:
                    if not server.still_generates() and (ended := server.running.exited()):
                        raise EngineDied(
                            f"It exited with status {ended.code} during {task_set.name}.", ended.code
                        ) from None
                    fail(EngineError(f"{task_set.name}: {error}"), None)
                    continue
                evaluation = Evaluation(
                    engine=engine.name,
                    label=engine.label,
                    model=server.model,
                    settings=redact_settings(engine.settings),
                    server=server.info,
                    run_id=job.run.id,
                    lm_eval_version=LM_EVAL_VERSION,
                    context=served.context,
                    truncated=served.truncated,
                    marks=marks,
                    warnings=list(score_warnings(served, engine.settings | server.info.effective_settings)),
                )
                run_folder.write_evaluation(folder, evaluation, samples)
                console.print(plain(f"{engine.label}, {task_set.name}: scored {len(samples):,} answers"))
    except JOB_ERRORS as error:
        fail(error, log)


def score_warnings(served: "ServedModel", settings: dict[str, Any]) -> Iterator[Finding]:
    """Where a score says less about a setting than it seems to, or depends on more than the model."""
    if isinstance(exact := settings.get("kv_unquantized_tokens"), int):
        short, total = sum(length <= exact for length in served.lengths), len(served.lengths)
        if short > SHORT_SHARE * total:
            yield findings.CACHE_UNTESTED.finding(
                f"{short:,} of {total:,} requests were within the {exact} tokens that the cache leaves unquantized, "
                "so the score hides its cost."
            )
    if speculates(settings) and not served.generated:
        yield findings.DECODING_UNTESTED.finding("Nothing was generated, so speculation took no part.")
    if served.windowed:
        yield findings.WINDOWED.finding(
            f"{served.windowed:,} texts were scored in windows that fit {served.context:,} tokens."
        )


@contextlib.contextmanager
def status_line(console: Console, owner: str = "") -> Iterator[Callable[[str], None]]:
    last_printed = -PROGRESS_PERIOD_S

    def say(text: str) -> None:
        nonlocal last_printed
        line = plain(f"{owner}: {text}" if owner else text)
        status.update(line)
        if not console.is_terminal and time.monotonic() - last_printed >= PROGRESS_PERIOD_S:
            console.print(line)
            last_printed = time.monotonic()

    with console.status(plain(owner)) as status:
        yield say
