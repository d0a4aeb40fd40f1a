"""Keeps the replies that have a schema to meet, and has them checked once the load is over."""

import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from harness.loadgen.ipc.messages import Checked, CheckJob
from harness.loadgen.parent.pool import own_process
from harness.loadgen.protocols.base import KeptReply
from workloads.request import Request


@dataclass
class ReplyChecks:
    faults: Counter[str] = field(default_factory=Counter)  # the invalid replies, by reason
    unchecked: Counter[str] = field(default_factory=Counter)
    _fields: dict[bytes, int] = field(default_factory=dict)  # each distinct set of tools and schemas, numbered
    _planned: dict[int, int] = field(default_factory=dict)  # by row
    _replies: dict[int, bytes] = field(default_factory=dict)

    def plan(self, row: int, request: Request) -> None:
        self._planned[row] = self._fields.setdefault(msgspec.json.encode(request.chat_fields), len(self._fields))

    def keep(self, row: int, reply: KeptReply) -> None:
        self._replies[row] = msgspec.msgpack.encode(reply)

    def run(self, is_warmup: Sequence[int]) -> dict[int, Checked]:
        """The verdicts on the measured replies, by row."""
        if not (rows := [row for row in self._replies if not is_warmup[row]]):
            return {}
        job = CheckJob(list(self._fields), [(self._planned[row], self._replies.pop(row)) for row in rows])
        argv, env = own_process("harness.loadgen.checker")
        ended = subprocess.run(argv, env=env, input=msgspec.msgpack.encode(job), capture_output=True, check=False)
        if ended.returncode:
            said = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            self.unchecked[f"the checker failed with status {ended.returncode}: {said:.200}"] = len(rows)
            return {}
        checked = msgspec.msgpack.decode(ended.stdout, type=list[Checked])
        for verdict in (verdict for each in checked for verdict in (each.tool_call, each.json_reply) if verdict):
            if not verdict.is_valid:
                (self.unchecked if verdict.is_valid is None else self.faults)[verdict.reason] += 1
        return dict(zip(rows, checked, strict=True))
