"""Parses a `--data` value, or a suite's mapping, into a Definition."""

import difflib
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import msgspec

from workloads.definition import (
    MAX_BATCH,
    MAX_IMAGES,
    MAX_PIXELS,
    MAX_TOKENS,
    MAX_TURNS,
    BatchData,
    Definition,
    FileData,
    Part,
    SyntheticData,
)
from workloads.distribution import Distribution
from workloads.errors import WorkloadError

Written = str | dict[str, Any]

MAX_PARTS = 100
SHAPE = re.compile(r"in_out_(\d+)_(\d+)")
OPTION = re.compile(r":(?=[\w.-]+=)")
_OF_A_WHOLE = ("models", "name")  # after the last part of a mix, these are options of the mix
NAMED_SHAPES = (
    "in_out_128_1024",
    "in_out_256_2048",
    "in_out_512_512",
    "in_out_512_4096",
    "in_out_1024_128",
    "in_out_1024_1024",
    "in_out_2048_256",
    "in_out_2048_2048",
    "in_out_4096_512",
)


def parse_data(written: Written, find_file: Callable[[str], str] = str) -> Definition:
    """Checks every option, and reads no file. `find_file` gives the path to use for each file's name."""
    written = _map_files(written, find_file)
    options, name = _without(_as_mapping(written), "name", "models"), _name(written)
    try:
        models = _models(_as_mapping(written).get("models"))
        parts, weights = _mix(options) if "mix" in options else ((_part(options),), None)
    except ValueError as error:
        raise WorkloadError(f"Data {name}: {error}") from None
    as_json = msgspec.json.encode(written, enc_hook=str).decode()
    return Definition(name=name, text=_as_text(written), written=as_json, parts=parts, weights=weights, models=models)


def split_data(text: str) -> list[str]:
    """The workloads in a --data value. Commas part them, except within the list of `models`."""
    parts: list[str] = []
    for piece in map(str.strip, text.split(",")):
        head = OPTION.split(piece)[0]
        is_workload = SHAPE.fullmatch(head) or head == "all" or "=" in head or _exists(head)
        if parts and OPTION.split(parts[-1])[-1].startswith("models=") and not is_workload:
            parts[-1] += f",{piece}"
        else:
            parts.append(piece)
    return parts


def _as_mapping(written: Any) -> dict[str, Any]:
    """The workload as a suite's mapping, with a shape's name replaced by its lengths."""
    if isinstance(written, str) and written.strip():
        return _from_text(written.strip())
    if not isinstance(written, dict):
        raise WorkloadError(f"Data must be a shape such as in_out_128_1024, a file or a mapping, not {written!r:.60}.")
    options = {str(key): value for key, value in written.items()}
    if isinstance(base := options.get("data"), str):
        return _as_mapping(base) | _without(options, "data")
    return options


def _name(written: Written) -> str:
    """The `name` option, or else the workload as one `--data` value without folders."""
    name = _as_mapping(written).get("name")
    return _as_text(_map_files(written, lambda file: Path(file).name)) if name in (None, "") else str(name)


def _as_text(written: Written) -> str:
    """The workload as one `--data` value."""
    options = _as_mapping(written)
    if isinstance(parts := options.get("mix"), list):
        mixed = ({"weight": 1} | _without(_as_mapping(part), "name", "mix") for part in parts[:MAX_PARTS])
        whole = "".join(f":{key}={_spell_option(key, options[key])}" for key in _OF_A_WHOLE if key in options)
        return ("+".join(map(_as_text, mixed)) or "mix") + whole
    words = []
    if isinstance(options.get("file"), str | Path):
        words, options = [str(options["file"])], _without(options, "file")
    elif SHAPE.fullmatch(shape := f"in_out_{_spell(options.get('input'))}_{_spell(options.get('output'))}"):
        words, options = [shape], _without(options, "input", "output")
    for key, value in sorted(options.items(), key=lambda option: option[0] == "weight"):
        inner = value.items() if isinstance(value, dict) else [(None, value)]
        words += [f"{key}{f'.{part}' if part else ''}={_spell_option(key, setting)}" for part, setting in inner]
    return ":".join(words) or "{}"


def _map_files(written: Written, change: Callable[[str], str]) -> Written:
    """The same workload with `change` applied to the name of each of its files."""

    def changed(part: Written) -> Written:
        options = _as_mapping(part)
        if not isinstance(file := options.get("file"), str | Path) or (new := change(str(file))) == str(file):
            return part
        return options | {"file": new}

    options = _as_mapping(written)
    if isinstance(parts := options.get("mix"), list):
        return written if (mixed := [changed(part) for part in parts]) == parts else options | {"mix": mixed}
    return changed(written)


