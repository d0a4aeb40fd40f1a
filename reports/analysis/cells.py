"""From a run's stored records to its results."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from reports import findings
from reports.analysis import verdicts
from reports.analysis.agreement import agreement, flag_odd_answers
from reports.analysis.capacity import capacities, sized, sustains, with_unranked_reasons
from reports.analysis.comparability import flag_unequal_work
from reports.analysis.completeness import missing_trials
from reports.analysis.quality import with_scores
from reports.analysis.ranking.standings import standings
from reports.analysis.reproduce import reproduce
from reports.analysis.tuning import tunings
from reports.analysis.validity import flag_invalid_replies
from reports.bottlenecks.diagnosis import diagnose
from reports.checks.claims import check_models
from reports.checks.outcomes import count_errors
from reports.checks.sample_size import few_samples
from reports.errors import NewerSchemaError, ReportError
from reports.findings import kind_of
from reports.grouping import group_by
from reports.metrics.aggregate import meets_slo, pool_metrics, pool_requests, pool_tokens, summarise
from reports.metrics.intervals import cell_intervals
from reports.metrics.members import members_of
from reports.metrics.slo import parse_slo
from reports.results import CellResult, Distribution, Repeat, Results
from reports.store import run_folder
from reports.store.cell_names import tell_sizes_apart
from reports.store.identity import cell_id
from reports.store.old_sessions import with_sessions
from reports.store.records import Failure, Finding, Records, Run, Trial
from reports.store.strays import TRIAL_NAME, why_stray
from reports.store.trial_file import read_trial


def analyse(folder: Path) -> Results:
    """The results of the run in `folder`, complete or not. Cells are in the order in which they began."""
    run = run_folder.read_run(folder)
    failures = [
        structs.replace(each, folder=each.log and f"runs/{folder.name}") for each in run_folder.read_failures(folder)
    ]
    cells, trials = [], []
    left_out: dict[str, str] = {}
    for paths in group_by(run_folder.trial_paths(folder), lambda path: path.stem.rpartition("-")[0]).values():
        stored = []
        for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
            name = f"runs/{folder.name}/trials/{path.name}"
            try:
                trial, records = read_trial(path)
            except NewerSchemaError:
                raise
            except ReportError as error:  # one damaged file must not cost the others
                if TRIAL_NAME.fullmatch(path.name):
                    failures.append(Failure(label=path.stem, model="", repeat=0, message=str(error)))
                else:
                    left_out[name] = "not a trial"
                continue
            if reason := why_stray(path, trial, run):
                left_out[name] = reason
            else:
                stored.append((trial, records, name))
        if stored:
            cells.append((stored[0][0].started_at, _cell_result(stored, run)))
            trials.append(structs.replace(stored[0][0], series={}, processes=[], members=[]))
    ordered = [cell for _, cell in sorted(cells, key=lambda pair: pair[0])]
    agreements = agreement(sorted(trials, key=lambda trial: trial.started_at))
    flag_odd_answers(ordered, agreements)
    flag_invalid_replies(ordered)
    flag_unequal_work(ordered)
    tell_sizes_apart(ordered)
    missing = missing_trials(folder, run, ordered, failures)
    results = Results(
        run=run,
        complete=run_folder.is_complete(folder) and not missing,
        missing=missing,
        left_out=left_out,
        cells=ordered,
        failures=failures,
        capacity=sized(with_unranked_reasons(capacities(ordered, run.slo or "", run), ordered), run.peak),
        agreement=agreements,
    )
    results.standings = standings(results)
    results.tuning = tunings(folder, results, judge)
    return with_scores(results, folder.resolve().parent)


def judge(trial: Trial, records: Records, run: Run) -> CellResult:
    """The figures and verdict of a single trial, as a cell with one repeat."""
    return _cell_result([(trial, records, None)], run)


def _cell_result(stored: Sequence[tuple[Trial, Records, str | None]], run: Run) -> CellResult:
    objectives = parse_slo(run.slo) if run.slo else ()
    stored = [(*with_sessions(trial, records, run), path) for trial, records, path in stored]
    summaries, repeats = [], []
    problems: dict[str, Finding] = {}
    warnings: dict[str, Finding] = {}
    errors: Counter[str] = Counter()
    cpu_shares = []
    for trial, records, path in stored:
        summary = summarise(trial, records, objectives)
        summaries.append(summary)
        own = pool_metrics([summary], run)
        repeats.append(
            Repeat(
                metrics=own,
                repeat=trial.repeat,
                server=trial.server,
                client=trial.client,
                records=path,
                selection=trial.selection,
                marked_requests=int((records.marked & ~records.warmup).sum()),
                members=members_of(trial),
            )
        )
        errors += count_errors(trial, records)
        where = f"Repeat {trial.repeat + 1}: " if len(stored) > 1 else ""
        new_problems, new_warnings = verdicts.examine(trial, records, run, summary.requests, objectives)
        problems |= {p.code: Finding(p.code, where + p.message) for p in new_problems if p.code not in problems}
        warnings |= {w.code: w for w in new_warnings if w.code not in warnings}
        cpu_shares += [w.share for w in new_warnings if w.share is not None]
    if cpu_shares and (shared := warnings.get(findings.CPU_SHARED.code)):
        warnings[shared.code] = structs.replace(shared, share=sum(cpu_shares) / len(stored))
    first = stored[0][0]
    if len({trial.server.hardware for trial, _, _ in stored}) > 1:
        message = "The repeats ran on different hardware, so they do not pool."
        problems[findings.MIXED_HARDWARE.code] = findings.MIXED_HARDWARE.finding(message)
    problems |= {each.code: each for each in check_models(trial for trial, _, _ in stored)}
    pooled = pool_metrics(summaries, run) if len(summaries) > 1 else repeats[0].metrics
    slo_met = meets_slo(summaries, objectives)
    cell = CellResult(
        **structs.asdict(first.cell),
        id=cell_id(first.cell),
        hardware=first.server.hardware,
        valid=not problems,
        problems=list(problems.values()),
        warnings=[*(w for w in warnings.values() if w.code not in problems), *few_samples(pooled)],
        requests=pool_requests(summaries),
        tokens=pool_tokens(summaries),
        metrics=pooled,
        repeats=repeats,
        slo_met=slo_met and all(kind_of(problem).capacity != "overload" for problem in problems.values()),
        errors=dict(errors.most_common()),
        skipped_rows=first.skipped_rows,
        run_id=run.id,
    )
    if findings.MERGED_READS.code in warnings:  # the mean does not depend on how the gaps were split
        for metrics in (pooled, *(repeat.metrics for repeat in repeats)):
            metrics.itl_ms = Distribution(n=metrics.itl_ms.n, mean=metrics.itl_ms.mean)
    if cell.search == "capacity" and not sustains(cell):  # nobody would serve at that rate
        for metrics in (pooled, *(repeat.metrics for repeat in repeats)):
            metrics.cost_per_million_output_tokens = metrics.cost_per_million_input_tokens = None
    cell.bottleneck, cell.time_split = diagnose(cell, [(trial, records) for trial, records, _ in stored])
    cell.reproduce, cell.reproduce_note = reproduce(first, run, len(stored))
    cell.intervals = cell_intervals(cell)
    return cell
