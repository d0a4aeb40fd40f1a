"""The settings `headers` and `body`: how they are written, and how several values of one of them combine."""

import itertools
import json
import re
from typing import Any

from engines.headers import VARIABLE
from engines.spec import EngineError

Fields = dict[str, Any]

FIELDS = ("headers", "body")
MOST_POINTS = 10_000
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING = ("host", "connection", "content-length", "transfer-encoding", "accept-encoding", "expect", "upgrade")
_HOW = {
    "headers": "The setting headers takes NAME=VALUE, as in headers='api-key=${MY_KEY}', or a mapping",
    "body": "The setting body takes KEY=JSON, as in body=top_k=20 or body='service_tier=\"flex\"', or a mapping",
}


def request_fields(key: str, value: Any) -> Fields:
    """One value of either setting, as a mapping. No error repeats a value, which may be a secret."""
    try:
        if isinstance(value, str):
            name, equals, text = value.partition("=")
            if value.startswith("{") or not equals:
                value = json.loads(value)
            else:
                value = {name.strip(): json.loads(text) if key == "body" else text}
        if not isinstance(value, dict) or not all(name and isinstance(name, str) for name in value):
            raise ValueError
        json.dumps(value, allow_nan=False, ensure_ascii=False, default=str if key == "headers" else None).encode()
    except (ValueError, TypeError, RecursionError):
        raise EngineError(f"{_HOW[key]}.") from None
    return {name: _header(name, item) for name, item in value.items()} if key == "headers" else value


def _header(name: str, value: Any) -> str:
    if not _HEADER_NAME.fullmatch(name) or value is None or isinstance(value, list | dict):
        raise EngineError(f"{_HOW['headers']}. A name has no spaces or colons, and a value is one text.")
    if name.lower() in _FRAMING:
        raise EngineError(f"The header {name} is the HTTP client's own, and cannot be set. Leave it out.")
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    if not (text.isascii() and text.isprintable()):
        raise EngineError(f"The header {name} holds characters that HTTP cannot carry. Use printable ASCII.")
    if "${" in VARIABLE.sub("", text):
        raise EngineError(f"The header {name} has an unfinished variable. Write it as ${{NAME}}.")
    return text


def points(key: str, value: Any) -> list[Fields]:
    """The axis that a value or a list of them makes. Those with other names add up, and the rest are alternatives."""
    given = [request_fields(key, each) for each in (value if isinstance(value, list) else [value])]
    by_names: dict[frozenset[str], list[Fields]] = {}
    for each in given:
        by_names.setdefault(frozenset(_name(key, name) for name in each), []).append(each)
    if not given or not all(by_names) or sum(map(len, by_names)) > len(frozenset().union(*by_names)):
        return given
    return _combined(key, list(by_names.values()))


def laid_over(lower: Fields, upper: Fields) -> Fields:
    """Two layers of settings. The upper one's values win, but its `headers` and `body` replace only their own names."""
    both = {
        key: _combined(key, [points(key, lower[key]), points(key, upper[key])])
        for key in FIELDS
        if key in lower and key in upper
    }
    return lower | upper | both


def _combined(key: str, axes: list[list[Fields]]) -> list[Fields]:
    grid = list(itertools.islice(itertools.product(*axes), MOST_POINTS + 1))
    if len(grid) > MOST_POINTS:
        raise EngineError(f"The values of {key} make a grid of over {MOST_POINTS:,} cells. List fewer.")
    merged = (
        dict({_name(key, name): (name, each[name]) for each in point for name in each}.values()) for point in grid
    )
    return list({repr(point): point for point in merged}.values())


def _name(key: str, name: str) -> str:
    return name.lower() if key == "headers" else name
