"""What a whole reply must fit, in llguidance's Lark syntax: reasoning perhaps, then JSON, or calls in its place."""

import json
import re
from collections.abc import Mapping
from typing import Any

from engines.llmeng.api import calls, reasoning
from engines.llmeng.api.limits import MAX_SCHEMA_CHARACTERS

TAGS = (reasoning.OPEN, reasoning.CLOSE, calls.OPEN, calls.CLOSE)
# With free white space, a weak model can write nothing else.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def cause_of(error: str) -> str:
    """From llguidance's message, without its excerpt of a grammar that the user has never seen."""
    if error.startswith("NoExtensionBias"):
        return "no JSON fits it"
    cause = re.split(r"\n +\d+ \| |\n<state>", error, maxsplit=1)[0]
    return re.sub(r"\Aat \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)


def reply_grammar(
    schema: dict[str, Any],
    stage: reasoning.Stage = "content",
    *,
    or_calls: bool = False,
    tags: Mapping[int, str] | None = None,
) -> str:
    """`tags` are those that have a token of their own. Raises ValueError for a schema that is too long."""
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
    return "\n".join([f"start: {first[stage]} {answer}", *rules, f"answer: %json {text}"])
