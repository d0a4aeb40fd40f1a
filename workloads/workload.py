"""A workload that has been read and checked."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from workloads.errors import WorkloadError
from workloads.request import PromptForm, PromptKind, Selection, Session, Task

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Reasons for which rows of any kind are skipped
EMPTY = "empty"
TOO_LONG = "longer than the context"
NO_OUTPUT = "no output tokens"
NO_IMAGE = "an image is neither data nor a URL"


class Source(Protocol):
    """Builds any session of a trial from its number, in any order, and always the same."""

    def sessions(self, form: PromptForm, selection: Selection, warmup: int) -> Callable[[int], Session]: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
    """A source of sessions, with the facts that planning and reports need."""

    name: str = ""
    digest: str  # of the definition, or of a file's rows however it was saved; the seed is no part of it
    source: Source
    longest: int  # the most prompt and output tokens of any request
    mean_input: float  # of a request
    mean_output: float
    mean_turns: float = 1.0  # requests in a session
    think_s: float = 0.0  # the pauses of a long session, together
    width: int = 1  # about the most requests that one session has open at once
    has_schemas: bool = False  # some requests offer tools or ask for JSON
    has_strict_tools: bool = False
    forms: tuple[PromptKind, ...] = ("ids", "text", "chat")  # how its prompts can be sent, best first
    rows: int | None = None  # a user's usable prompts; None where fresh prompts never run out
    seeded: bool = True  # the seed chooses prompts, which it does unless all of them are a user's
    skipped: dict[str, int] = field(default_factory=dict)  # rows left out, by reason
    notes: tuple[str, ...] = ()  # how a file was understood
    arrival_s: "NDArray[np.float64] | None" = None  # a trace's times, from its first session
    tokenizer: str | None = None
    task: Task | None = None
    batch: int = 1  # the most texts that a request asks to embed or to rank; `longest` is then that of one text
    images: int = 0  # the most in a request. Only the server can count their tokens, so the lengths above lack them
    models: tuple[str, ...] = ()  # served names, which its sessions take in turn

    @property
    def unit(self) -> Literal["requests", "sessions"]:
        """What a load's rate, concurrency and number count."""
        return "sessions" if self.mean_turns > 1 else "requests"

    @property
    def is_trace(self) -> bool:
        return self.arrival_s is not None

    @property
    def trace_requests(self) -> int | None:
        return None if self.arrival_s is None else len(self.arrival_s)

    @property
    def trace_seconds(self) -> float | None:
        return None if self.arrival_s is None else float(self.arrival_s[-1])


@dataclass(frozen=True)
class OpenOptions:
    """What opening a workload needs to know about the run."""

    tokenizer: str | None
    context: int | None
    chat: bool  # plain prompts will go as chat, so they are counted that way
    progress: Callable[[int], None]  # called with the rows read so far
    task: Task | None = None

    def need_tokenizer(self) -> str:
        if self.tokenizer is None:
            raise WorkloadError(
                "Prompts of exact lengths need the model's tokenizer. Name it with --tokenizer, "
                "or give a file of prompts as --data."
            )
        return self.tokenizer


def session_source(
    workload: Workload, form: PromptForm, selection: Selection, warmup: int = 0
) -> Callable[[int], Session]:
    """A function from a session's number to its requests. The first `warmup` sessions are the warm-up."""
    if form.kind not in workload.forms:
        raise WorkloadError(f"{workload.name} cannot be sent as {form.kind}, only as {' or '.join(workload.forms)}.")
    try:
        source = workload.source.sessions(form, selection, warmup)
    except WorkloadError as error:
        raise WorkloadError(f"Data {workload.name}: {error}") from None
    if not (models := workload.models):
        return source
    return lambda index: tuple(replace(each, model=models[(index - warmup) % len(models)]) for each in source(index))


def selection_digest(workload: Workload, selection: Selection, warmup: int) -> str:
    """Equal for two trials that measure the same sessions in the same order, but for the words that a nonce changes."""
    chosen_by = (workload.digest, selection.first_row + warmup, selection.key if workload.seeded else None)
    return hashlib.sha256(repr(chosen_by).encode()).hexdigest()[:16]


def no_usable_row(path: Path, skipped: dict[str, int], context: int | None) -> WorkloadError:
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in skipped.items()) or "it is empty"
    remedy = f" The context holds {context:,} tokens." if context and TOO_LONG in skipped else ""
    if NO_IMAGE in skipped:
        remedy += " Give each image as a data:, https: or file: URL, or send the text alone with column=NAME."
    return WorkloadError(f"{path} has no usable row ({reasons}).{remedy}")
