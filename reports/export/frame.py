"""Results as flat tables, with a row for each cell or each repeat."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import structs

from reports.analysis.comparability import unranked_reason
from reports.results import (
    METRIC_PATHS,
    VALIDITIES,
    Bottleneck,
    CellResult,
    Distribution,
    Metrics,
    Repeat,
    Results,
    Speed,
    TimeSplit,
    Validity,
)
from reports.store.records import Cell, Run

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]

_BLANK = CellResult(
    id="", engine="", label="", model="", gpus=0, settings={}, data="", rate_type="", hardware="", valid=False
)
_OF_A_CELL = ("engine", "label", "model", "gpus", "hardware", "data", "rate_type", "rate", "concurrency", "valid")


def to_frame(*runs: Results) -> "pd.DataFrame":
    """Figures are named by their metric path, as in `ttft_ms.p50`, and their intervals by `.low` and `.high`."""
    return typed_frame([row for results in runs for row in flat_rows(results)], columns(*runs))


def repeat_frame(*runs: Results) -> "pd.DataFrame":
    repeats = [repeat for results in runs for cell in results.cells for repeat in cell.repeats]
    contexts = [row for results in runs for row in context_rows(results)]
    blank = Repeat(metrics=Metrics())
    names = [*_context(_BLANK, blank, None), *_setting_names(runs), *_of_repeat(blank)]
    return typed_frame([row | _of_repeat(repeat) for row, repeat in zip(contexts, repeats, strict=True)], names)


def typed_frame(rows: Sequence[Row], names: list[str] | None = None) -> "pd.DataFrame":
    """The time is a timestamp. A setting whose values are of several kinds, which Parquet cannot hold, is text."""
    import pandas as pd

    frame = pd.DataFrame(rows, columns=names)
    frame["started_at"] = pd.to_datetime(frame["started_at"], utc=True, format="ISO8601", errors="coerce")
    for name in (name for name in frame.columns if name.startswith("settings.")):
        values = [row.get(name) for row in rows]
        if len({float if type(value) is int else type(value) for value in values if value is not None}) > 1:
            values = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
        frame[name] = values
    return frame


def columns(*runs: Results) -> list[str]:
    names = list(_row(_BLANK, None, _interval_paths(runs)))
    place = names.index("id")  # an earlier CSV export is known by its first and last columns
    return [*names[:place], *_setting_names(runs), *names[place:]]


def flat_rows(results: Results) -> list[Row]:
    paths, runs = _interval_paths([results]), _runs(results)
    return [_row(cell, runs.get(cell.run_id), paths) for cell in results.cells]


def context_rows(results: Results) -> list[Row]:
    """For each repeat: its keys, and what was measured."""
    runs = _runs(results)
    return [_context(cell, repeat, runs.get(cell.run_id)) for cell in results.cells for repeat in cell.repeats]


def score_rows(results: Results) -> list[dict[str, Any]]:
    return [
        {name: value for name, value in structs.asdict(score).items() if name != "speed"}
        | {"settings": json.dumps(score.settings, ensure_ascii=False)}
        | {"warnings": " ".join(finding.code for finding in score.warnings)}
        | {f"speed.{name}": getattr(score.speed, name, None) for name in Speed.__struct_fields__}
        for score in results.scores
    ]


def _runs(results: Results) -> dict[str, Run]:
    return {run.id: run for run in (results.run, *results.merged_runs)}


def _interval_paths(runs: Iterable[Results]) -> list[str]:
    present = {path for results in runs for cell in results.cells for path in cell.intervals}
    return [path for path in METRIC_PATHS if path in present]


def _setting_names(runs: Iterable[Results]) -> list[str]:
    return sorted({name for results in runs for cell in results.cells for name in _settings(cell)})


def _settings(cell: CellResult) -> Row:
    return {
        f"settings.{key}": json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        for key, value in cell.settings.items()
    }


def _origin(repeats: Sequence[Repeat], run: Run | None) -> Row:
    """When it ran, and which release. Should the repeats differ in that, each one is named."""
    row = {name: getattr(run, name, None) or None for name in ("started_at", "tag", "harness_version")}
    for name in ("version", "plugin"):
        values = (getattr(repeat.server, name, None) for repeat in repeats)
        row[name] = ", ".join(dict.fromkeys(filter(None, values))) or None
    return row


def _figures(metrics: Metrics) -> Row:
    row: Row = {}
    for name, value in structs.asdict(metrics).items():
        if isinstance(value, Distribution):
            row |= {f"{name}.{statistic}": figure for statistic, figure in structs.asdict(value).items()}
        elif name in VALIDITIES:
            row |= {f"{name}.{count}": getattr(value, count, None) for count in Validity.__struct_fields__}
        else:
            row[name] = value
    return row


def _context(cell: CellResult, repeat: Repeat, run: Run | None) -> Row:
    keys = {"run_id": cell.run_id, "id": cell.id, "repeat": repeat.repeat}
    return keys | _origin([repeat], run) | {name: getattr(cell, name) for name in _OF_A_CELL} | _settings(cell)


def _of_repeat(repeat: Repeat) -> Row:
    cold_start = repeat.server.cold_start_s if repeat.server else None
    return {"cold_start_s": cold_start, "selection": repeat.selection} | _figures(repeat.metrics)


def _row(cell: CellResult, run: Run | None, interval_paths: list[str]) -> Row:
    row = {name: getattr(cell, name) for name in (*Cell.__struct_fields__, "hardware", "valid", "slo_met")}
    row["settings"] = json.dumps(cell.settings, ensure_ascii=False)
    row["sampling"] = json.dumps(cell.sampling) if cell.sampling else None
    row["problems"] = " ".join(finding.code for finding in cell.problems)
    row["warnings"] = " ".join(finding.code for finding in cell.warnings)
    row["not_ranked"] = unranked_reason(cell)
    row |= {f"bottleneck.{name}": getattr(cell.bottleneck, name, None) for name in Bottleneck.__struct_fields__}
    row |= {f"time_split.{name}": getattr(cell.time_split, name, None) for name in TimeSplit.__struct_fields__}
    row["repeats"] = len(cell.repeats)
    row |= {f"requests.{name}": value for name, value in structs.asdict(cell.requests).items()}
    row |= {f"tokens.{name}": v for name, v in structs.asdict(cell.tokens).items() if not isinstance(v, list)}
    row |= _figures(cell.metrics)
    for path in interval_paths:
        row |= {f"{path}.{end}": getattr(cell.intervals.get(path), end, None) for end in ("low", "high")}
    row |= _origin(cell.repeats, run) | _settings(cell)
    return row | {name: getattr(cell, name) for name in ("id", "run_id", "imported_from", "reproduce")}
