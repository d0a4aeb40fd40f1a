"""Reads --sampling: the fields of a request that choose its tokens, the same for every engine."""

import json
import math
from collections.abc import Mapping
from typing import Any

# Each key's type and bounds.
KEYS: dict[str, tuple[type, float, float]] = {
    "temperature": (float, 0, 100),
    "top_p": (float, 1e-9, 1),
    "top_k": (int, 1, 10**9),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 1e-9, 100),
    "seed": (int, 0, 2**53),
}


def parse_sampling(given: Any) -> dict[str, Any]:
    """From `temperature=0.7,top_p=0.9` or a mapping. Raises ValueError. Plain greedy decoding gives no keys."""
    try:
        if isinstance(given, str):
            given = json.loads(given) if given.startswith("{") else [pair.split("=") for pair in given.split(",")]
        pairs = [(str(key).strip(), value) for key, value in (given.items() if isinstance(given, Mapping) else given)]
    except (ValueError, TypeError):
        raise ValueError("write it as temperature=0.7,top_p=0.9.") from None
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice.")
    sampling = {key: _value(key, value) for key, value in sorted(pairs)}
    return {} if sampling == {"temperature": 0} else sampling


def _value(key: str, value: Any) -> Any:
    if key not in KEYS:
        raise ValueError(f"it has no key {key!r}. Use: {', '.join(KEYS)}. Other fields go in the setting body.")
    kind, least, most = KEYS[key]
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not least <= number <= most or kind(number) != number:
        noun = "a whole number" if kind is int else "a number"
        raise ValueError(f"{key} must be {noun} from {least:g} to {most:g}, not {str(value)[:40]!r}.")
    return kind(number)
