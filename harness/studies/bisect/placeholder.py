"""Fills {checkout} with a path, which stays one word whatever characters it has."""

import re
import shlex
from itertools import pairwise
from pathlib import Path
from typing import Any

PLACEHOLDER = "{checkout}"
_QUOTED_OR_BARE = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\{checkout\}""", re.DOTALL)
_SHELLS = {"sh", "bash", "dash", "zsh"}


def fill_script(script: str, path: str) -> str:
    """For text that a shell reads. The user may have put the placeholder in quotes, or not."""

    def filled(match: re.Match[str]) -> str:
        quote = match[0][0] if match[0][0] in "'\"" else ""
        return match[0].replace(PLACEHOLDER, f"{quote}{shlex.quote(path)}{quote}")

    return script.replace(PLACEHOLDER, path) if shlex.quote(path) == path else _QUOTED_OR_BARE.sub(filled, script)


def fill_command(command: str, path: str) -> str:
    """For a --command, which is split into words, of which one may be a shell's script."""
    words, in_shell = [], False
    for before, word in pairwise(("", *shlex.split(command))):
        in_shell |= Path(before).name in _SHELLS
        is_script = in_shell and re.fullmatch(r"-[a-z]*c", before)
        words.append(fill_script(word, path) if is_script else word.replace(PLACEHOLDER, path))
    return shlex.join(words)


def fill_setting(value: Any, path: str) -> Any:
    if isinstance(value, dict):
        return {key: fill_setting(item, path) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [fill_setting(item, path) for item in value]
    return value.replace(PLACEHOLDER, path) if isinstance(value, str) else value
