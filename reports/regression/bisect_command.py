"""The `harness bisect` command for a red gate, where the engine's commit is known on both sides."""

import re
import shlex
from collections.abc import Callable, Container, Iterator, Sequence

from reports.regression.matching import Pair, run_of
from reports.regression.outcome import DEFAULT_METRICS, Comparison
from reports.results import CellResult, Results
from reports.store.records import Source

_IN_VERSION = re.compile(r"\+g([0-9a-f]{7,40})(\.d\d{8})?")  # as setuptools-scm writes it, for vLLM and others
_OF_THE_RUN = {"--out", "--tag", "--seed", "--repeats", "--parallel", "--track", "--resume"}
_CHOOSING = {"--engine", "--command", "--url", "--label", "--model"}
_OF_MODAL = {"--on", "--gpu-type", "--n-gpu", "--nnodes", "--rdma"}
_FROM_SOURCE = "--build", "python3 -m venv .venv && .venv/bin/pip install -e .", "--set", "venv={checkout}/.venv"
_IN_TREE = ("llmeng", "vllm-threaded")


def bisect_advice(comparison: Comparison, failed: Sequence[Pair], new: Results) -> list[str]:
    """A sentence and a command, for the first engine that failed the gate. Empty if there is none to give.

    `failed` has the cells of `new` that failed it, each after its like from when it was sound.
    """
    for before, cell in failed:
        good, bad = source_of(before), source_of(cell)
        if not (good and bad) or good.commit.startswith(bad.commit) or bad.commit.startswith(good.commit):
            continue
        if not (words := _as_measured(cell, bad, new)):
            continue
        words += ["--repo", bad.repo or "DIR", "--good", good.commit[:12], "--bad", bad.commit[:12]]
        if paths := [change.path for change in comparison.regressions if change.cell.label == cell.label]:
            words += [] if set(paths) <= set(DEFAULT_METRICS) else ["--metric", ",".join(dict.fromkeys(paths))]
        words += ["--threshold", f"{comparison.threshold * 100:g}"] if comparison.threshold != 0.05 else []
        command = shlex.join(words)
        notes = {
            "DIR is a clone of its repository.": not bad.repo,
            "Put the masked values back.": "***" in command,
            "Run it on a machine with the same hardware.": _ran_on(cell) == "modal",
            "A side had changes that were not committed, and those are not searched.": good.modified or bad.modified,
        }
        sentence = " ".join(["To find the commit, run this.", *(note for note, applies in notes.items() if applies)])
        return [sentence, command]
    return []


def source_of(cell: CellResult) -> Source | None:
    for server in (repeat.server for repeat in cell.repeats if repeat.server):
        if server.source:
            return server.source
        if found := _IN_VERSION.search(server.version or ""):
            return Source(commit=found[1], modified=bool(found[2]))
    return None


def _ran_on(cell: CellResult) -> str | None:
    return next((repeat.server.on for repeat in cell.repeats if repeat.server), None)


def _as_measured(cell: CellResult, source: Source, results: Results) -> list[str]:
    """The run's own command, for this engine alone, started from a checkout. Empty if the harness cannot start it."""
    run, place = run_of(results, cell), _ran_on(cell)
    try:
        words = shlex.split(run.command)
    except ValueError:
        return []
    if words[:2] != ["harness", "run"] or place == "url" or (cell.engine == "command" and not source.command):
        return []
    elsewhere = place in ("modal", "docker")
    label, *axes = cell.label.split(" ") if "=" in cell.label else [cell.label]
    varied = {axis.partition("=")[0] for axis in axes}
    flags = {word.partition("=")[0] for word in words}

    def applies(setting: str) -> bool:
        owner, _, key = setting.rpartition(".")
        return owner in ("", cell.engine, label) and key not in varied

    kept = _without(words[2:], _OF_THE_RUN | _CHOOSING | (_OF_MODAL if elsewhere else set()), applies)
    if source.command or "--label" in flags:
        added = ["--command", _unquoted(source.command)] if source.command else ["--engine", cell.engine]
        added += ["--label", label] if label != cell.engine else []
    else:
        added = ["--engine", label]  # a suite's entry is chosen by its label
    added += ["--model", cell.model] if not source.command or "--model" in flags else []
    added += [word for key, value in cell.settings.items() if key in varied for word in ("--set", f"{key}={value}")]
    added += ["--on", "local"] if elsewhere else []
    added += [] if source.command or cell.engine in _IN_TREE else _FROM_SOURCE
    return ["harness", "bisect", *kept, *added]


def _unquoted(command: str) -> str:
    """No shell reads a --command, so its placeholders need no quotes, which would be quoted once more."""
    return " ".join(w if re.fullmatch(r"[\w@%+=:,./{}-]+", w) else shlex.quote(w) for w in shlex.split(command))


def _without(words: Sequence[str], flags: Container[str], applies: Callable[[str], bool]) -> Iterator[str]:
    """All these flags take a value, except --resume."""
    rest = iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if flag not in flags and flag != "--set":
            yield word
            continue
        value = value if equals or flag == "--resume" else next(rest, "")
        if flag == "--set" and applies(value.partition("=")[0]):
            yield from (flag, value)
