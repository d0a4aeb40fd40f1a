"""Guesses that what followed the sequence's last few tokens, when they last occurred, will follow again."""

from array import array

from engines.llmeng.speculation.proposer import Proposal, Wanted

NGRAM_SIZES = (4, 3, 2)


class Ngrams:
    needs_tokens = True

    def propose(self, wanted: list[Wanted]) -> Proposal:
        return Proposal.known([continuation(sequence.tokens, count) for _, sequence, count in wanted])


def continuation(tokens: "array[int]", count: int) -> list[int]:
    text, width = tokens.tobytes(), tokens.itemsize
    for size in NGRAM_SIZES:
        tail, end = text[-size * width :], len(text) - width
        while (at := text.rfind(tail, 0, end)) >= 0:
            if at % width == 0:
                following = tokens[at // width + size :][:count].tolist()
                return (following * count)[:count]  # If it reaches the end, the text is in a loop.
            end = at + len(tail) - 1
    return []
