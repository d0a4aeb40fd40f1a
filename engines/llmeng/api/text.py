"""Between text and token ids."""

import re
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer

from engines.llmeng.settings import StartError

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
LONGEST_CHARACTER = 4  # in bytes, and so in tokens
USUAL_TOKEN = 6  # characters; most text has fewer
CUT_SLACK = 256  # tokens that cutting a text short may add to its start

# A byte-level vocabulary writes a visible byte as itself, and the others, in order, as the characters from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = dict(enumerate(sorted(set(range(256)) - set(_VISIBLE)), 256)) | {byte: byte for byte in _VISIBLE}


def load_tokenizer(folder: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise StartError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode_within(tokenizer: Tokenizer, text: str, most: int, *, add_special: bool) -> list[int] | None:
    """None if the text's start alone has more than `most` tokens. Tokenizing takes over 100 bytes a character."""
    size = USUAL_TOKEN * (most + CUT_SLACK)
    while True:
        # Unlike encode, the batch call releases the GIL.
        (encoded,) = tokenizer.encode_batch_fast([text[:size]], add_special_tokens=add_special)
        if size >= len(text):
            return list(encoded.ids)
        if len(encoded) > most + CUT_SLACK:
            return None
        size *= 2


@cache
def bytes_of(tokenizer: Tokenizer, token: int) -> bytes:
    """What a token adds in the middle of a text, which may be a part of a character."""
    alone: str = tokenizer.decode([token], skip_special_tokens=False)
    if INCOMPLETE not in alone:  # Some decoders drop the first token's leading space.
        twice: str = tokenizer.decode([token, token], skip_special_tokens=False)
        return twice[len(alone) :].encode()
    if INCOMPLETE in (name := str(tokenizer.id_to_token(token))):
        return alone.encode()
    fallback = re.fullmatch("<0x(..)>", name)
    return bytes.fromhex(fallback[1]) if fallback else bytes(_BYTES[ord(each)] for each in name)


class Detokenizer:
    """Gives each token's text as it arrives, holding back a character until all its bytes have come.

    A token's text can depend on the one before (a leading space, say), so each is decoded behind the last piece.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special: bool) -> None:
        self._decode = tokenizer.decode
        self._skip_special = skip_special
        self._held: list[int] = []
        self._context = prompt[-LONGEST_CHARACTER:]
        self._context_text: str = self._decode(self._context, skip_special)
        if self._context_text.endswith(INCOMPLETE):
            self._context, self._context_text = [], ""

    def add(self, token: int | None, *, last: bool) -> str:
        if token is not None:
            self._held.append(token)
        text: str = self._decode(self._context + self._held, self._skip_special)
        if text.endswith(INCOMPLETE) and not last and len(self._held) < 8 * LONGEST_CHARACTER:
            return ""
        alone: str = self._decode(self._held, self._skip_special)
        piece = text[len(self._context_text) :] if text.startswith(self._context_text) else alone
        if piece:
            self._context, self._context_text = self._held, alone
        self._held = []
        return piece


def pieces_of(tokenizer: Tokenizer, tokens: list[int], skip_special: bool) -> list[str]:
    """The text of each token."""
    detokenizer = Detokenizer(tokenizer, [], skip_special)
    return [detokenizer.add(token, last=at == len(tokens)) for at, token in enumerate(tokens, 1)]


class StopStrings:
    """Passes text on until a stop string appears, holding back any tail that could be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops))
        self._held = ""

    def add(self, piece: str, *, armed: bool, last: bool) -> tuple[str, bool]:
        """The text that is safe to send, and whether a stop string ended it. Only one completed by `piece` counts."""
        text = self._held + piece
        found = (text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops)
        if armed and (starts := [start for start in found if start >= 0]):
            return text[: min(starts)], True
        tails = () if last else range(max(0, len(text) - self._longest + 1), len(text))
        safe = next((at for at in tails if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe], False
