"""The seam between scheduling and the model: a batch goes in, token ids come out. Nothing above it imports torch."""

from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from engines.llmeng.messages import Logprobs, Sampling

PENDING = -1
"""Stands for the token last sampled in a seat, which the device has and the host has not yet seen."""

HELD = -3
"""HELD - n stands for the token n places after a seat's newest, from n = -1. The device also knows its position, which
`Chunk.start` may understate by the guesses that are still being verified. See `model/tails.py`."""


class Constraint(msgspec.Struct, gc=False):
    """How one row's logits change, in this order. A mask applies before `min_p`."""

    row: int  # Each chunk has a row, and one more for each guess.
    bias: dict[int, float]  # added
    seen: bytes  # int32: the tokens to penalise, each once
    counts: bytes  # int32: how often each is in the output
    penalties: tuple[float, float, float]  # repetition, presence, frequency
    min_p: float
    temperature: float


class Constraints(msgspec.Struct):
    rows: list[Constraint] = []
    masked: list[int] = []  # rows
    masks: bytes = b""  # for each of those, whole int32 words: a bit for each token that is allowed, the lowest first


class Chunk(msgspec.Struct, gc=False):
    """Consecutive tokens of one sequence. A token is sampled after the last of them."""

    tokens: Sequence[int]
    start: int  # the position of tokens[0]
    blocks: Sequence[int]  # the sequence's cache blocks, in order; valid only until `launch` returns
    seat: int  # below max_running, and the sequence's own while it runs: an index for state kept on the device
    sampling: Sampling
    targets: Sequence[int] = ()  # to be scored: the tokens that follow tokens[0], tokens[1] and so on
    constrained: bool = False  # If any chunk is, the batch is sampled only once `constrain` is called.
    guesses: Sequence[int] = ()  # may follow a lone token: each is kept if it is what is sampled in its place
    forced: int = -1  # if not negative, so many guesses are kept, whatever is sampled
    keep: int = -1  # if not negative, the slot that gets the seat's recurrent state, before the batch runs
    resume: int = -1  # and the slot that the seat then gets its state from


Batch = list[Chunk]
"""Chunks of one token come first."""


class Verified(msgspec.Struct, gc=False):
    guesses: int
    accepted: list[tuple[int, Logprobs | None]]


class Sampled(msgspec.Struct):
    tokens: list[int]  # one for each chunk, which follows the guesses that it kept
    logprobs: dict[int, Logprobs]  # by index of chunk
    target_logprobs: dict[int, list[Logprobs]]
    verified: dict[int, Verified] = {}  # of the chunks with guesses


class Executor(Protocol):
    overlaps: bool
    """Whether `launch` returns before the work is done, so that it pays to launch one batch ahead."""

    def launch(self, batch: Batch) -> Callable[[], Sampled]:
        """Start the batch, after all earlier ones. The result waits for it. At most two steps may be outstanding."""

    def constrain(self, constraints: Constraints) -> None:
        """Sample the last batch, which has constrained chunks. Its forward pass need not have ended."""
