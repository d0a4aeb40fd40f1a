"""A study's files. Like a run's, each is written once.

out/runs/<id>/study.json             what was asked for
              steps/<n>/step.json    what was chosen for step n. The rest of that folder is an ordinary run
              conclusion.json        what was chosen for the last run, whose folder is out/runs/<id> itself
"""

import shutil
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from reports.store.files import read_file, write_file
from reports.store.records import Run
from reports.store.versioned_json import decode, encode

Choice = TypeVar("Choice")


class StudyRecord(Struct, kw_only=True):
    kind: str  # the command that made it
    run: Run  # the plan from which the steps vary; its id is the study's
    terms: dict[str, Any]  # what else a resume must repeat, without secrets


class Step(Struct, Generic[Choice], kw_only=True):
    choice: Choice
    refused: str | None = None  # why it could not be planned; then it has no run


class Attempt(Struct, kw_only=True):
    """A tuning's choice: one setting of one engine."""

    label: str
    model: str  # as the suite names it
    point: tuple[int, ...]  # for each axis, the index of its value
    settings: dict[str, Any]


def create_study(out: Path, record: StudyRecord) -> Path:
    return write_file(out / "runs" / record.run.id / "study.json", msgspec.json.format(encode(record))).parent


def read_study(folder: Path) -> StudyRecord | None:
    path = folder / "study.json"
    return decode(read_file(path), StudyRecord, path) if path.exists() else None


def unfinished_search(out: Path) -> str | None:
    """What to tell a user who finds no run in `out`, if a study there has not come to its last one."""
    folder = max((path.parent for path in out.glob("runs/*/study.json")), default=None)
    if folder is None or (folder / "run.json").exists() or (record := read_study(folder)) is None:
        return None
    return (
        f"{out} holds a `harness {record.kind}` that has not finished its search. "
        f"Give its command again with --resume. Each step so far is a run in {folder / 'steps'}."
    )


def latest_study(out: Path, kind: str) -> tuple[Path, StudyRecord] | None:
    found = [(path.parent, record) for path in out.glob("runs/*/study.json") if (record := read_study(path.parent))]
    own = [(folder, record) for folder, record in found if record.kind == kind]
    return max(own, key=lambda each: (each[1].run.id, each[0].name == each[1].run.id), default=None)


def copy_study(folder: Path, copy: Path) -> None:
    """Without the engines' logs. The rest was masked as it was written."""
    if (folder / "study.json").exists():
        shutil.copytree(folder / "steps", copy / "steps", ignore=shutil.ignore_patterns("logs"))
        for name in ("study.json", "conclusion.json"):
            write_file(copy / name, read_file(folder / name))


def step_folder(study: Path, number: int) -> Path:
    return study / "steps" / f"{number:04d}"


def step_folders(study: Path) -> list[Path]:
    """In the order in which they were chosen."""
    found = (path.parent for path in study.glob("steps/*/step.json") if path.parent.name.isdecimal())
    return sorted(found, key=lambda folder: int(folder.name))


def write_step(folder: Path, step: Step[Any]) -> None:
    write_file(folder / "step.json", encode(step))


def read_step(folder: Path, kind: type[Choice]) -> Step[Choice]:
    path = folder / "step.json"
    return decode(read_file(path), Step[kind], path)  # type: ignore[valid-type]


def write_conclusion(study: Path, choice: Any) -> None:
    write_file(study / "conclusion.json", encode(Step(choice=choice)))


def read_conclusion(study: Path, kind: type[Choice]) -> Choice | None:
    path = study / "conclusion.json"
    return decode(read_file(path), Step[kind], path).choice if path.exists() else None  # type: ignore[valid-type]
