"""Encodes requests. A session's bodies are stored as pieces, each once, which a worker joins as a request falls due."""

import secrets
from dataclasses import replace
from typing import Any

import msgspec

from harness.loadgen.ipc.messages import NO_PIECE, PreparedSession, Turn
from harness.loadgen.protocols import protocol_for
from harness.loadgen.protocols.base import Protocol
from harness.loadgen.spec import Target
from workloads.request import History, Request, Session

# These hold a history's place in a prompt while the rest of the body is encoded.
_GAP_ID = secrets.randbits(62) | 1 << 62
_GAP_TEXT = f"<history {_GAP_ID}>"
_encode = msgspec.json.encode


def encode_request(target: Target, request: Request) -> Turn:
    """Chooses the request's protocol, and builds its whole body."""
    protocol = _protocol(target, request)
    return _turn(protocol, request, _encode(_fields(target, protocol, request.whole())))


def encode_session(target: Target, session: Session, index: int, first_row: int, due: float | None) -> PreparedSession:
    if len(session) == 1:
        return PreparedSession(index, first_row, due, [encode_request(target, session[0])])
    pieces = _Pieces(target)
    turns = [pieces.turn(request) for request in session]
    first_turns = []
    for number, request in enumerate(session[1:], 1):
        awaited = (number - 1,) if request.after is None else request.after
        turns[number].awaited = len(awaited)
        for earlier in awaited:
            turns[earlier].followers += (number,)
        if not awaited:
            first_turns.append(number)
    return PreparedSession(index, first_row, due, turns, pieces.table, tuple(first_turns))


def _protocol(target: Target, request: Request) -> Protocol:
    prompt = request.prompt
    is_messages = prompt and isinstance(prompt[0], dict)
    return protocol_for(target.api, "text" if isinstance(prompt, str) else "chat" if is_messages else "ids")


def _fields(target: Target, protocol: Protocol, request: Request) -> dict[str, Any]:
    if target.withheld_tokens:
        request = replace(request, output_tokens=request.output_tokens + target.withheld_tokens)
    fields = {"model": request.model or target.model, **protocol.body(request)}
    fields = {target.length_field if key == "max_tokens" else key: value for key, value in fields.items()}
    left_out = target.forcing_fields if request.has_schema else ()
    return fields | {key: value for key, value in target.body.items() if key not in fields and key not in left_out}


def _turn(protocol: Protocol, request: Request, body: bytes) -> Turn:
    return Turn(
        protocol.name, body, request.output_tokens or len(request.documents), request.think_s, request.has_schema
    )


class _NotInPieces(Exception):
    """The protocol's translation of these messages depends on the messages around them."""


class _Pieces:
    """The distinct pieces of one session's bodies."""

    def __init__(self, target: Target) -> None:
        self.table: list[tuple[int, bytes]] = []
        self._target = target
        self._plain: dict[bytes, int] = {}
        self._histories: dict[History, tuple[int, History]] = {}  # the piece of each, and its first part

    def turn(self, request: Request) -> Turn:
        protocol = _protocol(self._target, request)
        if request.history is None:
            return encode_request(self._target, request)
        try:
            fields, gap, history = self._with_gap(protocol, request, request.history)
        except _NotInPieces:
            return encode_request(self._target, request)
        turn = _turn(protocol, request, b"")
        for place, (key, value) in enumerate(fields.items()):
            before, found, after = ((b"," if place else b"{") + _encode({key: value})[1:-1]).partition(gap)
            turn.pieces += (self._piece(before), history, self._piece(after)) if found else (self._piece(before),)
        turn.pieces += (self._piece(b"}"),)
        return turn

    def _with_gap(self, protocol: Protocol, request: Request, history: History) -> tuple[dict[str, Any], bytes, int]:
        """The body's fields, the bytes in them that stand for the history, and the history's piece."""
        piece, first = self._history(protocol, history)
        if not _is_messages(first.part):
            is_text = isinstance(first.part, str)
            short = replace(request, history=History(None, _GAP_TEXT if is_text else [_GAP_ID])).whole()
            return _fields(self._target, protocol, short), _GAP_TEXT.encode() if is_text else b"%d," % _GAP_ID, piece
        # The first messages are translated with the request, since a protocol may move a system message elsewhere.
        fields = _fields(self._target, protocol, replace(request, prompt=first.part, history=None))
        key, own = _translated(protocol, history, request.prompt)
        return fields | {key: [*fields[key], _GAP_ID, *own]}, b"%d," % _GAP_ID, piece

    def _history(self, protocol: Protocol, history: History) -> tuple[int, History]:
        new = []
        link: History | None = history
        while link and link not in self._histories:
            new.append(link)
            link = link.before
        piece, first = self._histories[link] if link else (NO_PIECE, new[-1])
        for link in reversed(new):
            if isinstance(link.part, str):
                data = _encode(link.part)[1:-1]
            elif not _is_messages(link.part):
                data = _encode(link.part)[1:-1] + b","
            else:
                data = _encode(_translated(protocol, link.before, link.part)[1])[1:-1] + b"," if link.before else b""
            self.table.append((piece, data))
            piece = len(self.table) - 1
            self._histories[link] = piece, first
        return piece, first

    def _piece(self, data: bytes) -> int:
        if data not in self._plain:
            self._plain[data] = len(self.table)
            self.table.append((NO_PIECE, data))
        return self._plain[data]


def _is_messages(part: Any) -> bool:
    return isinstance(part[0], dict)


def _translated(protocol: Protocol, history: History, messages: Any) -> tuple[str, list[Any]]:
    """The field that lists a body's messages, and these messages as they stand in it after `history`.

    A protocol may merge neighbours, but never an assistant's message with another role's before it.
    """
    previous: Any = history.part[-1]
    if messages[0]["role"] != "assistant" or previous["role"] == "assistant":
        raise _NotInPieces
    opening = [{"role": "user", "content": "."}]
    bare, body = (protocol.body(Request(prompt, None, 1)) for prompt in (opening, opening + messages))
    changed = [key for key in body if body[key] != bare.get(key)]
    if len(changed) != 1 or body[changed[0]][:1] != bare.get(changed[0]):
        raise _NotInPieces
    return changed[0], body[changed[0]][1:]
