"""The HTTP process's end of the step loop."""

import asyncio
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from engines.llmeng.api.bodies import ApiError
from engines.llmeng.api.replies import Choice, Reply
from engines.llmeng.messages import (
    Abort,
    CacheReset,
    Command,
    Ready,
    Refused,
    Report,
    ResetCache,
    Start,
    Stats,
    Step,
    Unframer,
    frame,
)

MAX_OPEN_SEQUENCES = 16_384


@contextmanager
def step_loop(start: Start) -> Iterator[socket.socket]:
    """Start the step loop's process, and see that it has ended on leaving."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", "engines.llmeng.loop", str(theirs.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    try:
        ours.sendall(frame(start))
        yield ours
    finally:
        ours.close()
        try:
            if start.settings.profile:  # The trace is the only thing that the loop has to save.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(60)
        finally:
            process.kill()
            process.wait()


class Exchange:
    """A reply under way. With `write`, its events are written as they come, without waking a task for each."""

    def __init__(self, reply: Reply, write: Callable[[bytes], None] | None) -> None:
        self.reply = reply
        self.write = write
        self.unfinished = len(reply.choices)
        self.done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()  # False if the loop stopped

    def end(self, *, complete: bool) -> None:
        if not self.done.done():
            self.done.set_result(complete)


class Link(asyncio.Protocol):
    _transport: asyncio.WriteTransport

    def __init__(self) -> None:
        self.started: asyncio.Future[Ready | Refused] = asyncio.get_running_loop().create_future()
        self.stopped = asyncio.Event()
        self.stats = Stats()
        self.finished = self.generated = 0  # sequences and tokens, since the start
        self._unframer = Unframer(Report)
        self._open: dict[int, tuple[Exchange, Choice]] = {}
        self._resets: deque[asyncio.Future[bool]] = deque()

    def check_alive(self) -> None:
        if self.stopped.is_set():
            raise ApiError("the engine has stopped", 503)

    def check_room(self, sequences: int) -> None:
        self.check_alive()
        if len(self._open) + sequences > MAX_OPEN_SEQUENCES:
            raise ApiError(f"the queue is full ({MAX_OPEN_SEQUENCES} sequences); try again later", 429, "queue_full")

    async def generate(self, reply: Reply, write: Callable[[bytes], None] | None = None) -> None:
        """Return once every choice has finished. Cancelling it frees the sequences' blocks."""
        self.check_room(len(reply.choices))
        exchange = Exchange(reply, write)
        try:
            for choice in reply.choices:
                self._open[choice.command.request] = (exchange, choice)
                self._send(choice.command)
            if not await exchange.done:
                self.check_alive()
        finally:
            for choice in reply.choices:
                if self._open.pop(choice.command.request, None):
                    self._send(Abort(choice.command.request))

    async def reset_prefix_cache(self) -> bool:
        self.check_alive()
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._resets.append(answer)
        self._send(ResetCache())
        return await asyncio.shield(answer)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        # If this process falls behind, several steps arrive at once and share one write, so it catches up.
        events: dict[Exchange, list[bytes]] = {}
        for report in self._unframer.feed(data):
            match report:
                case Step():
                    self._deliver(report, events)
                case CacheReset():
                    self._resets.popleft().set_result(report.success)
                case Ready() | Refused() if not self.started.done():
                    self.started.set_result(report)
        for exchange, parts in events.items():
            assert exchange.write
            exchange.write(b"".join(parts))

    def connection_lost(self, exc: Exception | None) -> None:
        self.stopped.set()
        for exchange, _ in self._open.values():
            exchange.end(complete=False)
        while self._resets:
            self._resets.pop().set_result(False)

    def _deliver(self, step: Step, events: dict[Exchange, list[bytes]]) -> None:
        self.stats = step.stats
        for token in step.tokens:
            if not (entry := self._open.get(token.request)):
                continue
            exchange, choice = entry
            choice.add(token)
            self.generated += 1
            if exchange.write:
                events.setdefault(exchange, []).append(exchange.reply.token_event(choice))
            if choice.finish_reason:
                self.finished += 1
                del self._open[token.request]
                if not token.finish_reason:  # a stop string, which the loop knows nothing of
                    self._send(Abort(token.request))
                exchange.unfinished -= 1
                if not exchange.unfinished:
                    exchange.end(complete=True)

    def _send(self, command: Command) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(command))
