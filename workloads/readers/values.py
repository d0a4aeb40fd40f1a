"""Reads a cell's value as people and spreadsheets spell it. An ambiguous number is refused."""

import json
import math
import re
from typing import Any

from workloads.errors import RowError

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019_\s])\d{3}(\1\d{3})*")


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return len(value := value.strip()) < 5 and value.lower() in MISSING
    return value is None or (isinstance(value, float) and math.isnan(value))


def token_count(value: Any) -> int | None:
    """A whole number, or None for an empty cell."""
    if type(value) is int:
        return value
    if type(value) is str and value.isdecimal() and len(value) < 19:
        return int(value)
    if is_missing(value):
        return None
    text = str(value).strip()[:40]
    if re.fullmatch(r"\d{1,3}\.000", text):
        raise RowError(f"{text} may mean {text[:-4]} or {text.replace('.', '')}. Write counts as plain digits.")
    try:
        number = float(re.sub(r"\D", "", text)) if GROUPED.fullmatch(text) else decimal_number(text)
    except ValueError:
        number = math.nan
    if not number.is_integer():
        raise RowError(f"{text!r} is not a whole number of tokens.")
    return int(number)


def decimal_number(text: str) -> float:
    """A number with a decimal point or comma, and perhaps another mark between its thousands."""
    if (grouped := GROUPED.match(text)) and re.fullmatch(r"([.,]\d+)?", rest := text[grouped.end() :]):
        if not rest and not grouped[2] and grouped[1] in ",.":
            if grouped[1] == ".":
                return float(text)
            raise RowError(f"the comma in {text} may mark thousands or decimals. Write 1234 or 1.234.")
        if rest[:1] != grouped[1]:
            return float(re.sub(r"\D", "", grouped[0]) + rest.replace(",", "."))
    return float(text.replace(",", "."))


def non_negative(value: Any, name: str) -> float:
    try:
        number = decimal_number(str(value).strip())
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise RowError(f"{name} must be a number of 0 or more, not {str(value)[:40]!r}.")
    return number


def nested_json(cell: str) -> Any:
    """The list that a table's cell spells as JSON, or else the cell."""
    try:
        return json.loads(cell) if cell.lstrip().startswith("[") else cell
    except (ValueError, RecursionError):
        return cell
