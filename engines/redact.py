"""Keeps secrets out of whatever is shown or stored.

A command, `args` and `env` are read as names and values, and a value is shown only if it is known to be harmless.
The values that this hides are then searched for in free text, such as an engine's log or an error.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

from engines.headers import VARIABLE
from engines.redact_allowlist import is_credential, is_harmless, words_of

MASK = "***"
_SHORTEST = 4  # a shorter value is masked where it is given, but not searched for: it would match ordinary text
_DISTINCT = 8  # a shorter one is found only as a whole word

# Settings of the harness that servers report under the same name.
_OWN_TEXT = ("served_name", "speculative", "kv_cache", "all_reduce", "router", "router_program", "kv_transfer")
_OPERATORS = ("&&", "||", "|", ";", "&")
_FLAG = re.compile(r"--[a-z][a-zA-Z0-9]{0,23}([-_.][a-z0-9]{1,24})*|-[a-zA-Z]{1,3}|-O\d")
_TAKES_A_MODEL = re.compile(r"serve|api_server|(.*/)?trtllm-serve")
_SETS = re.compile(r"([A-Z_][A-Z0-9_]*|[a-z_][a-z0-9_.]*)=([^=].*)", re.DOTALL)
_API_VERSION = r"api-version=([\d-]{10}(-preview)?|preview|latest|v\d)(?![\w%-])"
_URL_SECRETS = re.compile(rf"(?<=://)\S+(?=@)|(?<=[?&])(?!{_API_VERSION})(?P<name>[\w.%\[\]-]+=)(?P<value>[^\s&'\"]+)")
_AROUND_A_KEY = re.compile(r"((bearer|basic|token|api-key) )?", re.IGNORECASE)
_NAMED_IN_TEXT = re.compile(r"""(?<![\w-])(--[\w-]+ +|[\w-]+=|[\w-]+["']: *|Bearer )(?=("[^"]*"|'[^']*'|[^\s,'"]+))""")
_NAMES_A_VARIABLE = re.compile(r"([\w-]+=(Bearer )?)?\$\{\w+\}")  # which is no secret
_known: set[str] = set()


class Masker:
    """Masks what a user gave, and collects the values that it hides."""

    def __init__(self, model: str = "") -> None:
        self.model = model
        self.hidden: list[str] = []

    def settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """An engine's settings. An adapter has declared what its own are for, so their text is shown."""
        return {key: self._setting(str(key), value) for key, value in settings.items()}

    def reported(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that a server reports, which nobody has declared."""
        return {key: item if key in _OWN_TEXT else self._nested(key, item, True) for key, item in settings.items()}

    def command(self, text: str) -> str:
        """A command in shell quoting. With nothing to hide, it stays as it was written."""
        try:
            words = shlex.split(text)
        except ValueError:
            return self._hide(text)
        shown = self.words(words, program=True)
        return text if shown == words else shlex.join(shown)

    def invocation(self, line: str) -> str:
        """The harness's own command line, in which --command, --build, --set and --url may hold secrets."""
        try:
            words = shlex.split(line)
        except ValueError:
            return redact(line)
        self.model = next((word for flag, word in pairwise(words) if flag == "--model"), "")
        options: dict[str, Callable[[str], str]] = {
            "--command": self.command,
            "--build": self.command,
            "--set": self._assignment,
            "--url": redact_url,
        }
        shown = []
        for before, word in pairwise(("", *words)):
            flag, equals, value = word.partition("=")
            if before in options:
                shown.append(options[before](word))
            else:
                shown.append(f"{flag}={options[flag](value)}" if equals and flag in options else word)
        return line if shown == words else shlex.join(shown)

    def words(self, words: Sequence[str], *, program: bool = False) -> list[str]:
        """A command's words. With `program`, the first that sets no variable is the program."""
        shown, flag = [], ""  # the flag that the next word is a value of
        echoes, piped = False, any(re.search(r"\||>(?!&2)", word) for word in words)
        for word in words:
            echoes = word == "echo" and not piped if program else echoes
            name, equals, value = word.partition("=")
            if equals and (name.isidentifier() if program else flag in ("", "-e", "--env") and _SETS.fullmatch(word)):
                shown.append(f"{name}={self.value(name, value)}")
                flag = ""
            elif _FLAG.fullmatch(name) and (name.startswith("--") or not is_credential(flag)):
                shown.append(f"{name}={self.value(name, value)}" if equals else word)
                flag, program = "" if equals else name, False
            elif word in _OPERATORS or (program and not equals and not word.startswith("-")):
                shown.append(word)
                flag, program = "", word in (*_OPERATORS, "env", "exec")
            elif echoes:  # written for the log, so it is masked here but not searched for there
                shown.append(MASK)
            elif flag in ("-c", "-lc") and {"sh", "bash"} & {each.rpartition("/")[2] for each in shown[-3:]}:
                shown.append(self.command(word))
                flag = ""
            else:
                shown.append(self.value("model" if shown and _TAKES_A_MODEL.fullmatch(shown[-1]) else flag, word))
                flag = flag if is_credential(flag) or flag.endswith(("sizes", "-bs")) else ""  # these take several
            if word.endswith(";"):
                flag, echoes = "", False
        return shown

    def value(self, name: str, value: str) -> str:
        if value in (MASK, self.model) or is_harmless(name, value):
            return value
        if value.startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                shown = self._nested(name, parsed := json.loads(value))
                return value if shown == parsed else json.dumps(shown)
        return self._hide(value)

    def _assignment(self, assignment: str) -> str:
        """A value of --set, read as `settings.convert` reads it."""
        name, _, text = assignment.partition("=")
        key, count = name.strip().rpartition(".")[2], len(self.hidden)
        try:
            if key in ("headers", "body") and not text.startswith("{"):
                field, value = text.split("=", 1)
                masked = self._setting(key, {field: json.loads(value) if key == "body" else value})[field]
                shown = f"{field}={json.dumps(masked) if key == 'body' else masked}"
            elif key not in ("args", "env", "headers", "body"):
                shown = self._setting(key, int(text) if text.isdecimal() else text)
            elif text.startswith(("[", "{")):
                shown = json.dumps(self._setting(key, json.loads(text)))
            elif key == "args":
                shown = shlex.join(self.words(shlex.split(text)))
            else:
                pairs = shlex.split(text) if re.search(r"\s[A-Za-z_]\w*=", text) else [text]
                variables = self._setting(key, dict(pair.split("=", 1) for pair in pairs))
                shown = " ".join(f"{variable}={value}" for variable, value in variables.items())
        except ValueError:
            shown = self._hide(text)
        return f"{name}={shown}" if len(self.hidden) > count else assignment

    def _setting(self, key: str, value: Any) -> Any:
        if key == "args" and isinstance(value, list | tuple):
            words = self.words([str(item) for item in value])
            return [item if word == str(item) else word for item, word in zip(value, words, strict=True)]
        if key == "headers" and isinstance(value, Mapping):
            return {name: self._header(name, str(text)) for name, text in value.items()}
        if key == "env" and isinstance(value, list | tuple):  # of NAME=VALUE
            return self.words([str(item) for item in value])
        if isinstance(value, str) and key not in ("args", "env") and (key == "api_key_env" or not is_credential(key)):
            return value if redact_url(value) == value else self._hide(value)
        return self._nested(key, value, typed=key != "env")

    def _header(self, name: str, value: str) -> str:
        """A variable's name is no secret."""
        names_variables = VARIABLE.search(value) and _AROUND_A_KEY.fullmatch(VARIABLE.sub("", value))
        return value if names_variables else self.value(name, value)

    def _nested(self, name: str, value: Any, typed: bool = False) -> Any:
        """`typed`: a program has declared which values are numbers, so those are no passphrases."""
        if isinstance(value, Mapping):
            inherited = name if is_credential(name) else ""
            return {key: self._nested(inherited or str(key), item, typed) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._nested(name, item, typed) for item in value]
        if value is None or (typed and isinstance(value, int | float) and not is_credential(name)):
            return value
        shown = self.value(name, str(value))
        return value if shown == str(value) else shown

    def _hide(self, value: str) -> str:
        self.hidden.append(value)
        return MASK


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return Masker().settings(settings)


def redact_command(text: str, model: str = "") -> str:
    return Masker(model).command(text)


def hidden_values(command: str | None, settings: Mapping[str, Any], model: str = "") -> list[str]:
    masker = Masker(model)
    masker.command(command or "")
    masker.settings(settings)
    return masker.hidden


def redact_reported(reported: Mapping[str, Any]) -> dict[str, Any]:
    """What a server says of itself. It may echo a hidden value under a name that looks harmless."""
    shown: dict[str, Any] = scrub(Masker().reported(reported), pattern_of(secrets()))
    return shown


def redact_answer(text: str) -> str:
    """A model's text, which will be compared with other engines'. A short secret may be an ordinary word in it."""
    return pattern_of(value for value in secrets() if len(value) >= _DISTINCT).sub(MASK, text)


def redact_invocation(line: str) -> str:
    return Masker().invocation(line)


def redact_url(text: str) -> str:
    return _URL_SECRETS.sub(lambda match: (match["name"] or "") + MASK, text)


def hidden_in_url(url: str) -> list[str]:
    """The values of its query that are masked, as written and as a server would decode them."""
    values = [match["value"] for match in _URL_SECRETS.finditer(url) if match["value"]]
    return list(dict.fromkeys(spelling for value in values for spelling in (value, unquote(value))))


def remember(values: Iterable[str]) -> None:
    """From now on, this process searches for these values in free text."""
    _known.update(spellings(values))


def spellings(values: Iterable[str]) -> set[str]:
    """The values as a program may print them: escaped, or only a part, such as a URL's password."""
    found = set()
    for value in values:
        found |= {value, json.dumps(value)[1:-1], repr(value)[1:-1], value.replace("'", "'\"'\"'")}
        found |= set(re.findall(r"(?<==)[^&\s]+", value)) | set(re.findall(r"^\w+://[^:]*:(.+)@", value))
        found |= {part for part in value.split() if len(part) >= _DISTINCT}
    return {value for value in found if len(value) >= _SHORTEST}


def secrets(env: Mapping[str, str] = os.environ) -> list[str]:
    """The remembered values, and those of an environment's credentials."""
    named = (value for name, value in env.items() if name != "PWD" and len(value) >= _DISTINCT and is_credential(name))
    return list({*_known, *named})


def pattern_of(values: Iterable[str]) -> re.Pattern[str]:
    """Finds any of the values."""
    parts = (
        re.escape(value) if len(value) >= _DISTINCT else rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])"
        for value in sorted(values, key=len, reverse=True)
    )
    return re.compile("|".join(parts) or "(?!)")


def scrub(value: Any, pattern: re.Pattern[str]) -> Any:
    """Plain data without whatever the pattern finds in its values."""
    if isinstance(value, Mapping):
        return {key: scrub(item, pattern) for key, item in value.items()}
    if isinstance(value, list):
        return [scrub(item, pattern) for item in value]
    if isinstance(value, str):
        return pattern.sub(MASK, value)
    return MASK if pattern.fullmatch(str(value)) else value


def redact(text: str) -> str:
    """Free text without this process's secrets, nor a value that the text itself calls a credential."""
    named = (
        match[2].strip("'\"")
        for match in _NAMED_IN_TEXT.finditer(text)
        if (match[1] == "Bearer " or is_credential("".join(words_of(match[1])[-1:]))) and len(match[2]) >= _DISTINCT
    )
    named = (value for value in named if not _NAMES_A_VARIABLE.fullmatch(value))
    return redact_url(pattern_of({*secrets(), *named}).sub(MASK, text))
