"""The command that measures one cell alone."""

import json
import re
import shlex
from collections.abc import Iterator

from reports.store.records import Cell, Run, Trial
from reports.store.suite import RecordedEngine, RecordedLoad, RecordedSuite

Flag = tuple[str, object]  # a value of None leaves the flag out, and False gives it alone

_SUITE_DEFAULTS = {"timeout": 300, "restart": "repeat", "on": "local"}
_SUITE_KEYS = ("tokenizer", "api", "api_key_env", "gpu_type", "n_gpu", "nnodes", "rdma", *_SUITE_DEFAULTS)


def reproduce(trial: Trial, run: Run, repeats: int) -> tuple[str | None, str | None]:
    """The command, or None if flags cannot say the cell; and a note on what it cannot say. The seed is left out."""
    cell, suite = trial.cell, run.suite
    entry = suite.engine(cell.label, cell.model) or RecordedEngine(model=cell.model)
    data, load = _data(cell.data, suite), _load(trial, suite)
    later = suite.later | (load.later if load else {})
    unreachable = cell.engine in ("url", "command") and not (entry.url or entry.command)
    if data is None or unreachable or "," in entry.model or not all(key.startswith("--") for key in later):
        return None, "Only a suite file can describe this cell."
    flags: list[Flag] = [
        *_engine_flags(cell, entry),
        ("data", data),
        ("rate-type", cell.rate_type),
        ("rate", cell.rate),
        ("concurrency", None if cell.rate_type == "synchronous" else cell.concurrency),
        ("burstiness", None if cell.burstiness == 1 else cell.burstiness),
        ("replay-speed", cell.replay_speed),
        ("requests", cell.planned_requests),
        ("duration", cell.duration_s),
        ("warmup", (load.warmup if load else suite.warmup) if trial.planned_warmup is None else trial.planned_warmup),
        ("repeats", repeats),
        ("slo", run.slo),
        ("price-per-hour", run.price_per_hour),
        ("gpus", None if suite.gpus is None else suite.gpus or "none"),
        *(
            (key.replace("_", "-"), value)
            for key in _SUITE_KEYS
            if (value := getattr(suite, key)) != _SUITE_DEFAULTS.get(key)
        ),
        *((key.removeprefix("--"), value) for key, value in later.items()),
        ("no-ignore-eos", None if cell.ignore_eos else False),
    ]
    command = shlex.join(["harness", "run", *(word for flag in flags for word in _words(*flag))])
    notes = {
        "Put the masked values back in place of ***.": "***" in command,
        f"This is the {cell.search} search's load on its own, so its cell has another id.": cell.search,
        "Only its warm-up told this cell from another, so on its own it has that one's id.": cell.warmup is not None,
        f"Only a suite file can set max_failed_share to {run.max_failed_share:g}.": run.max_failed_share != 0.01,
    }
    return command, " ".join(note for note, applies in notes.items() if applies) or None


def _engine_flags(cell: Cell, entry: RecordedEngine) -> Iterator[Flag]:
    in_url = entry.url and not set(cell.label) & set("=:/")
    yield "url", f"{cell.label}={entry.url}" if in_url else entry.url
    yield "command", entry.command
    yield "engine", None if entry.url or entry.command else cell.engine
    yield "label", None if in_url or (cell.label == cell.engine and not entry.url) else cell.label
    yield "model", entry.model or None
    yield from (("set", f"{key}={_text(value)}") for key, value in cell.settings.items())
    yield "set", entry.api_key_env and f"api_key_env={entry.api_key_env}"


def _load(trial: Trial, suite: RecordedSuite) -> RecordedLoad | None:
    """The load of the suite that the cell came from: one that asked for just this, or else a search."""
    cell = trial.cell

    def fits(load: RecordedLoad) -> bool:
        asked = (
            load.rate,
            load.concurrency,
            load.requests,
            load.duration,
            load.burstiness,
            load.replay_speed,
            load.warmup,
        )
        got = (
            cell.rate,
            cell.concurrency,
            cell.planned_requests,
            cell.duration_s,
            cell.burstiness,
            cell.replay_speed,
            trial.planned_warmup,
        )
        return load.rate_type == cell.rate_type and all(
            None in pair or len(set(pair)) == 1 for pair in zip(asked, got, strict=True)
        )

    own = [load for load in suite.loads if cell.data in load.data]
    searches = (load for load in own if load.rate_type in ("sweep", "capacity"))
    return next(filter(fits, own), next(searches, None))


def _data(name: str, suite: RecordedSuite) -> str | None:
    """The --data value behind a workload's name. None if it has a comma, at which all but a file's name is split."""
    written = suite.data_by_name.get(name, suite.data[0] if len(suite.data) == 1 and suite.data != ["all"] else name)
    if not isinstance(written, str):
        return None
    return None if "," in re.sub(":models=[^=]*(?=:|$)", "", written) and re.search("=|^hf:", written) else written


def _words(flag: str, value: object) -> list[str]:
    if value is None or value is False:
        return [] if value is None else [f"--{flag}"]
    return [f"--{flag}", ",".join(map(_text, value)) if isinstance(value, list) else _text(value)]


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value)
