"""Turns plain data, from a file, the flags or a script, into a Suite, and says which value is wrong."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from msgspec import inspect

from engines.catalog import setting_names
from harness.errors import InputError
from harness.suite.sampling import parse_sampling
from harness.suite.spec import MAX_LIST, Entry, LoadSpec, Suite
from workloads.definition import Definition
from workloads.errors import WorkloadError
from workloads.parse import NAMED_SHAPES, parse_data

Key = tuple[str | int, ...]
Locate = Callable[[Key], str]
"""Names the place of a value for an error message."""

_NOUNS: dict[type[inspect.Type], str] = {
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.BoolType: "true or false",
    inspect.StrType: "some text",
    inspect.DictType: "a mapping",
}
_TAG = re.compile(r"[^\W_][\w.+=:@-]{0,63}")  # never a flag or a path of several parts, and no shell needs it quoted
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def to_suite(tree: Mapping[str, Any], locate: Locate, find_file: Callable[[str], str] = str) -> Suite:
    """A single value may stand for a list, and a name for an engine or a load."""

    def build(kind: type[Any], given: Mapping[str, Any], at: Key) -> Any:
        fields = {}
        for key, value in given.items():
            if key not in (known := kind.__struct_fields__):
                hint = nearest(key, known) or f" The keys here are: {', '.join(known)}."
                raise InputError(f"{locate((*at, key))}: unknown key {key!r}.{hint}")
            if value is not None:
                fields[key] = field(kind, key, value, (*at, key))
        return kind(**fields)

    def field(kind: type[Any], key: str, value: Any, at: Key) -> Any:
        if key == "sampling":
            try:
                return parse_sampling(value)
            except ValueError as error:
                raise InputError(f"{locate(at)}: {error}") from None
        if not is_list(kind, key):
            return checked(kind, key, value, lambda: locate(at))
        items = list(value) if isinstance(value, list | tuple) else [value]
        if len(items) > MAX_LIST:
            raise InputError(f"{locate(at)}: {key} lists {len(items):,} values, and the limit is {MAX_LIST:,}.")
        if key == "data":
            return definitions(items, at, locate, find_file)
        if key == "gpus" and [str(item).lower() for item in items] in (["none"], [""]):
            return []
        return [item_of(kind, key, item, (*at, index)) for index, item in enumerate(items)]

    def item_of(kind: type[Any], key: str, item: Any, at: Key) -> Any:
        if key in ("engines", "loads"):
            inner, short = (Entry, "engine") if key == "engines" else (LoadSpec, "rate_type")
            return build(inner, item if isinstance(item, Mapping) else {short: item}, at)
        return checked(kind, key, item, lambda: locate(at))

    suite: Suite = build(Suite, tree, ())
    for index, entry in enumerate(suite.engines):
        if sum(way is not None for way in (entry.engine, entry.url, entry.command)) != 1:
            raise InputError(f"{locate(('engines', index))}: give exactly one of 'engine', 'url' and 'command'.")
    for key, load in loads_in(suite):
        if load.requests is not None and load.duration is not None:
            raise InputError(f"{locate((*key, 'duration'))}: give a number of requests or a duration, not both.")
    if suite.tag is not None and not _TAG.fullmatch(suite.tag):
        raise InputError(
            f"{locate(('tag',))}: tag cannot be {suite.tag!r}. "
            "Give up to 64 letters, digits and _ . + - = : @, starting with a letter or a digit."
        )
    check_setting_names(suite, locate)
    return with_shared_key(suite)


def with_shared_key(suite: Suite) -> Suite:
    """The setting api_key_env, given for all servers at once, is --api-key-env and keeps its rules."""
    for settings in (suite.settings, *(entry.settings for entry in suite.engines)):
        if not isinstance(name := settings.get("api_key_env", "unset"), str) or not name:
            raise InputError("The setting api_key_env takes the name of one variable for each server.")
    settings = dict(suite.settings)
    return msgspec.structs.replace(suite, api_key_env=settings.pop("api_key_env", suite.api_key_env), settings=settings)


def checked(kind: type[Any], key: str, value: Any, place: Callable[[], str]) -> Any:
    """A key's value, or one item of its list, as its declared type."""
    listed = is_list(kind, key)
    try:
        converted = getattr(msgspec.convert({key: [value] if listed else value}, kind, strict=False), key)
    except msgspec.ValidationError:
        shown = "that" if key in ("command", "url", "settings", "space") else repr(value)  # those may hold secrets
        raise InputError(f"{place()}: {key} cannot be {shown}.{_expected(_TYPES[kind][key], value)}") from None
    return converted[0] if listed else converted


def is_list(kind: type[Any], key: str) -> bool:
    return isinstance(_TYPES[kind][key][0], inspect.ListType)


def _types(kind: type[Any]) -> dict[str, list[inspect.Type]]:
    info = inspect.type_info(kind)
    assert isinstance(info, inspect.StructType)
    return {field.name: _alternatives(field.type) for field in info.fields}


def _alternatives(declared: inspect.Type) -> list[inspect.Type]:
    types = declared.types if isinstance(declared, inspect.UnionType) else (declared,)
    return [each for each in types if not isinstance(each, inspect.NoneType)]


def _expected(types: list[inspect.Type], value: Any) -> str:
    if isinstance(types[0], inspect.ListType):
        types = _alternatives(types[0].item_type)
    if choices := [str(name) for each in types if isinstance(each, inspect.LiteralType) for name in each.values]:
        return f"{nearest(str(value), choices)} Use: {', '.join(choices)}."
    limits = ((word, getattr(types[0], name, None)) for name, word in _BOUNDS.items())
    bounds = " and ".join(f"{word} {limit:,}" for word, limit in limits if limit is not None)
    return f" Give {_NOUNS[type(types[0])]}{bounds and f', {bounds}'}."


def loads_in(suite: Suite) -> list[tuple[Key, LoadSpec]]:
    return [((), suite), *((("loads", index), load) for index, load in enumerate(suite.loads))]


def definitions(data: Iterable[Any], at: Key, locate: Locate, find_file: Callable[[str], str]) -> list[Definition]:
    parsed = []
    for index, item in enumerate(data):
        try:
            parsed += [parse_data(written, find_file) for written in (NAMED_SHAPES if item == "all" else [item])]
        except WorkloadError as error:
            raise InputError(f"{locate((*at, index))}: {error}") from None
    return parsed


def check_setting_names(suite: Suite, locate: Locate) -> None:
    places: list[tuple[Key, dict[str, Any]]] = [(("settings",), suite.settings)]
    places += [(("engines", index, "settings"), entry.settings) for index, entry in enumerate(suite.engines)]
    known = setting_names()
    for at, settings in places:
        for key in settings:
            if key not in known:
                raise InputError(f"{locate((*at, key))}: unknown setting {key!r}.{nearest(key, known)}")


def nearest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower().replace("-", "_"), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


_TYPES = {kind: _types(kind) for kind in (Suite, LoadSpec, Entry)}
