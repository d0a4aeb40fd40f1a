"""Writes results.json and results.html at the top of an output folder."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from reports.analysis.capacity import resized
from reports.analysis.cells import analyse
from reports.analysis.merge import merge
from reports.analysis.quality import with_scores
from reports.analysis.ranking.standings import check_baseline, standings
from reports.loading import Source, is_merged, open_source, refuse_overwrite
from reports.regression.nightly.nights import read_history
from reports.results import Mask, Results, unmasked
from reports.store import run_folder
from reports.store.files import write_file
from reports.store.outputs import is_own, keep_aside, write_output

PAGE_OPENING = (
    r"\s*<!doctype html>\n(.*\n){1,8}<title>[^<]* · engine-harness</title>\n<link rel=\"icon\" href=\"data:,\">"
)

log = logging.getLogger(__name__)


class _RunId(msgspec.Struct):
    id: str


class _Contents(msgspec.Struct):
    """As much of a results.json as says which runs it holds."""

    schema_version: int
    run: _RunId
    merged_runs: list[_RunId] = []


def publish(out: Path, folder: Path, mask: Mask = unmasked) -> Results:
    """Analyses the run in `folder`, and writes results.json and then results.html into `out`."""
    results = mask(analyse(folder))
    with _folder_lock(out):
        _write_json(out, results)
        _write_page(out, results, mask)
    return results


def publish_scores(out: Path, mask: Mask = unmasked) -> Results:
    """Writes both files again with the folder's scores. Whatever cells they showed stay."""
    with _folder_lock(out):
        results = mask(with_scores(open_source(out).results, out / "runs"))
        _make_record_paths_relative(results, out)
        _write_json(out, results)
        _write_page(out, results, mask)
    return results


def report(
    paths: list[Path], out: Path, mask: Mask = unmasked, baseline: str | None = None, peak: float | None = None
) -> Results:
    """Rebuilds the report in `out` from its latest run, or writes one that merges `paths`."""
    sources = [open_source(path, rebuild=True) for path in paths or [out]]
    results = mask(merge([source.results for source in sources]))
    if baseline is not None:
        check_baseline(baseline, results)
        results.run = msgspec.structs.replace(results.run, baseline=baseline)
    if peak is not None:
        results.capacity = resized(results.capacity, peak)
    results.standings = standings(results)
    _make_record_paths_relative(results, out)
    if is_merged(results) and (runs := run_folder.list_runs(out / "runs")):
        results.merged_after = runs[-1].id
    top = out / "results.json"
    in_place = len(sources) == 1 and _is_own_file(sources[0], top)
    inputs = [file for source in sources if not in_place and not _can_be_rebuilt(source, top) for file in source.files]
    for target in (top, out / "results.html"):
        refuse_overwrite(target, inputs)
    with _folder_lock(out):
        if not in_place or baseline is not None or peak is not None:
            _write_json(out, results)
        _write_page(out, results, mask)
    return results


def _make_record_paths_relative(results: Results, out: Path) -> None:
    for repeat in (repeat for cell in results.cells for repeat in cell.repeats):
        repeat.records = repeat.records and os.path.relpath(repeat.records, out.resolve())


def _is_own_file(source: Source, top: Path) -> bool:
    return source.is_ours and top.exists() and any(top.samefile(file) for file in source.files)


def _can_be_rebuilt(source: Source, top: Path) -> bool:
    """Whether the source is the folder's results.json, and holds only a run whose records are in its runs/."""
    stored = {run.id for run in run_folder.list_runs(top.parent / "runs")}
    return _is_own_file(source, top) and not source.results.merged_runs and source.results.run.id in stored


def _write_json(out: Path, results: Results) -> None:
    top = out / "results.json"
    if top.is_file() and (reason := _reason_to_keep(top, results)):
        keep_aside(top, reason)
    write_file(top, msgspec.json.format(msgspec.json.encode(results), indent=1), replace=True)


def _reason_to_keep(top: Path, successor: Results) -> str | None:
    """Why the old results.json must not be overwritten. None if all its runs are in the new one or in runs/."""
    try:
        held = msgspec.json.decode(top.read_bytes(), type=_Contents)
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return "was not the harness's"
    safe = {run.id for run in (successor.run, *successor.merged_runs)}
    safe |= {run.id for run in run_folder.list_all(top.parent / "runs")}
    return None if safe >= {run.id for run in (held.run, *held.merged_runs)} else "holds a run that is not in runs/"


def _write_page(out: Path, results: Results, mask: Mask) -> None:
    try:
        from reports.page import render

        raw = {
            cell.id: out / cell.repeats[0].records for cell in results.cells if cell.repeats and cell.repeats[0].records
        }
        page = render(
            results, {cell: path for cell, path in raw.items() if path.is_file()}, read_history(out / "history", mask)
        )
        write_output(out / "results.html", page.encode(), PAGE_OPENING)
    except Exception as error:  # whatever went wrong, the measurements stand
        log.warning("results.json is written, but results.html is not: %r. Try `harness report --out %s`.", error, out)
        with suppress(OSError):
            if is_own(out / "results.html", PAGE_OPENING):
                (out / "results.html").unlink()  # it would show an earlier run


@contextmanager
def _folder_lock(out: Path) -> Iterator[None]:
    """Locks `out`, so that two runs cannot leave one's JSON beside the other's page."""
    with ExitStack() as stack:
        with suppress(OSError):  # some file systems have no locks; each file is still written whole
            out.mkdir(parents=True, exist_ok=True)
            folder = os.open(out, os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
