"""The step loop's side."""

import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from engines.llmeng.batch import Chunk
from engines.llmeng.config import ModelConfig
from engines.llmeng.messages import Refused, frame, receive
from engines.llmeng.settings import Settings, StartError
from engines.llmeng.speculation.draft import DraftCache
from engines.llmeng.speculation.proposer import Proposal, Wanted
from engines.llmeng.speculation.ssd.messages import Answer, Ask, Guesses, Load, Question


class DraftDied(Exception):
    pass


class DraftProcess:
    """It starts at once, so that it imports torch while the model loads."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __package__, str(theirs.fileno())]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._answers = receive(self._socket, Answer)

    def load(self, settings: Settings, target: ModelConfig, blocks: int) -> int:
        """How many of the model's blocks the draft has too."""
        answer = self.ask(Load(settings, target, blocks))
        if isinstance(answer, Refused):
            raise StartError(answer.reason)
        return int(answer.blocks)

    def ask(self, question: Question) -> Any:
        with suppress(ConnectionError, StopIteration):
            self._socket.sendall(frame(question))
            return next(self._answers)
        raise DraftDied(self.cause_of_death())

    def cause_of_death(self) -> str:
        """Waits for it."""
        status = self._process.wait()
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"the draft model's process {how}; start the engine again, or go without --speculative ssd"

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()


class SeparateDraft:
    needs_tokens = True

    def __init__(self, ask: Callable[[Ask], Guesses], cache: DraftCache) -> None:
        self._ask = ask
        self._cache = cache

    def propose(self, wanted: list[Wanted]) -> Proposal:
        if not wanted:
            return Proposal.known([])
        reading, ready = self._cache.catch_up(wanted)
        continuing = {wanted[index].chunk.seat for index, continues in ready.items() if continues}
        answer = self._ask(Ask(reading, [_tail(wanted[index]) for index in ready], continuing))
        guesses = dict(zip(ready, answer.tokens, strict=True))
        proposal = Proposal.known([guesses.get(index, []) for index in range(len(wanted))])
        return proposal._replace(catching_up=bool(reading), prepared=answer.hits)


def _tail(wanted: Wanted) -> tuple[Chunk, int]:
    chunk, sequence, count = wanted
    tokens, sampling = sequence.tokens[chunk.start - 1 :], replace(chunk.sampling, logprobs=None)
    return Chunk(tokens, chunk.start - 1, chunk.blocks, chunk.seat, sampling), count
