"""Records with known timing, built by hand."""

import sys
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from reports.analysis.cells import analyse, judge
from reports.publish import publish
from reports.store import run_folder
from reports.store.records import UNKNOWN, Cell, Client, Machine, Outcome, Records, Run, Server, Trial
from reports.store.suite import RecordedSuite

FLOATS = ("due", "sent", "ended", "connect_s")
FLAGS = ("warmup", "estimated", "opens_with_call")


def row(sent=0.0, ttft=0.1, gap=0.01, tokens=10, lag=0.0, events=None, **changes):
    events = sent + ttft + gap * np.arange(tokens) if events is None else np.array(events, dtype=float)
    return {
        "due": sent - lag,
        "sent": sent,
        "ended": events[-1] if len(events) else sent + ttft,
        "connect_s": 0.0,
        "outcome": Outcome.SUCCEEDED,
        "error": UNKNOWN,
        "warmup": False,
        "asked_input": 100,
        "asked_output": tokens,
        "planned_cached": 0,
        "input_tokens": 100,
        "output_tokens": tokens,
        "cached_tokens": UNKNOWN,
        "estimated": False,
        "session": UNKNOWN,
        "event_count": len(events),
        "events": events,
    } | changes


def lost(sent=0.0, outcome=Outcome.FAILED, **changes):
    unknown = {"input_tokens": UNKNOWN, "output_tokens": UNKNOWN, "error": 0 if outcome == Outcome.FAILED else UNKNOWN}
    return row(sent, events=[], outcome=outcome, **unknown | changes)


def steady(count=20, every=1.0, **changes):
    return [row(index * every, **changes) for index in range(count)]


def queued(rate, service, seconds):
    """An open loop into a server that does one request at a time."""
    rows, free = [], 0.0
    for sent in np.arange(0, seconds, 1 / rate):
        start = max(sent, free)
        free = start + service
        rows.append(row(sent, ttft=start - sent + service / 10, gap=service / 10))
    return rows


def records(rows):
    columns = {
        name: np.array([each[name] for each in rows], dtype=float if name in FLOATS else bool if name in FLAGS else int)
        for name in (rows[0] if rows else row())
        if name != "events"
    }
    return Records(**columns, events=np.concatenate([[], *(each["events"] for each in rows)]))


def trial(label="a", repeat=0, server=None, client=None, **changes):
    of_cell = {name: changes.pop(name) for name in Cell.__struct_fields__ if name in changes}
    load = {"rate_type": "constant"} if "rate" in of_cell else {"rate_type": "throughput"}
    cell = {"engine": label, "label": label, "model": "m", "gpus": 1, "settings": {}, "data": "in_out_100_10"}
    return Trial(
        cell=Cell(**cell | load | of_cell),
        repeat=repeat,
        started_at="2026-01-01T00:00:00Z",
        server=Server(**{"start_id": f"{label}{repeat}", "on": "local", "hardware": "1 x GPU"} | (server or {})),
        client=Client(**{"clock": "kernel", "workers": 1, "read_delay_p99_s": 0.0001} | (client or {})),
        **{"errors": ["http: 500"]} | changes,
    )


def run(**changes):
    facts = {"started_at": "2026-01-01T00:00:00Z", "command": "harness run", "harness_version": "0", "seed": 1}
    changes["suite"] = msgspec.convert(changes.get("suite", {}), RecordedSuite)
    return Run(**{"id": run_folder.new_run_id(), "machine": Machine()} | facts | changes)


def cell(rows, slo=None, **changes):
    return judge(trial(**changes), records(rows), run(slo=slo))


def paced(label, speeds, **changes):
    """One repeat of a synchronous cell for each speed."""
    load = {"rate_type": "synchronous", "concurrency": 1} | changes
    return [
        (trial(label, repeat, **load), steady(5, 0.2 / speed, ttft=0.1 / speed, gap=0.01 / speed))
        for repeat, speed in enumerate(speeds)
    ]


def codes(findings):
    return {finding.code for finding in findings} - {"few_samples"}


@pytest.fixture
def make(tmp_path):
    def folder(trials, out=tmp_path / "out", **changes):
        path = run_folder.create_run(out, run(**changes))
        run_folder.begin_attempt(path)
        for header, rows in trials:
            run_folder.write_trial(path, header, records(rows))
        run_folder.finish_attempt(path)
        return path

    def results(trials, **changes):
        return analyse(folder(trials, **changes))

    builders = (row, lost, steady, queued, records, trial, run, cell, paced, codes, folder, results)
    return SimpleNamespace(**{builder.__name__: builder for builder in builders})


@pytest.fixture
def stub_page(monkeypatch):
    """The page has tests of its own. This one lists what it was given."""

    def render(results, records, history):
        return f"{len(results.cells)} cells, {len(records)} files, {len(history)} nights"

    module = SimpleNamespace(render=render)
    monkeypatch.setitem(sys.modules, "reports.page", module)
    return module


@pytest.fixture
def published(make, tmp_path, stub_page):
    publish(tmp_path / "out", make.folder(make.paced("a", [1, 1.1]) + make.paced("b", [2, 2.1])))
    return tmp_path / "out"
