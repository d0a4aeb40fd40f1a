"""The description of a workload that a dry run prints."""

import hashlib

import msgspec

from workloads.request import PromptForm, Selection
from workloads.tokenizer.overhead import expected_overhead
from workloads.workload import Workload, session_source

DESCRIBED_SESSIONS = 1_000
_HISTORY_BYTES = 64 << 20  # written out, a conversation grows with the square of its length, so only so much is
_FREE_LENGTH = "a reply to tools or a schema ends by itself, so its output tokens are only a limit"
_MARKED = (
    "a line of four words goes before each prompt, to keep it new to the prefix cache",
    "once the server may have seen a prompt, a line of four words goes before it, to keep it new to the prefix cache",
)


def describe(workload: Workload, selection: Selection, count: int, warmup: int = 0) -> str:
    """What a workload holds, the lengths in the `count` sessions after the warm-up, and a digest of their requests."""
    kind = workload.forms[0]
    form = PromptForm(kind, expected_overhead(workload.tokenizer, kind) if workload.tokenizer else 0)
    # What only keeps prompts new to a cache is left out, so that the digest is the same from run to run.
    source = session_source(
        workload, form, msgspec.structs.replace(selection, nonce="", first_marked_pass=None), warmup
    )
    built = min(max(count, 1), max(DESCRIBED_SESSIONS // workload.batch // (1 + 10 * workload.images), 1))
    # Only the first sessions are built. The rest follow from the data, so its digest and the count stand for them.
    digest = hashlib.sha256(f"{workload.digest}/{count}".encode() if count > built else b"")
    inputs, outputs, shared = [], [], 0
    room = _HISTORY_BYTES
    for index in range(warmup, warmup + built):
        if room <= 0:
            digest.update(f"{workload.digest}/{count}".encode())
            break
        for request in source(index):
            prompt = request.whole().prompt if room > 0 else request.prompt
            others = [each for each in (request.chat_fields, request.after) if each]
            digest.update(encoded := msgspec.json.encode([prompt, request.output_tokens, request.think_s, *others]))
            room -= len(encoded) if request.history else 0
            digest.update("\0".join(request.documents).encode())
            outputs.append(request.output_tokens)
            if tokens := request.input_tokens or request.likely_tokens:
                inputs.append(tokens)
                shared += request.shared_tokens
    lines = [
        _summary(workload),
        *(f"  {note}" for note in workload.notes),
        *([f"  {_FREE_LENGTH}"] if workload.has_schemas else []),
        *(f"  skipped {rows:,}: {reason}" for reason, rows in workload.skipped.items()),
        *(
            [f"  {_MARKED[selection.first_marked_pass]}"]
            if workload.rows and selection.first_marked_pass is not None
            else []
        ),
        f"  the first {len(outputs):,} requests, as {kind}:",
        f"    input tokens   {_statistics(inputs) if inputs else 'only the server can count them'}",
        f"    output tokens  {_statistics(outputs)}",
        *([f"    planned cache hits: {shared / sum(inputs):.1%} of the input"] if shared else []),
        f"digest: {digest.hexdigest()[:16]}",
    ]
    return "\n".join(lines)


def _summary(workload: Workload) -> str:
    unit = workload.unit.removesuffix("s") if workload.trace_requests == 1 else workload.unit
    facts = [
        *([f"{workload.rows:,} rows"] if workload.rows and not workload.is_trace else []),
        *([f"{workload.trace_requests:,} {unit} in {workload.trace_seconds:,.1f} s"] if workload.is_trace else []),
        *([f"{workload.mean_turns:.1f} turns each"] if workload.mean_turns > 1 else []),
        f"mean {workload.mean_input:,.0f} tokens in and {workload.mean_output:,.0f} out",
        *([f"images on top (up to {workload.images:,}), which only the server can count"] if workload.images else []),
        *([f"batches of up to {workload.batch:,}"] if workload.task else []),
        f"longest {workload.longest:,}",
    ]
    return f"{workload.name}: {', '.join(facts)}"


def _statistics(lengths: list[int]) -> str:
    import numpy as np

    low, median, p90, high = np.percentile(lengths, [0, 50, 90, 100])
    return f"min {low:,.0f}  median {median:,.0f}  mean {np.mean(lengths):,.0f}  p90 {p90:,.0f}  max {high:,.0f}"