def _from_text(text: str) -> dict[str, Any]:
    if not SHAPE.fullmatch(text) and _exists(text):
        return {"file": text}
    parts = re.sub(r"(:weight=[\d.e-]+)\+", "\\1\0", text).split("\0")
    if len(parts) > 1:
        *others, last = map(_from_text, parts)
        return {"mix": [*others, last]} | {key: last.pop(key) for key in _OF_A_WHOLE if key in last}
    head, *pairs = OPTION.split(text)
    options: dict[str, Any] = {}
    if shape := SHAPE.fullmatch(head):
        options = {"input": shape[1], "output": shape[2]}
    elif re.match(r"[\w.-]+=[^/]*$", head) and not _exists(head):
        pairs.insert(0, head)
    else:
        options = {"file": head}
    for pair in pairs:
        key, _, value = pair.partition("=")
        outer, dot, inner = key.replace("-", "_").partition(".")
        holder, name = (options.setdefault(outer, {}), inner) if dot else (options, outer)
        if not isinstance(holder, dict) or name in holder:
            raise WorkloadError(f"Data {text}: {outer} is given twice.")
        holder[name] = value
    return options


def _mix(options: dict[str, Any]) -> tuple[tuple[Part, ...], tuple[float, ...]]:
    _check_keys(options, ["mix"])
    if not isinstance(options["mix"], list) or not 1 <= len(options["mix"]) <= MAX_PARTS:
        raise ValueError(f"mix must list 1 to {MAX_PARTS} workloads.")
    parts = [_as_mapping(part) for part in options["mix"]]
    if any("mix" in part for part in parts):
        raise ValueError("a mix cannot hold another mix. List all the parts in one.")
    return (
        tuple(_part(_without(part, "weight", "name")) for part in parts),
        tuple(_number("weight", part.get("weight", 1), 1e-6, 1e9) for part in parts),
    )


def _part(options: dict[str, Any]) -> Part:
    if "weight" in options:
        raise ValueError("weight belongs to the parts of a mix, as in A:weight=3+B:weight=1.")
    if "models" in options:
        raise ValueError("models is for the whole mix. Give it once, after the last part.")
    if "file" in options:
        _check_keys(options, FileData.__struct_fields__)
        if not isinstance(options["file"], str | Path):
            raise ValueError("file must be one path.")
        settings = {key: _file_option(key, value) for key, value in _without(options, "file").items()}
        if settings.get("start", 0) >= settings.get("end", float("inf")):
            raise ValueError("end must come after start.")
        return FileData(str(options["file"]), **settings)
    if "input" in options and "output" not in options and options.keys() <= {*BatchData.__struct_fields__}:
        return BatchData(
            _distribution("input", options["input"], 1, MAX_TOKENS),
            _whole("batch", options.get("batch", 1), 1, MAX_BATCH),
            _whole("query", options["query"], 1, MAX_TOKENS) if "query" in options else None,
        )
    if "batch" in options and "output" in options:
        raise ValueError("batch is for embeddings and reranking, which have no output. Write input=128:batch=16.")
    _check_keys(options, SyntheticData.__struct_fields__, also=["file", "mix", *BatchData.__struct_fields__])
    if "input" not in options or "output" not in options:
        raise ValueError("give a file, a mix, or both input and output.")
    lengths = SyntheticData(
        _distribution("input", options["input"], 1, MAX_TOKENS),
        _distribution("output", options["output"], 1, MAX_TOKENS),
        _whole("prefix", options.get("prefix", 0), 0, MAX_TOKENS),
        _whole("groups", options.get("groups", 1), 1, 1_000_000),
        _distribution("turns", options.get("turns", 1), 1, MAX_TURNS),
        _distribution("think", options.get("think", 0), 0, 3600, whole=False),
        _whole("images", options.get("images", int("image_size" in options)), 0, MAX_IMAGES),
        _image_size(options.get("image_size", "512x512")),
    )
    if lengths.images * math.prod(lengths.image_size) > MAX_PIXELS:
        raise ValueError(f"the images of a request may have {MAX_PIXELS:,} pixels together. Ask for fewer or smaller.")
    if lengths.prefix >= lengths.input.min:
        raise ValueError(f"the prefix is a part of the input, so it must be below {lengths.input.min} tokens.")
    if lengths.groups > 1 and not lengths.prefix:
        raise ValueError("groups share a prefix. Give its length, as in prefix=256.")
    if lengths.think.max and lengths.turns.max == 1:
        raise ValueError("think is the pause between turns. Give turns too.")
    return lengths


