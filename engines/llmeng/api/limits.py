"""The most that one request may ask for, so that none stalls the others. Each is checked before the work it bounds."""

MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_PARTS = 200_000  # strings, lists and objects
MAX_BODY_VALUES = 2_500_000  # with numbers, which are cheaper
MAX_MESSAGES = 10_000
MAX_EVENT_LOGPROBS = 2**18  # of a prompt that is echoed in a stream: its tokens, times their alternatives
MAX_TOOLS = 128
MAX_SCHEMA_CHARACTERS = 2**17
MAX_GRAMMAR_CHARACTERS = 2**25  # over all choices, as each takes its own copy to the step loop
MAX_BIASES = 1024
MAX_CHOICES = 2048
MAX_PROMPT_TOKENS = 2**21  # over all choices; an echoed token counts once for each alternative


def has_too_many_parts(body: bytes) -> bool:
    """Without parsing the JSON, which would take an object for each part."""
    if len(body) <= MAX_BODY_PARTS:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = unescaped.count(b'"') // 2
    if strings > MAX_BODY_PARTS:
        return True
    structure = b"".join(unescaped.split(b'"')[::2])
    parts = strings + structure.count(b"[") + structure.count(b"{")
    return parts > MAX_BODY_PARTS or structure.count(b",") >= MAX_BODY_VALUES
