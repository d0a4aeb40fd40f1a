"""Masks stored results by today's rule. Release 0.1.0 let some secrets through, and no new file may copy them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import structs

from engines import redact
from harness.plan.grid import numbered, spelled
from reports.results import Results
from reports.store.identity import cell_id
from reports.store.records import Evaluation, Trial
from reports.store.suite import RecordedSuite

_FREE_TEXT = ("message", "log_tail", "note", "reason", "remedy", "details", "effective_settings", "missing", "caveats")


def masked_suite(suite: RecordedSuite) -> RecordedSuite:
    engines = [
        structs.replace(
            each,
            command=each.command and redact.redact_command(each.command, each.model),
            settings=redact.redact_settings(each.settings),
        )
        for each in suite.engines
    ]
    return structs.replace(suite, engines=engines)


def masked(results: Results) -> Results:
    clean: Results = masking(results)(results)
    return clean


def masking(results: Results) -> Callable[[Any], Any]:
    """The function that masks these results, and the records behind them."""
    runs = (results.run, *results.merged_runs)
    engines = [each for run in runs for each in run.suite.engines]
    labelled = {each.label: each.settings for group in (engines, results.cells, results.scores) for each in group}
    masker = redact.Masker()
    for line in {each.command for group in (runs, results.scores) for each in group}:
        masker.invocation(line)
    for settings in labelled.values():
        masker.settings(settings)
    hidden = {*masker.hidden, *(v for e in engines for v in redact.hidden_values(e.command, e.settings, e.model))}
    if not (hidden := hidden - {each.model for each in engines}):
        return _with_reported_masked
    labels = dict(zip(labelled, numbered([_label(*each) for each in labelled.items()]), strict=True))
    pattern = redact.pattern_of(redact.spellings(hidden))

    def mask(record: Any) -> Any:
        plain = _without("", msgspec.to_builtins(_with_reported_masked(record)), pattern, labels)
        clean = msgspec.convert(plain, type(record))
        return _with_new_ids(record, clean) if isinstance(record, Results) else clean

    return mask


def _with_reported_masked(record: Any) -> Any:
    """What an unknown server said of its settings."""

    def masked_server(part: Any, engine: str) -> Any:
        if not part.server or engine not in ("url", "command"):
            return part
        reported = redact.Masker().reported(part.server.effective_settings)
        return structs.replace(part, server=structs.replace(part.server, effective_settings=reported))

    if isinstance(record, Results):
        cells = [structs.replace(c, repeats=[masked_server(r, c.engine) for r in c.repeats]) for c in record.cells]
        return structs.replace(record, cells=cells)
    if isinstance(record, Trial):
        return masked_server(record, record.cell.engine)
    return masked_server(record, record.engine) if isinstance(record, Evaluation) else record


def _with_new_ids(results: Results, clean: Results) -> Results:
    """A cell whose settings held such a value gets a new id, as the old one would confirm a guess."""
    ids = {}
    for old, new in zip(results.cells, clean.cells, strict=True):
        if (old.label, old.settings) != (new.label, new.settings):
            ids[old.id] = new.id = cell_id(new)
        for repeat in new.repeats if old.label != new.label else ():
            repeat.records = None  # the file is named after the label
    for score in clean.scores:
        if score.speed:
            score.speed = structs.replace(score.speed, cell=ids.get(score.speed.cell, score.speed.cell))
    return clean


def _label(label: str, settings: Mapping[str, Any]) -> str:
    for key, shown in redact.redact_settings(settings).items():
        label = label.replace(f" {key}={spelled(settings[key])}", f" {key}={spelled(shown)}")
    return label


def _without(key: str, value: Any, pattern: re.Pattern[str], labels: Mapping[str, str]) -> Any:
    """Plain data from results, by the key that it stands under."""
    if key == "series":  # only numbers, and many
        return value
    if key in _FREE_TEXT or (key == "errors" and isinstance(value, list)):
        return redact.scrub(value, pattern)
    if isinstance(value, dict):
        if key == "settings":
            return redact.redact_settings(value)
        if key == "errors":
            return {pattern.sub(redact.MASK, message): count for message, count in value.items()}
        if "data_digests" in value and value["command"]:  # an engine of a suite
            value = value | {"command": redact.redact_command(value["command"], value["model"])}
        if "data_digests" in value and labels.get(value["label"], value["label"]) != value["label"]:
            value = value | {"hidden_digest": value["hidden_digest"] or redact.MASK}  # its label now tells it apart
        if "log_tail" in value and labels.get(value["label"], value["label"]) != value["label"]:
            value = value | {"log": None}  # named after the label too
        return {name: _without(name, item, pattern, labels) for name, item in value.items()}
    if isinstance(value, list):
        return [_without(key, item, pattern, labels) for item in value]
    if key in ("command", "reproduce") and value:
        return pattern.sub(redact.MASK, redact.redact_invocation(value))
    return labels.get(value, value) if isinstance(value, str) else value
