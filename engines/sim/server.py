"""The simulated engine's loop: routes, the queue for slots, and writes at their planned times.

It does not use asyncio, whose timers are only exact to a millisecond and cost too much CPU time for each token.
"""

import heapq
import itertools
import json
import math
import os
import select
import selectors
import socket
import ssl
import sys
import zlib
from argparse import Namespace
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from engines.sim.api import Api
from engines.sim.connection import ClientConnection, HttpRequest
from engines.sim.options import NAME
from engines.sim.other_apis import APIS, BATCH_APIS
from engines.sim.replies import ReplyFormatter, TimedWrites, error_response, response

_WRITES_IN_A_ROW = 32
_MOST_TRUTHS = 1_000_000


class TrueTimes(Struct, gc=False):
    """The server's own record of one request, in time.monotonic(). A write is timed just before it is made."""

    body_crc: int
    arrived: float
    started: float | None = None  # when it got its slot
    first: float | None = None
    last: float | None = None
    tokens: int = 0


@dataclass(slots=True, eq=False)
class _Reply:
    client: ClientConnection
    remaining: TimedWrites
    truth: TrueTimes
    keep_alive: bool
    start: float | None = None
    data: bytes = b""  # the next write
    tokens: int = 0


class Server:
    def __init__(self, options: Namespace, api: Api, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._options, self._api, self._listener, self._tls = options, api, listener, tls
        self._formatter = ReplyFormatter(options)
        self._served = self._served_tokens = 0
        self._key = os.environ[options.api_key_env] if options.api_key_env else None
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._replies: dict[ClientConnection, _Reply] = {}
        self._queue: deque[_Reply] = deque()
        self._running = 0
        self._writes: list[tuple[float, int, _Reply]] = []
        self._order = itertools.count()
        self._idle: deque[tuple[float, ClientConnection]] = deque()
        self._truths: deque[TrueTimes] = deque(maxlen=_MOST_TRUTHS)
        self._peak_open = 0
        self._gather = options.gather
        self._generations = 0
        self._ready_at = monotonic() + options.unready_s

    def serve(self) -> list[TrueTimes]:
        """Serves forever, or with --until-eof until standard input closes."""
        if self._options.until_eof:
            self._selector.register(sys.stdin, selectors.EVENT_READ)
        while True:
            due = min(self._writes[0][0] if self._writes else math.inf, self._idle[0][0] if self._idle else math.inf)
            if (wait := min(due - monotonic(), 1.0)) > 0:
                select.select([self._selector], [], [], wait)  # finer than the selector's own milliseconds
            for key, mask in self._selector.select(0):
                if key.data is not None:
                    self._handle(key.data, mask)
                elif key.fileobj is self._listener:
                    self._accept()
                elif not os.read(key.fd, 4096):
                    return list(self._truths)
            self._write_due()
            self._close_idle()

    def _accept(self) -> None:
        for _ in range(_WRITES_IN_A_ROW):
            try:
                connection, _ = self._listener.accept()
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._tls:
                    connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
            except OSError:
                return
            client = ClientConnection(connection)
            self._selector.register(connection, selectors.EVENT_READ, client)
            self._mark_idle(client)

    def _handle(self, client: ClientConnection, mask: int) -> None:
        if mask & selectors.EVENT_WRITE and not client.closed:
            if not client.write(b"") or (client.closing and not client.unsent):
                self._close(client)
            elif not client.unsent:
                self._selector.modify(client.socket, selectors.EVENT_READ, client)
        if mask & selectors.EVENT_READ and not client.closed:
            if not client.read():
                self._close(client)
            self._answer(client)

    def _answer(self, client: ClientConnection) -> None:
        while client.requests and client not in self._replies and not (client.closed or client.closing):
            request = client.requests.popleft()
            if immediate := self._route(client, request):
                self._write(client, immediate)
                self._after_reply(client, request.keep_alive)

    def _route(self, client: ClientConnection, request: HttpRequest) -> bytes | None:
        options, path = self._options, unquote(request.path.partition("?")[0])
        given = request.headers.get(b"authorization", b"").decode("latin-1")
        if path == "/v1/messages" or not given:
            given = request.headers.get(b"x-api-key", b"").decode("latin-1")
            given = given and f"Bearer {given}"
        if self._key and path.startswith("/v1") and given != f"Bearer {self._key}":
            return error_response(401, f"Incorrect API key: {given}" if given else "No API key was given")
        if path in ("/v1/completions", "/v1/chat/completions", *APIS, *BATCH_APIS):
            return self._generate(client, request, path)
        if path in ("/reset_prefix_cache", "/flush_cache") and "no-cache-reset" not in options.quirk:
            self._api.blocks.clear()
            return response(200, {"success": True})
        if path == "/truth":
            truth = {"requests": list(self._truths), "peak_open": self._peak_open}
            self._truths.clear()
            self._peak_open = len(self._replies)
            return response(200, truth)
        model = {"id": options.model, "object": "model", "owned_by": NAME, "max_model_len": options.context}
        adapters = [model | {"id": name, "parent": options.model} for name in options.adapter]
        pages: dict[str, Any] = {
            "/health": {},
            "/version": {"engine": NAME, "version": options.version},
            "/v1/models": {"object": "list", "data": [model, *adapters]},
            "/metrics": self._metrics(),
        }
        return response(200, pages[path]) if path in pages else error_response(404, "No such route")

    def _metrics(self) -> str:
        slots = self._options.slots
        metrics = [
            ("num_requests_running", "gauge", self._running),
            ("num_requests_waiting", "gauge", len(self._replies) - self._running),
            ("kv_cache_usage_perc", "gauge", self._running / slots if slots else 0),
            ("num_preemptions_total", "counter", 0),
            ("prefix_cache_hits_total", "counter", self._api.hit_tokens),
            ("request_success_total", "counter", self._served),
            ("generation_tokens_total", "counter", self._served_tokens),
        ]
        return "".join(f"# TYPE sim:{name} {kind}\nsim:{name} {value}\n" for name, kind, value in metrics)

    def _generate(self, client: ClientConnection, request: HttpRequest, path: str) -> bytes | None:
        options = self._options
        if monotonic() < self._ready_at:
            return error_response(503, "The simulated engine is still loading")
        self._generations += 1
        if options.exit_after is not None and self._generations > options.exit_after:
            print(f"The simulated engine exits after {options.exit_after} requests, as asked", file=sys.stderr)
            raise SystemExit(options.exit_code)
        if options.log:
            _log(Path(options.log), path, request)
        generation = self._api.read(path, bytes(request.body))
        if isinstance(generation, bytes):
            return generation
        truth = TrueTimes(zlib.crc32(request.body), request.arrived)
        reply = self._replies[client] = _Reply(client, self._formatter.writes(generation), truth, request.keep_alive)
        self._peak_open = max(self._peak_open, len(self._replies))
        self._queue.append(reply)
        self._admit(request.arrived)
        return None

    def _admit(self, at: float) -> None:
        if len(self._replies) < self._gather:
            return
        self._gather = 0
        while self._queue and self._running < (self._options.slots or math.inf):
            reply = self._queue.popleft()
            if not reply.client.closed:
                self._running += 1
                reply.start = reply.truth.started = max(at, reply.truth.arrived)
                offset, reply.data, reply.tokens = next(reply.remaining)
                heapq.heappush(self._writes, (reply.start + offset, next(self._order), reply))

    def _write_due(self) -> None:
        writes = self._writes
        for _ in range(_WRITES_IN_A_ROW):
            if not writes or writes[0][0] > monotonic():
                return
            due, _, reply = heapq.heappop(writes)
            client, truth = reply.client, reply.truth
            if client.closed:
                continue
            if not reply.data:
                self._end(reply, due, keep_alive=False)
                continue
            if reply.tokens:
                truth.tokens += reply.tokens
                truth.last = monotonic()
                truth.first = truth.first or truth.last
            self._write(client, reply.data)
            if client.closed:
                continue
            if (step := next(reply.remaining, None)) is None:
                self._end(reply, due, reply.keep_alive)
            elif step[0] != math.inf:
                offset, reply.data, reply.tokens = step
                heapq.heappush(writes, ((reply.start or 0.0) + offset, next(self._order), reply))

    def _write(self, client: ClientConnection, data: bytes) -> None:
        if not client.write(data):
            self._close(client)
        elif client.unsent:
            self._selector.modify(client.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, client)

    def _end(self, reply: _Reply, at: float, keep_alive: bool) -> None:
        self._release(reply, at)
        self._after_reply(reply.client, keep_alive)
        self._answer(reply.client)

    def _release(self, reply: _Reply, at: float) -> None:
        del self._replies[reply.client]
        self._truths.append(reply.truth)
        self._served, self._served_tokens = self._served + 1, self._served_tokens + reply.truth.tokens
        self._running -= reply.start is not None
        self._admit(at)

    def _after_reply(self, client: ClientConnection, keep_alive: bool) -> None:
        if keep_alive:
            self._mark_idle(client)
        elif client.unsent:
            client.closing = True
        else:
            self._close(client)

    def _mark_idle(self, client: ClientConnection) -> None:
        if self._options.idle_close_ms is not None:
            client.idle_since = monotonic()
            self._idle.append((client.idle_since + self._options.idle_close_ms / 1e3, client))

    def _close_idle(self) -> None:
        while self._idle and self._idle[0][0] <= monotonic():
            due, client = self._idle.popleft()
            if not client.closed:
                self._handle(client, selectors.EVENT_READ)  # a request that has arrived is served
            if client.idle_since is not None and client.idle_since + self._options.idle_close_ms / 1e3 <= due:
                self._close(client)

    def _close(self, client: ClientConnection) -> None:
        if not client.closed:
            self._selector.unregister(client.socket)
            client.close()
            if reply := self._replies.get(client):
                self._release(reply, monotonic())


def _log(file: Path, path: str, request: HttpRequest) -> None:
    try:
        body = json.loads(request.body)
    except ValueError:
        body = None
    line = {"arrived": request.arrived, "path": path, "has_key": b"authorization" in request.headers, "body": body}
    line["header_crcs"] = {name.decode("latin-1"): zlib.crc32(value) for name, value in request.headers.items()}
    with file.open("a") as log:
        log.write(json.dumps(line) + "\n")
