"""The marker that makes a pass over a user's file new to a prefix cache: a line of four words before each prompt.

A cache can only serve a prompt from its start, so nothing after an unseen marker is ever served from an earlier pass.
"""

import re
from functools import lru_cache

from workloads.distribution import hash64
from workloads.errors import WorkloadError
from workloads.sources.messages import ChatFields
from workloads.tokenizer.template import Messages, chat_template
from workloads.tokenizer.tokens import encode, load_tokenizer

# Common enough to be one token each in a model's tokenizer, so that all markers are equally long, even where we do
# not have that tokenizer.
WORDS = re.findall(
    r"\w+",
    "area back ball band bank base block board book box card case city class color data day door end face field file "
    "form game group hand head home house key land level life light line link list map mark name net note page part "
    "path place plan point port room set side sign site size space state step table time town unit water work",
)
MARKER_WORDS = 4
JOINT_TOKENS = 3  # the prompt's own start may be split differently after a line break
HEAD_CHARACTERS = 48


def marker(key: str) -> str:
    number = hash64(key)
    return " ".join(WORDS[number // len(WORDS) ** place % len(WORDS)] for place in range(MARKER_WORDS)) + "\n"


@lru_cache
def marker_room(tokenizer: str | None) -> int:
    """The tokens of context to keep free for a marker."""
    if tokenizer is None:
        return MARKER_WORDS + 1 + JOINT_TOKENS
    return max(len(_encode(tokenizer, " ".join([word] * MARKER_WORDS) + "\n")) for word in WORDS) + JOINT_TOKENS


def marked_ids(tokenizer: str, mark: str, text: str, ids: list[int]) -> list[int]:
    """The tokens of `mark + text`, given those of `text`. Only its start is encoded again, as this runs under load."""
    head = text[:HEAD_CHARACTERS]
    plain, marked = _encode(tokenizer, head), _encode(tokenizer, mark + head)
    ends = enumerate(zip(reversed(plain), reversed(marked), strict=False))
    kept = next((count for count, (one, other) in ends if one != other), min(len(plain), len(marked)))
    changed = len(plain) - kept
    if kept < 2 or ids[: changed + 1] != plain[: changed + 1]:  # the marker's effect may reach past the head
        return encode(load_tokenizer(tokenizer), mark + text)
    return marked[:-kept] + ids[changed:]


def marked_messages(mark: str, messages: Messages) -> Messages:
    """The first message takes the marker, whatever its role: a message of its own would change what templates add."""
    return [{**messages[0], "content": mark + (messages[0]["content"] or "")}, *messages[1:]]


def marked_fields(tokenizer: str | None, mark: str, first_role: str, fields: ChatFields) -> ChatFields:
    """Where the template puts the tools before the first message, the first tool's description takes the marker too."""
    if not (mark and tokenizer and "tools" in fields and _tools_come_first(tokenizer, first_role == "system")):
        return fields
    first, *others = fields["tools"]
    function = first["function"] | {"description": f"{mark}{first['function'].get('description') or ''}"}
    return fields | {"tools": [first | {"function": function}, *others]}


@lru_cache
def _tools_come_first(tokenizer: str, has_system: bool) -> bool:
    messages = [{"role": role, "content": f"the {role}'s words"} for role in ("system", "user")[not has_system :]]
    function = {"name": "the_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
    render = chat_template(tokenizer)
    try:
        text = render(messages, [{"type": "function", "function": function}]) if render else ""
    except WorkloadError:
        return False
    return 0 <= text.find("the_tool") < text.find(messages[0]["content"])


def added_to_messages(tokenizer: str, mark: str, messages: Messages) -> int:
    """How many tokens the marker adds to a request, once the chat template has trimmed and joined its messages."""
    render = chat_template(tokenizer) or (lambda heads: str(heads[0]["content"]))
    heads = [{**message, "content": _head(message["content"])} for message in messages]
    return len(_encode(tokenizer, render(marked_messages(mark, heads)))) - len(_encode(tokenizer, render(heads)))


def _head(text: str) -> str:
    return text[: len(text) - len(text.lstrip()) + HEAD_CHARACTERS]


@lru_cache(maxsize=4096)
def _encode(tokenizer: str, text: str) -> list[int]:
    return encode(load_tokenizer(tokenizer), text)
