"""What passes between the parent and its workers. Times are time.monotonic(), which all processes share."""

from msgspec import Struct

from harness.loadgen.protocols.base import KeptReply

NO_PIECE = -1
DELAY_BINS_PER_S = 50_000
CONNECT_AHEAD_S = 0.02  # how long before its request a connection should be ready: less than any server's idle timeout


class WorkerConfig(Struct, kw_only=True):
    url: str  # the API's base
    api_key_env: str | None
    headers: dict[str, str]
    timeout_s: float
    limits: dict[str, float]
    slots: int | None  # this worker's part of a closed loop
    all_slots: int | None
    has_sessions: bool  # some have several turns
    initial_sessions: int  # how many sessions it sends at the very start
    warmup: int
    duration_s: float | None
    parent: int  # its process id
    queue: tuple[int, int]  # the session queue's file descriptors


class Turn(Struct, array_like=True, gc=False):
    protocol: str  # a key of PROTOCOLS
    body: bytes  # empty if it is in pieces
    asked_tokens: int
    think_s: float
    keeps_reply: bool = False
    pieces: tuple[int, ...] = ()  # places in its session's `pieces`
    awaited: int = 0  # how many turns must end before its pause begins
    followers: tuple[int, ...] = ()  # the turns that wait for it


class PreparedSession(Struct, array_like=True, gc=False):
    """A session, ready to send."""

    index: int
    first_row: int  # the recorder's row for its first turn
    due: float | None  # after the start; None in a closed loop
    turns: list[Turn]
    pieces: list[tuple[int, bytes]] = []  # each follows the piece that it names, or NO_PIECE
    other_first_turns: tuple[int, ...] = ()  # those that wait for nothing, as turn 0 does
    ended_turns: int = 0

    def body(self, turn: Turn) -> bytes:
        parts = []
        for piece in reversed(turn.pieces):
            while piece != NO_PIECE:
                piece, data = self.pieces[piece]
                parts.append(data)
        return b"".join(reversed(parts)) if parts else turn.body


class RequestResult(Struct, array_like=True, gc=False, kw_only=True):
    row: int
    due: float
    sent: float
    ended: float
    connect_s: float
    finished: bool  # False if the load ended while it was open
    status: int | None
    retry_after_s: float | None = None
    error: str | None
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    reasoning_tokens: int | None
    model: str | None
    times: bytes  # doubles
    text: bytes
    first_bytes: int
    reasoning_bytes: int
    kept: KeptReply | None = None


class WorkerStats(Struct, kw_only=True):
    reads: int = 0
    stamped_reads: int = 0
    merged_reads: int = 0
    clock_steps: int = 0
    read_delays: dict[int, int] = {}  # reads in each bin
    longest_stall_s: float = 0.0
    busy_share: float = 0.0


class Report(Struct, kw_only=True):
    """What has happened in a worker since its previous report."""

    taken: list[int] = []  # sessions
    sent: list[tuple[int, float, float]] = []  # row, due, sent
    results: list[RequestResult] = []
    open_events: int = 0  # of the measured requests that are still open
    open_over_limit: dict[str, int] = {}
    ready: bool = False
    stats: WorkerStats | None = None  # in the last report


class CheckJob(Struct):
    """What the checker is given."""

    fields: list[bytes]  # each distinct Request.chat_fields, as JSON
    replies: list[tuple[int, bytes]]  # a place in `fields`, and a KeptReply


class Verdict(Struct, array_like=True):
    is_valid: bool | None  # None if it could not be checked
    reason: str = ""


class Checked(Struct, array_like=True):
    tool_call: Verdict | None  # None where there was nothing to check
    json_reply: Verdict | None


def framed(payload: bytes) -> bytes:
    return len(payload).to_bytes(8) + payload


def take_frames(buffer: bytearray) -> list[bytes]:
    frames = []
    while len(buffer) >= 8 and len(buffer) >= (end := 8 + int.from_bytes(buffer[:8])):
        frames.append(bytes(buffer[8:end]))
        del buffer[:end]
    return frames
