"""Lays the command line's flags over a suite."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from engines.catalog import adapters, parse_setting
from engines.launchers.url import host_and_port
from engines.request_fields import FIELDS, laid_over
from harness.errors import InputError
from harness.suite.loads import RATE_TYPES_OF, load_specs
from harness.suite.spec import FLAGS, Entry, LoadSpec, Suite, flag_name
from harness.suite.validate import nearest, to_suite, with_shared_key
from workloads.parse import split_data


def apply_flags(suite: Suite, flags: Mapping[str, Any], settings: Sequence[str] = ()) -> Suite:
    """`flags` has a suite's keys; `settings` are the --set values."""
    given = to_suite(flags, lambda key: flag_name(str(key[0])))
    changes = {name: getattr(given, name) for name in flags}
    load_changes = {name: changes.pop(name) for name in LoadSpec.__struct_fields__ if name in changes}
    if "engines" in changes:
        changes["engines"] = [kept for entry in given.engines for kept in matching(suite.engines, entry)]
    if "models" in changes:
        changes["engines"] = for_models(changes.get("engines", suite.engines), given.models)
    if load_changes:
        changes |= structs.asdict(LoadSpec()) | {"loads": with_load_flags(suite, load_changes)}
    suite = structs.replace(suite, **changes)
    for key in flags:
        if key in FLAGS and (places := FLAGS[key].only_on) and suite.on not in places:
            where = " or ".join(places)
            raise InputError(f"{flag_name(key)} applies only with --on {where}, and not on {suite.on}. Leave it out.")
    return with_settings(suite, settings)


def split(values: Sequence[str], key: str = "") -> list[str]:
    """Repeated and comma-separated values as one list. A file may have a comma in its name."""
    cut = split_data if key == "data" else re.compile(",").split
    parts = ([value] if os.path.isfile(value) else cut(value) for value in values)  # noqa: PTH113
    return [part.strip() for each in parts for part in each]


def engine_entries(names: Sequence[str], urls: Sequence[str], commands: Sequence[str]) -> list[Any]:
    return [*split(names), *map(url_entry, urls), *({"command": command} for command in commands)]


def labelled(entries: Sequence[Any], label: str) -> dict[str, str]:
    if len(entries) != 1 or entries[0] == "all":
        raise InputError("--label names one engine. Give one --engine, --url or --command, or use a suite file.")
    return (entries[0] if isinstance(entries[0], dict) else {"engine": entries[0]}) | {"label": label}


def url_entry(text: str) -> dict[str, str]:
    named = re.fullmatch(r"([^=:/?]+)=(.+)", text)
    return {"label": named[1], "url": named[2]} if named else {"url": text}


def matching(entries: list[Entry], wanted: Entry) -> list[Entry]:
    """--engine picks from the suite's entries, so that they keep their settings."""
    own = [entry for entry in entries if wanted.engine and wanted.engine in (entry.engine, entry.label)]
    every = [
        structs.replace(entry, engine=wanted.engine) for entry in entries if wanted.engine and entry.engine == "all"
    ]
    return own or every or [wanted]


def for_models(entries: list[Entry], models: list[str]) -> list[Entry]:
    """An entry with models of its own keeps those that --model names. The first of its label takes the rest."""
    owners: dict[tuple[str, ...], dict[str | None, Entry]] = {}
    for entry in entries:
        for model in (*entry.models, None) if entry.models else ():
            owners.setdefault(tuple(names_of(entry)), {}).setdefault(model, entry)
    kept = []
    for entry in entries:
        owner = owners.get(tuple(names_of(entry)), {})
        mine = [model for model in models if entry is owner.get(model, owner.get(None))]
        if mine or not entry.models:
            kept.append(structs.replace(entry, models=mine))
    return kept


def with_load_flags(suite: Suite, changes: dict[str, Any]) -> list[LoadSpec]:
    if "requests" in changes or "duration" in changes:
        changes = {"requests": None, "duration": None} | changes
    if not suite.loads and not suite.rate_type and not any(getattr(suite, name) for name in RATE_TYPES_OF):
        own = {name: getattr(suite, name) for name in LoadSpec.__struct_fields__}
        return [LoadSpec(**own | changes)]
    loads = load_specs(suite)
    if wanted := changes.pop("rate_type", None):
        plain = load_specs(structs.replace(suite, loads=[], rate_type=wanted), strict=False)
        loads = [kept for new in plain for kept in loads_of_type(new, loads, suite)]
    for name, rate_types in RATE_TYPES_OF.items():
        if name in changes and not any(load.rate_type[0] in rate_types for load in loads):
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} applies to no load of this run. Add --rate-type {rate_types[0]}.")

    def applicable(load: LoadSpec) -> dict[str, Any]:
        kind = load.rate_type[0]
        return {name: value for name, value in changes.items() if kind in RATE_TYPES_OF.get(name, (kind,))}

    return [structs.replace(load, **applicable(load)) for load in loads]


def loads_of_type(new: LoadSpec, loads: list[LoadSpec], suite: Suite) -> list[LoadSpec]:
    """The suite's loads of the new one's type; or the new one, with what the suite says only in its loads."""
    if own := [old for old in loads if old.rate_type == new.rate_type]:
        return own
    new = structs.replace(new, data=list(dict.fromkeys(definition for old in loads for definition in old.data)))
    sizes = {(old.requests, old.duration) for old in loads}
    if len(sizes) == 1 and not (suite.requests or suite.duration):
        new = structs.replace(new, requests=loads[0].requests, duration=loads[0].duration)
    return [new]


def with_settings(suite: Suite, assignments: Sequence[str]) -> Suite:
    axes: dict[str, dict[str, list[Any]]] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        owner, _, key = name.strip().rpartition(".")
        if not equals or not key:
            raise InputError(
                f"--set {name!r} needs a setting and its value, as in --set eager=true or --set vllm.eager=true."
            )
        axes.setdefault(owner, {}).setdefault(key, []).append(parse_setting(key, text))
    scoped = {
        owner: {key: values[0] if len(values) == 1 else values for key, values in settings.items()}
        for owner, settings in axes.items()
    }
    shared = scoped.pop("", {})
    entries = suite.engines or [Entry(engine="all")]
    known = {name for entry in entries for name in names_of(entry)}
    if "all" in known:
        # An entry of its own gives an engine its settings, and takes its place among "all".
        entries = entries + [
            matching(entries, Entry(engine=owner))[0] for owner in scoped if owner in adapters() and owner not in known
        ]
        known |= set(adapters())
    for owner in scoped.keys() - known:
        raise InputError(f"--set names {owner!r}, which is not in this run.{nearest(owner, known)} Add it to --engine.")

    def settings_of(entry: Entry) -> dict[str, Any]:
        settings = {key: value for key, value in entry.settings.items() if key not in shared or key in FIELDS}
        settings = laid_over(settings, {key: shared[key] for key in FIELDS if key in shared and key in settings})
        for name in names_of(entry):
            settings = laid_over(settings, scoped.get(name, {}))
        return settings

    engines = [structs.replace(entry, settings=settings_of(entry)) for entry in entries]
    return with_shared_key(structs.replace(suite, engines=engines, settings=laid_over(suite.settings, shared)))


def names_of(entry: Entry) -> list[str]:
    label = entry.label or host_and_port(entry.url)
    return [entry.name, *([label] if label else [])]
