"""Opens a Definition as a Workload. Sources import numpy, so each is imported when it is first needed."""

import difflib
import hashlib
from collections.abc import Callable
from dataclasses import replace

from workloads.definition import BatchData, Definition, FileData, Part
from workloads.errors import WorkloadError
from workloads.parse import NAMED_SHAPES
from workloads.readers.agent_format import files_in
from workloads.readers.textfile import first_bytes
from workloads.request import Task
from workloads.workload import OpenOptions, Workload


def check_files(definition: Definition) -> None:
    """Checks that a workload's files can be opened. It needs no tokenizer and reads no rows."""
    for part in definition.parts:
        if isinstance(part, FileData):
            _check_file(part)


def open_workload(
    definition: Definition,
    tokenizer: str | None,
    context: int | None,
    *,
    chat: bool = False,
    task: Task | None = None,
    progress: Callable[[int], None] = lambda rows: None,
) -> Workload:
    """Reads and checks all of a workload. With `chat`, a user's plain prompts are counted and sent as messages."""
    check_files(definition)
    options = OpenOptions(tokenizer, context, chat, progress, task)
    if definition.weights:
        workload = _open_mix(definition.parts, definition.weights, options, definition.name)
    else:
        workload = _open(definition.parts[0], options, definition.name)
    if definition.models:
        digest = hashlib.sha256(repr((workload.digest, definition.models)).encode()).hexdigest()[:16]
        workload = replace(workload, digest=digest, models=definition.models)
    return replace(workload, name=definition.name, tokenizer=tokenizer, task=task)


def _open(part: Part, options: OpenOptions, name: str) -> Workload:
    if options.task:
        from workloads.sources.batches import open_batches

        return open_batches(part, options, name)
    if isinstance(part, BatchData) or (isinstance(part, FileData) and part.batch):
        remedy = "Give its output too" if isinstance(part, BatchData) else "Leave batch out"
        raise WorkloadError(f"Data {name} asks for no reply. {remedy}, or add --api embeddings or --api rerank.")
    if isinstance(part, FileData):
        from workloads.sources.files import open_file

        return open_file(part, options)
    from workloads.sources.synthetic import open_synthetic

    try:
        return open_synthetic(part, options)
    except WorkloadError as error:
        raise WorkloadError(f"Data {name}: {error}") from None


def _open_mix(parts: tuple[Part, ...], weights: tuple[float, ...], options: OpenOptions, name: str) -> Workload:
    from workloads.sources.mix import mix

    opened = [_open(part, options, name) for part in parts]
    if any(workload.forms == ("chat",) for workload in opened):  # then plain prompts must be counted as chat too
        opened = [
            _open(part, replace(options, chat=True), name) if each.rows and each.forms != ("chat",) else each
            for part, each in zip(parts, opened, strict=True)
        ]
    return mix(opened, weights)


def _check_file(file: FileData) -> None:
    try:
        first_bytes(files_in(file.path)[0])
    except WorkloadError as error:
        if file.path.suffix or not isinstance(error.__context__, FileNotFoundError):
            raise
        near = difflib.get_close_matches(file.path.name, NAMED_SHAPES, n=1) or NAMED_SHAPES
        raise WorkloadError(f"{file.path} is neither a file nor a shape such as {near[0]}.") from None
