"""What a user asked to send, as typed values that are hashable and travel as JSON. `workloads.parse` makes them."""

from collections.abc import Callable, Collection
from pathlib import Path

from msgspec import Struct, structs

from workloads.distribution import Distribution
from workloads.errors import WorkloadError

MAX_TOKENS = 10_000_000
MAX_TURNS = 1_000
MAX_BATCH = 4_096
MAX_IMAGES = 64
MAX_PIXELS = 1 << 26  # of one message's generated images
NO_PAUSE = Distribution(0.0, 0.0, whole=False)
PROMPT_OPTIONS = ("column", "output", "turns", "think", "order")
TRACE_OPTIONS = ("input_column", "time_column", "time_unit", "date_order", "start", "end", "block_size")


class SyntheticData(Struct, frozen=True, tag="synthetic"):
    """Generated prompts of chosen lengths."""

    input: Distribution
    output: Distribution
    prefix: int = 0
    groups: int = 1
    turns: Distribution = Distribution(1, 1)
    think: Distribution = NO_PAUSE
    images: int = 0  # in each of the user's messages
    image_size: tuple[int, int] = (512, 512)  # width and height

    def fingerprint(self) -> str:
        """The text that enters the workload's digest. It is fixed: digests seed the prompts, and runs store them."""
        return (
            f"Lengths(input={self.input.fingerprint()}, output={self.output.fingerprint()}, prefix={self.prefix}, "
            f"groups={self.groups}, turns={self.turns.fingerprint()}, think={self.think.fingerprint()})"
        ) + (f" with {self.images} images of {self.image_size}" if self.images else "")


class BatchData(Struct, frozen=True, tag="batches"):
    """Generated texts to embed, or to rank against a generated query."""

    input: Distribution  # of each text
    batch: int = 1
    query: int | None = None


class FileData(Struct, frozen=True, omit_defaults=True, tag="file"):
    """A user's file and its options. Its columns will tell whether it holds prompts or a trace."""

    file: str  # as written, so it may start with ~/ or hf://
    rows: int | None = None
    output_column: str | None = None
    max_output: int | None = None
    batch: int | None = None  # of texts to embed or to rank
    # Prompts
    column: str | None = None
    output: int | None = None
    turns: int | None = None
    think: Distribution | None = None
    order: str | None = None
    # Traces
    input_column: str | None = None
    time_column: str | None = None
    time_unit: str | None = None
    date_order: str | None = None
    start: float | None = None
    end: float | None = None
    block_size: int | None = None
    # Agents
    max_think: float | None = None

    @property
    def path(self) -> Path:
        return Path(self.file).expanduser() if self.file.startswith("~/") else Path(self.file)

    def refuse(self, options: Collection[str], content: str) -> None:
        """Raises if one of `options` is set, since they do not apply to a file with this content."""
        if given := [option for option in options if getattr(self, option) is not None]:
            raise WorkloadError(f"{self.path} holds {content}, to which {given[0]} does not apply. Leave it out.")


Part = SyntheticData | BatchData | FileData


class Definition(Struct, frozen=True, kw_only=True):
    """One workload: a single part, or a mix of parts."""

    name: str  # the `name` option, or else `text` without folders
    text: str  # spelled as one --data value
    written: str  # the string or mapping that the user gave, as JSON; runs store it
    parts: tuple[Part, ...]
    weights: tuple[float, ...] | None = None  # only a mix has them
    models: tuple[str, ...] = ()  # served names, which its sessions take in turn

    @property
    def files(self) -> list[str]:
        return [part.file for part in self.parts if isinstance(part, FileData)]


def with_local_files(definition: Definition, fetch: Callable[[str], str]) -> Definition:
    """The same workload, read from the path that `fetch` gives for each file. Its name and spelling stay."""
    parts = (
        structs.replace(part, file=fetch(part.file)) if isinstance(part, FileData) else part
        for part in definition.parts
    )
    return structs.replace(definition, parts=tuple(parts))
