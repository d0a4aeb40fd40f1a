"""Estimates the tokens in a log from samples of its text, since tokenizing 100 MB would take a minute."""

import itertools
from collections.abc import Callable, Sequence

from workloads.sources.prompt_tokens import BYTES_PER_TOKEN
from workloads.tokenizer.tokens import load_tokenizer

SAMPLED_BYTES = 1 << 20  # of a whole log
SLICE_BYTES = 256
FEWEST_SLICES = 4  # a text with a smaller share of the sample takes the rate of the whole log


def tokens_per_byte(tokenizer: str | None, sizes: Sequence[int], text_of: Callable[[int], bytes]) -> list[float]:
    """For each of several texts of these sizes. It is exact if they are no larger than the sample together."""
    if tokenizer is None:
        return [1 / BYTES_PER_TOKEN] * len(sizes)
    stride = SLICE_BYTES * sum(sizes) // SAMPLED_BYTES
    is_whole = stride <= SLICE_BYTES
    samples: list[list[bytes]] = []
    for number, before in enumerate(itertools.accumulate(sizes[:-1], initial=0)):
        if is_whole:
            samples.append([text_of(number)])
        else:
            starts = range(-before % stride, sizes[number], stride)
            text = text_of(number) if starts else b""
            samples.append([text[start : start + SLICE_BYTES] for start in starts])
    slices = [each.decode(errors="ignore") for sample in samples for each in sample]
    counts = iter(map(len, load_tokenizer(tokenizer).encode_batch_fast(slices, add_special_tokens=False)))
    totals = [(sum(itertools.islice(counts, len(sample))), sum(map(len, sample))) for sample in samples]
    overall = sum(tokens for tokens, _ in totals) / max(sum(size for _, size in totals), 1)
    least = 1 if is_whole else FEWEST_SLICES * SLICE_BYTES
    return [tokens / size if size >= least else overall for tokens, size in totals]
