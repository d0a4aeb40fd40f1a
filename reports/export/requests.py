"""A table with a row for each request, and its Parquet file."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from reports import findings
from reports.errors import ReportError
from reports.export.frame import context_rows, typed_frame
from reports.metrics import formulas
from reports.metrics.unseen_tokens import find_unseen
from reports.results import CellResult, Masking, Results
from reports.store.old_sessions import with_sessions
from reports.store.records import UNKNOWN, Floats, Outcome, Records, Trial
from reports.store.trial_file import read_trial

if TYPE_CHECKING:
    import pandas as pd

COUNTS = (
    *("session", "asked_input", "asked_output", "planned_cached"),
    *("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"),
)
_MARK = {b"engine-harness": b"requests"}  # in the file's metadata

log = logging.getLogger(__name__)


def request_frame(runs: Sequence[Results], masking: Masking) -> "pd.DataFrame":
    import pandas as pd

    contexts: list[dict[str, Any]] = []
    trials: list[dict[str, NDArray[Any]]] = []
    messages: dict[str, int] = {}
    for context, columns, errors in (trial for results in runs for trial in _trials(results, masking)):
        codes = np.array([*(messages.setdefault(text, len(messages)) for text in errors), UNKNOWN])
        contexts.append(context)
        trials.append(columns | {"error": codes[np.clip(columns["error"], UNKNOWN, len(errors))]})
    if not trials:
        raise ReportError("Requests need the raw records in runs/, and there are none. Give a run's --out folder.")
    # A trial's facts repeat in each of its rows, so their text is held once.
    shared = typed_frame(contexts)
    texts = [name for name in shared if shared[name].map(lambda value: isinstance(value, str)).any()]
    rows = np.repeat(np.arange(len(trials)), [len(each["request"]) for each in trials])
    own: dict[str, Any] = {name: np.concatenate([each.pop(name) for each in trials]) for name in list(trials[0])}
    own |= {name: pd.arrays.IntegerArray(own[name], own[name] == UNKNOWN) for name in COUNTS}
    own["outcome"] = pd.Categorical.from_codes(own["outcome"], pd.Index([each.name.lower() for each in Outcome]))
    own["error"] = pd.Categorical.from_codes(own["error"], pd.Index(list(messages))) if messages else None
    repeated = shared.astype(dict.fromkeys(texts, "category")).take(rows).reset_index(drop=True)
    return pd.concat([repeated, pd.DataFrame(own, copy=False)], axis=1)


def _trials(results: Results, masking: Masking) -> Iterator[tuple[dict[str, Any], dict[str, NDArray[Any]], list[str]]]:
    """For each trial: what its rows share, their own columns, and its errors' messages."""
    clean, runs = masking(results), {run.id: run for run in (results.run, *results.merged_runs)}
    repeats = [(cell, repeat) for cell in results.cells for repeat in cell.repeats]  # masking drops some paths
    lacking = {cell.id for cell in results.cells if not cell.repeats}
    found = False
    for (cell, repeat), context in zip(repeats, context_rows(clean(results)), strict=True):
        if not (repeat.records and Path(repeat.records).is_file()):
            lacking.add(cell.id)
            continue
        found = True
        trial, records = with_sessions(*read_trial(Path(repeat.records)), runs.get(cell.run_id, results.run))
        yield context, _observed(records) | _latencies(cell, trial, records), clean(trial).errors
    if lacking and found:
        log.warning(
            "%d of %d cells lack raw records, so their requests are left out.", len(lacking), len(results.cells)
        )


def _observed(records: Records) -> dict[str, NDArray[Any]]:
    return {
        "request": np.arange(len(records.due)),
        **{name: getattr(records, name) for name in ("warmup", "outcome", "error", *COUNTS, "estimated", "marked")},
        **{f"{name}_s": getattr(records, name) for name in ("due", "sent", "first_event", "last_event", "ended")},
        "event_count": records.event_count,
    }


def _latencies(cell: CellResult, trial: Trial, records: Records) -> dict[str, Floats]:
    """The values behind the repeat's figures. A row that a figure leaves out has NaN."""
    counted, measured, unseen = formulas.counted(records), ~records.warmup, find_unseen(records, trial.client)
    kept = {name: counted & (name not in unseen.withheld_fields) for name in (*formulas.PER_REQUEST, "itl_ms")}
    kept["tpot_ms"] &= ~unseen.spoiled["tpot"]
    for name in ("ttft_ms", "ttft_from_due_ms") if cell.task else ():
        kept[name] = np.zeros_like(counted)
    gaps = kept["itl_ms"] & ~unseen.spoiled["itl"] & (records.event_count > 1)
    merged_reads = any(warning.code == findings.MERGED_READS.code for warning in cell.warnings)
    columns = {name: (clock(records), kept[name]) for name, clock in formulas.PER_REQUEST.items()} | {
        "itl_mean_ms": ((records.last_event - records.first_event) / np.maximum(records.event_count - 1, 1), gaps),
        "itl_max_ms": (_longest_gaps(records), gaps & (not merged_reads)),
        "send_lag_ms": (formulas.send_lag(records), measured),
        "connect_ms": (records.connect_s, measured & (records.connect_s > 0)),
    }
    return {name: np.where(rows, 1000 * seconds, np.nan) for name, (seconds, rows) in columns.items()}


def _longest_gaps(records: Records) -> Floats:
    longest, starts = np.zeros(len(records.due)), formulas.first_events(records)
    if len(starts):
        gaps = np.diff(records.events, prepend=0)
        gaps[starts] = 0
        longest[records.event_count > 0] = np.maximum.reduceat(gaps, starts)
    return longest


def parquet(frame: "pd.DataFrame") -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table, file = pa.Table.from_pandas(frame, preserve_index=False), pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(table.schema.metadata | _MARK), file)
    return bytes(file.getvalue())


def is_own_parquet(path: Path) -> bool:
    """Every Parquet file begins alike, so ours are known by their metadata."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return _MARK.items() <= (pq.read_schema(path).metadata or {}).items()
    except (OSError, pa.ArrowException):
        return False
