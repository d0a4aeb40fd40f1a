"""Which of an engine's settings trade accuracy for speed."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

_UNQUANTIZED = re.compile(r"|auto|none|false|half|b?(f|fp|float)(16|32)?", re.IGNORECASE)
_QUANTIZED_GGUF = re.compile(r"(?<![a-z])([it]?q\d|mxfp4)", re.IGNORECASE)


def quantization_settings(settings: Mapping[str, Any]) -> list[str]:
    """The settings, as KEY=VALUE, that keep weights or cache in under 16 bits. A GGUF file is judged by its name."""
    found = [
        f"{key}={settings[key]}"
        for key in ("quantization", "kv_cache")
        if not _UNQUANTIZED.fullmatch(str(settings.get(key) or ""))
    ]
    gguf = PurePath(str(settings.get("gguf", ""))).name
    return [*found, f"gguf={gguf}"] if _QUANTIZED_GGUF.search(gguf) else found


def float_bits(dtype: object) -> int | None:
    """The width of a dtype such as "bfloat16" or "half". None for "auto", and for anything else that does not say."""
    name = str(dtype).lower().removeprefix("torch.")
    if re.fullmatch(r"half|b?(f|fp|float)16", name):
        return 16
    return 32 if re.fullmatch(r"float|(f|fp|float)32", name) else None


def speculates(settings: Mapping[str, Any]) -> bool:
    return settings.get("speculative") not in (None, "none")
