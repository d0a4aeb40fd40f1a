from unittest.mock import Mock

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engines.llmeng.api.text import Detokenizer, StopStrings, bytes_of, encode_within


def pieces(tokenizer, prompt, tokens, skip_special=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special)
    return [detokenizer.add(token, last=at == len(tokens)) for at, token in enumerate(tokens, 1)]


def test_only_the_start_of_a_text_that_is_far_too_long_is_tokenized(byte_tokenizer):
    watched = Mock(wraps=byte_tokenizer)
    assert encode_within(watched, "a" * 10**6, 100, add_special=False) is None
    assert sum(len(call.args[0][0]) for call in watched.encode_batch_fast.call_args_list) < 10**4


def test_a_text_of_long_tokens_fits_however_many_characters_it_has():
    tokenizer = Tokenizer(models.WordLevel({"a" * 99: 0, "?": 1}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    assert encode_within(tokenizer, ("a" * 99 + " ") * 100, 100, add_special=False) == [0] * 100


def test_a_character_comes_with_its_last_byte(byte_tokenizer):
    tokens = byte_tokenizer.encode("a😀<end>é").ids
    assert pieces(byte_tokenizer, tokens[:3], tokens) == ["a", "", "", "", "😀", "", "", "é"]
    assert "".join(pieces(byte_tokenizer, [], tokens, skip_special=False)) == "a😀<end>é"
    assert pieces(byte_tokenizer, [], tokens[:3]) == ["a", "", "\N{REPLACEMENT CHARACTER}"]


def test_the_bytes_of_its_tokens_make_up_a_text(byte_tokenizer):
    pieces = {"▁a": 0, "▁": 1, "a": 2, "\N{REPLACEMENT CHARACTER}": 3} | {f"<0x{n:02X}>": 4 + n for n in range(256)}
    with_fallback = Tokenizer(models.BPE(pieces, [("▁", "a")], byte_fallback=True))
    with_fallback.pre_tokenizer = pre_tokenizers.Metaspace()
    with_fallback.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    text = " a 😀\N{REPLACEMENT CHARACTER}" + "".join(map(chr, range(256)))
    for tokenizer in (byte_tokenizer, with_fallback):
        assert b"".join(bytes_of(tokenizer, token) for token in tokenizer.encode(text).ids) == text.encode()


def test_a_leading_space_survives_the_prompt_and_a_special_token():
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "s": 2}, unk_token="s"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    assert pieces(tokenizer, [0], [1, 2, 3, 0]) == [" two", "s", "", " one"]
    assert pieces(tokenizer, [], [1, 0]) == ["two", " one"]


@pytest.mark.parametrize("size", [1, 2, 3, 50])
@pytest.mark.parametrize(("text", "expected", "stopped"), [("a EN ENEND b", "a EN EN", True), ("a EN", "a EN", False)])
def test_stop_strings_however_the_text_is_cut(size, text, expected, stopped):
    stops, sent = StopStrings(["END", "zz"]), ""
    for at in range(0, len(text), size):
        piece, found = stops.add(text[at : at + size], armed=True, last=at + size >= len(text))
        sent += piece
        if found:
            break
    assert (sent, found) == (expected, stopped)


def test_a_stop_string_before_min_tokens_does_not_count_later():
    stops = StopStrings(["aa"])
    assert stops.add("aa", armed=False, last=False) == ("a", False)
    assert stops.add("b", armed=True, last=False) == ("ab", False)
