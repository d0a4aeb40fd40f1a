"""Loads the results at a path that a user gave, and notes which files were read so that none is overwritten."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from reports.analysis.cells import analyse
from reports.analysis.merge import merge
from reports.analysis.quality import scores_alone, with_scores
from reports.errors import NewerSchemaError, ReportError
from reports.importers import UnknownFormatError, import_results
from reports.regression.nightly.nights import results_of_night
from reports.results import Results
from reports.store import run_folder
from reports.store.files import read_file
from reports.store.study_folder import unfinished_search
from reports.store.versioned_json import decode

MAX_FILE_BYTES = 2**30

_SPACE = re.compile(r"[\s\ufeff]*")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    results: Results  # with absolute paths to the raw records
    files: tuple[Path, ...] = ()  # those that were read, and that nothing may overwrite
    is_ours: bool = False  # a results.json
    folder: Path | None = None  # set if they are one run's, analysed from its records


class Carried(msgspec.Struct):
    """Says which report a folder of copied runs stands for, until a run is measured there."""

    parts: list[str | Results]  # the ids of its runs, and the results that came without records
    held: list[str]  # the ids of all the copies, those of earlier reports included


def open_source(path: Path, *, rebuild: bool = False) -> Source:
    """For an output folder: its latest run or, unless `rebuild`, a merged report that was written there since."""
    if not path.is_dir():
        return _open_run(path.parent) if path.name == "run.json" and path.exists() else _open_file(path)
    if (path / "run.json").exists():
        return _open_run(path)
    if (path / "eval.json").exists():
        return Source(scores_alone(path))
    if _is_runs_folder(path):
        raise ReportError(f"{path} holds runs, and one is needed. Give its tag or id, which `harness runs` lists.")
    runs, top = run_folder.list_runs(path / "runs"), path / "results.json"
    if not runs:
        return _open_without_run(path, top)
    if not rebuild and (report := _merged_since(top, runs[-1])):
        return report
    if carried := carried_in(path):
        return _open_carried(carried, {run.id: run.folder for run in runs}, path)
    return _open_run(runs[-1].folder)


def open_all(path: Path) -> list[Source]:
    """Each run of a runs/ folder by itself, oldest first. Any other path is one source."""
    if _is_runs_folder(path):
        return [_open_run(run.folder) for run in run_folder.list_runs(path)]
    return [open_source(path)]


def _is_runs_folder(path: Path) -> bool:
    return any(path.glob("*/run.json")) and not any((path / name).exists() for name in ("runs", "results.json"))


def carried_in(out: Path) -> Carried | None:
    """None unless all the folder's runs were copied there by `report --with-records`."""
    if not (path := run_folder.carried_path(out)).exists():
        return None
    carried = decode(read_file(path), Carried, path)
    return carried if {run.id for run in run_folder.list_runs(out / "runs")} <= set(carried.held) else None


def _open_carried(carried: Carried, folders: dict[str, Path], out: Path) -> Source:
    if lost := [part for part in carried.parts if isinstance(part, str) and part not in folders]:
        raise ReportError(f"{out} lacks the records of run {lost[0]}. Write it again with --with-records.")
    sources = [_open_run(folders[part]) if isinstance(part, str) else Source(part) for part in carried.parts]
    return sources[0] if len(sources) == 1 else Source(merge([each.results for each in sources]))


def _open_without_run(out: Path, top: Path) -> Source:
    evaluations = run_folder.eval_folders(out / "runs")
    try:
        report = _open_file(top) if top.exists() else None
    except ReportError as error:
        if not evaluations or isinstance(error, NewerSchemaError):
            raise
        report = None
    if report and report.is_ours and (report.results.cells or not evaluations):
        return report
    if not evaluations and (unfinished := unfinished_search(out)):
        raise ReportError(unfinished)
    return Source(with_scores(scores_alone(evaluations[-1]), out / "runs")) if evaluations else _open_folder(out)


def _merged_since(top: Path, latest: run_folder.Listed) -> Source | None:
    try:
        source = _open_file(top)
    except NewerSchemaError:
        raise
    except (OSError, ReportError):
        return None
    results = source.results
    if results.merged_after:
        return source if results.merged_after == latest.id else None
    # The first release did not record that, so its report must hold the latest run or a later one.
    newest = max(map(run_folder.start_order, (results.run, *results.merged_runs)))
    return source if is_merged(results) and newest >= (latest.started, latest.id) else None


def is_merged(results: Results) -> bool:
    return bool(results.merged_runs) or any(cell.imported_from for cell in results.cells)


def _open_run(folder: Path) -> Source:
    results = analyse(folder)
    for repeat in (repeat for cell in results.cells for repeat in cell.repeats):
        repeat.records = repeat.records and str(folder.resolve() / "trials" / Path(repeat.records).name)
    return Source(results, folder=folder)


def _open_folder(folder: Path) -> Source:
    """Merges a folder of other tools' files, skipping those that hold no results."""
    sources = []
    for path in sorted([*folder.glob("*.json"), *folder.glob("*.jsonl")]):
        try:
            sources.append(_open_file(path))
        except UnknownFormatError:
            log.warning("%s is left out: it holds no results that the harness knows.", path)
    if not sources:
        raise ReportError(f"{folder} holds no results. Give a run's --out folder, or a result file.")
    return Source(merge([each.results for each in sources]), tuple(file for each in sources for file in each.files))


def _open_file(path: Path) -> Source:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise ReportError(f"{path} is over 1 GiB. Save the results without their per-request details.")
    content = read_file(path)
    try:
        text = content.decode(json.detect_encoding(content))
        documents = list(_documents(text))
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not JSON: {error}. Give a result file as its tool wrote it.") from error
    first = documents[0][1] if len(documents) == 1 else None
    # AIPerf has a schema_version too, but as text.
    if not (isinstance(first, dict) and isinstance(first.get("schema_version"), int)):
        return Source(merge([import_results(documents, path)]), (path,))
    if "results" in first and "regressions" in first:
        return Source(results_of_night(text, path), (path,), is_ours=True)
    results = decode(text, Results, path)
    for repeat in (repeat for cell in results.cells for repeat in cell.repeats):
        repeat.records = repeat.records and str(path.resolve().parent / repeat.records)
    return Source(results, (path,), is_ours=True)


def _documents(text: str) -> Iterator[tuple[int, Any]]:
    """JSON values one after another, with their line numbers: the clients append a run to the file."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        value, end = decoder.raw_decode(text, start)
        yield line, value


def refuse_overwrite(target: Path, source_files: Iterable[Path]) -> None:
    if target.exists() and any(target.samefile(file) for file in source_files):
        raise ReportError(f"{target} is one of the inputs, and would be overwritten. Choose another --out.")


def load_results(path: Path) -> Results:
    """From results.json, an output folder, a run's folder, or another tool's file or a folder of them."""
    return open_source(path).results
