"""Numbers and users' text, made fit for a terminal or for Markdown."""

import html
import re
from collections.abc import Iterable, Sequence

MISSING = "-"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float | None) -> str:
    """Three significant digits, or all of the whole part."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def places_beside_1(*bounds: float) -> int:
    """Two decimal places, or as many as show on which side of 1 each bound lies."""
    return next((n for n in range(2, 9) if all(each == 1 or round(each, n) != 1 for each in bounds)), 9)


def spelled_interval(low: float | None, high: float | None, between: str = " to ") -> str:
    """A ratio's interval, or nothing. One that holds 1 is never rounded so that it seems to begin or end there."""
    if low is None or high is None:
        return ""
    places = places_beside_1(low, high) if low < 1 - 1e-6 and high > 1 + 1e-6 else 2
    return f"{low:.{places}f}{between}{high:.{places}f}"


def printable(text: str) -> str:
    """Text on one line, without the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def escape_markdown(text: str) -> str:
    """Text that stays text in a table cell on GitHub: no markup, HTML, images or mentions."""
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return html.escape(escaped, quote=False).replace("@", "@&#8203;")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(escape_markdown, line))} |" for line in lines)
