"""What a whole reply must fit, in llguidance's Lark syntax: reasoning perhaps, then JSON, or calls in its place."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import Tokenizer

from engines.llmeng.api import calls, reasoning
from engines.llmeng.api.limits import MAX_SCHEMA_CHARACTERS

TAGS = (reasoning.OPEN, reasoning.CLOSE, calls.OPEN, calls.CLOSE)
# With free white space, a weak model can write nothing else.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Text that a schema fixes is otherwise forced in the tokenizer's own tokens, and JSON may hold no special one.
NO_FORCING = '%llguidance {"no_forcing": true}'


def cause_of(error: str) -> str:
    """From llguidance's message, without its excerpt of a grammar that the user has never seen."""
    if error.startswith("NoExtensionBias"):
        return "no JSON fits it"
    cause = re.split(r"\n +\d+ \| |\n<state>", error, maxsplit=1)[0]
    return re.sub(r"\Aat \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)


def special_texts(tokenizer: Tokenizer) -> list[str]:
    """Of the tokens that llguidance takes for special, as JSON writes them."""
    added = tokenizer.get_added_tokens_decoder().values()
    return [json.dumps(each.content)[1:-1] for each in added if each.special or re.fullmatch("<.*>", each.content)]


def reply_grammar(
    schema: dict[str, Any],
    stage: reasoning.Stage = "content",
    *,
    or_calls: bool = False,
    tags: Mapping[int, str] | None = None,
    special: Iterable[str] = (),
) -> str:
    """Raises ValueError for a schema that is too long.

    `tags` are those that have a token of their own, and `special` is from `special_texts`.
    """
    if len(text := json.dumps(schema | {"x-guidance": JSON_STYLE})) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"it may have at most {MAX_SCHEMA_CHARACTERS:,} characters")
    tokens = {tag: f"<[{token}]>" for token, tag in (tags or {}).items()}

    def opening(tag: str) -> str:
        return tokens.get(tag, f'"{tag}"')

    def up_to(name: str, tag: str) -> str:
        """Text that the tag ends. Where that has a token, the text may not spell it, since readers would stop there."""
        if tag not in tokens:
            return f'{name}[lazy]: /(?s:.*)/ "{tag}"'
        spelled = tag.replace("/", r"\/")
        return f"{name}: {name.upper()}? {tokens[tag]}\n{name.upper()}: /(?s:.+)/ & ~/(?s:.*){spelled}(?s:.*)/"

    first = {"undecided": f"({opening(reasoning.OPEN)} thought GAP?)?", "reasoning": "thought GAP?", "content": ""}
    answer = f"(answer | ({opening(calls.OPEN)} call GAP?)+)" if or_calls else "answer"
    rules = [up_to("thought", reasoning.CLOSE), up_to("call", calls.CLOSE), r"GAP: /\n{1,2}/"]
    options = [NO_FORCING] if any(each in text for each in special) else []
    return "\n".join([*options, f"start: {first[stage]} {answer}", *rules, f"answer: %json {text}"])