def _image_size(value: Any) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"(\d+)(?: *[xX\u00d7] *(\d+))?", _spell(value))):
        raise ValueError(f"image_size must be a width and a height, as in 512x512, not {_spell(value)[:40]!r}.")
    width, height = (_whole("a side of image_size", side or sides[1], 16, 8192) for side in sides.groups())
    return width, height


def _models(value: Any) -> tuple[str, ...]:
    names = () if value is None else tuple(name.strip() for name in _spell_option("models", value).split(","))
    if not all(names) or isinstance(value, dict):
        raise ValueError("models lists served names, as in models=a,b,c.")
    return names


def _file_option(key: str, value: Any) -> Any:
    match key:
        case "rows" | "output" | "max_output" | "block_size" | "turns":
            return _whole(key, value, 1, {"turns": MAX_TURNS, "rows": 10**9}.get(key, MAX_TOKENS))
        case "batch":
            return _whole(key, value, 1, MAX_BATCH)
        case "start" | "end" | "max_think":
            return _number(key, value, 0, 1e9)
        case "think":
            return _distribution(key, value, 0, 3600, whole=False)
        case "time_unit":
            return _choice(key, value, ("s", "ms", "us", "ns", "days"))
        case "order":
            return _choice(key, value, ("spread", "file"))
        case "date_order":
            return _choice(key, value, ("dmy", "mdy", "ymd"))
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"{key} must be a column's name.")
    return str(value)


def _distribution(key: str, value: Any, least: int, most: int, whole: bool = True) -> Distribution:
    read = _whole if whole else _number
    if not isinstance(value, dict):
        ends = re.fullmatch(r"([\d.]+) *- *([\d.]+)", value) if isinstance(value, str) else None
        if not ends:
            return Distribution(fixed := read(key, value, least, most), fixed, whole=whole)
        value = {"min": ends[1], "max": ends[2]}
    _check_keys(value, ["min", "max", "distribution", "mean", "stdev"])
    if "min" not in value or "max" not in value:
        raise ValueError(f"{key} needs both a min and a max.")
    low, high = (read(f"{key}.{end}", value[end], least, most) for end in ("min", "max"))
    if low > high:
        raise ValueError(f"the min of {key} is above its max.")
    moments = [name for name in ("mean", "stdev") if name in value]
    usual = "normal" if moments else "uniform"
    distribution = _choice(f"{key}.distribution", value.get("distribution", usual), ("uniform", "normal", "lognormal"))
    if len(moments) != (0 if distribution == "uniform" else 2):
        raise ValueError(f"{key}: normal and lognormal need both a mean and a stdev, and uniform takes neither.")
    if distribution == "uniform":
        return Distribution(low, high, whole=whole)
    mean = _number(f"{key}.mean", value["mean"], max(low, 1e-6), high)
    return Distribution(low, high, distribution, mean, _number(f"{key}.stdev", value["stdev"], 1e-6, most), whole)


def _number(key: str, value: Any, least: float, most: float, kind: str = "number") -> float:
    try:
        number = float(_spell(value))
    except ValueError:
        number = float("nan")
    if not least <= number <= most or (kind != "number" and not number.is_integer()):
        raise ValueError(f"{key} must be a {kind} from {least:,.10g} to {most:,.10g}, not {_spell(value)[:40]!r}.")
    return number


def _whole(key: str, value: Any, least: float, most: float) -> int:
    return int(_number(key, value, least, most, "whole number"))


def _choice(key: str, value: Any, choices: tuple[str, ...]) -> str:
    if (choice := _spell(value).lower()) not in choices:
        raise ValueError(f"{key} must be one of {', '.join(choices)}, not {choice[:40]!r}.")
    return choice


def _check_keys(options: dict[str, Any], known: Collection[str], also: Collection[str] = ()) -> None:
    for key in options:
        if key not in known:
            near = difflib.get_close_matches(str(key), [*known, *also, *_OF_A_WHOLE], n=1)
            hint = f"Did you mean {near[0]!r}?" if near and near[0] != key else f"Known here: {', '.join(known)}."
            raise ValueError(f"unknown option {key!r}. {hint}")


def _spell(value: Any) -> str:
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else str(value)


def _spell_option(key: str, value: Any) -> str:
    return ",".join(map(_spell, value)) if key == "models" and isinstance(value, list) else _spell(value)


def _without(options: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in keys}


def _exists(text: str) -> bool:
    try:
        return FileData(text).path.is_file()
    except OSError:  # too long for a name
        return False
