"""The base class for replies to a batch of inputs: one JSON document, with a result for each."""

import msgspec
from msgspec import Struct

from harness.loadgen.protocols.base import ReplyReader, error_message

_BYTES_PER_RESULT = 4 << 20


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    total_tokens: int | None = None

    @property
    def tokens(self) -> int | None:
        """A count of zero means that the server did not count."""
        return self.prompt_tokens or self.total_tokens or None


class DocumentReader(ReplyReader):
    """Its only event is the arrival of the last byte. It succeeds if each input has exactly one result."""

    __slots__ = ()

    def read_document(self) -> list[int]:
        """Notes the model and the usage, and returns the inputs that have a result. Raises ValueError."""
        raise NotImplementedError

    def end_if_endless(self) -> None:
        super().end_if_endless()
        if len(self.body) > _BYTES_PER_RESULT * (self.asked_tokens + 1):
            self.finish(f"overrun: the reply is far too long for {self.asked_tokens} results")

    def end_body(self, error_if_incomplete: str) -> None:
        try:
            answered = self.read_document()
        except msgspec.ValidationError as error:
            return self.finish(f"server_error: {error}, in {error_message(self.body[:2000])}")
        except (ValueError, RecursionError):
            if self.body.lstrip()[:1] not in b"{[":
                return self.finish(f"server_error: {error_message(self.body[:2000])}")
            is_whole = error_if_incomplete.startswith("truncated")
            return self.finish("protocol: the reply is not valid JSON" if is_whole else error_if_incomplete)
        if sorted(answered) != list(range(self.asked_tokens)):
            return self.finish(f"incomplete: {len(set(answered))} results came for {self.asked_tokens} inputs")
        self.times.append(self.arrived)
        self.output_tokens = 0
        return self.finish(None)
