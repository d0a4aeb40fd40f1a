"""Measures how long large agents' logs take to open, and how a session's cost grows with its length.

    python benchmarks/agent_logs.py TOKENIZER.json [MEGABYTES]

The logs are generated from the text of Python's own library. Each figure comes from a fresh process.
"""

import argparse
import itertools
import json
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from harness.loadgen.parent.bodies import encode_session
from harness.loadgen.spec import Target
from workloads.catalog import open_workload
from workloads.parse import parse_data
from workloads.request import PromptForm, Selection
from workloads.workload import session_source

TOOLS = [{"type": "function", "function": {"name": "sh", "parameters": {"type": "object"}}}]
Rows = Iterator[dict[str, Any]]


def texts(length: int) -> Iterator[str]:
    code = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py")))
    return (
        f"{at} {code[at % (len(code) - length) : at % (len(code) - length) + length]}"
        for at in itertools.count(0, length)
    )


def mlperf(session: int, calls: int, text: Iterator[str]) -> Rows:
    rows: list[dict[str, Any]] = [{"role": "user", "content": next(text), "system": "You code.", "tools": TOOLS}]
    for n in range(calls):
        call = {"id": f"c{n}", "type": "function", "function": {"name": "sh", "arguments": '{"line": "ls"}'}}
        rows.append({"role": "assistant", "reasoning_content": next(text)[:200], "tool_calls": [call]})
        rows.append({"role": "tool", "tool_results": [{"tool_call_id": f"c{n}", "content": next(text)}]})
    return ({"conversation_id": session, "turn": turn, **row} for turn, row in enumerate(rows[:-1]))


def weka(session: int, calls: int, text: Iterator[str]) -> Rows:
    lists = (list(range(150 + 6 * n)) for n in range(calls))
    requests = [{"t": 9 * n, "in": 64 * len(ids) + 9, "out": 99, "hash_ids": ids} for n, ids in enumerate(lists)]
    yield {"block_size": 64, "hash_id_scope": "local", "requests": requests}


def otel(session: int, calls: int, text: Iterator[str]) -> Rows:
    messages = [{"role": "user", "content": next(text)}]
    for n in range(calls):
        attributes = [{"key": "gen_ai.input.messages", "value": {"stringValue": json.dumps(messages)}}]
        span = {"traceId": f"t{session}", "spanId": f"s{n}", "attributes": attributes}
        times = {"startTimeUnixNano": str(n * 10**9), "endTimeUnixNano": str(n * 10**9 + 10**8)}
        yield {"resourceSpans": [{"scopeSpans": [{"spans": [span | times]}]}]}
        messages += [{"role": "assistant", "content": next(text)[:200]}, {"role": "user", "content": next(text)}]


def sharegpt(session: int, calls: int, text: Iterator[str]) -> Rows:
    yield {"conversations": [{"from": ("human", "gpt")[n % 2], "value": next(text)[:300]} for n in range(2 * calls)]}


def measure(path: str, tokenizer: str) -> None:
    began = time.process_time()
    workload = open_workload(parse_data(path), tokenizer, None)
    opened = time.process_time()
    session = session_source(workload, PromptForm(workload.forms[0]), Selection(1, "a"))(0)
    size = len(msgspec.msgpack.encode(encode_session(Target(url="", model="m"), session, 0, 0, None)))
    built, memory = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"opens in {opened - began:.1f} s, {memory:.0f} MiB; a session: {built - opened:.3f} s, {size / 1e6:.2f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("megabytes", nargs="?", type=float, default=100)
    parser.add_argument("--open", help="measure this one file")
    asked = parser.parse_args()
    if asked.open:
        return measure(asked.open, asked.tokenizer)
    cases = [(rows, 50, asked.megabytes) for rows in (mlperf, weka, otel)]
    cases += [(mlperf, 1000, 0), (mlperf, 4000, 0), (sharegpt, 250, 0), (sharegpt, 1000, 0)]
    with tempfile.TemporaryDirectory() as folder:
        for rows, calls, megabytes in cases:
            path, text = Path(folder, "log.jsonl"), texts(1500)
            with path.open("w") as file:
                for session in itertools.count():
                    file.writelines(json.dumps(row) + "\n" for row in rows(session, calls, text))
                    if file.tell() >= megabytes * 1e6:
                        break
            print(f"{rows.__name__}, {path.stat().st_size / 1e6:.1f} MB, {calls} calls a session: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, asked.tokenizer, "--open", str(path)], check=True)
    return None


if __name__ == "__main__":
    main()
