"""The adapters, built in or from plug-ins, and the checks of settings that hold for all of them."""

import importlib
import logging
from dataclasses import replace
from functools import cache, partial
from typing import Any

import msgspec

from engines import settings
from engines.adapters import BUILT_IN, overrides
from engines.adapters.command import ADAPTER as COMMAND
from engines.redact import redact_settings
from engines.spec import (
    Adapter,
    Engine,
    EngineError,
    Launch,
    Refusal,
    Setting,
    Site,
)

ENTRY_POINTS = "harness.engines"
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}


@cache
def built_in() -> dict[str, Adapter]:
    modules = (importlib.import_module(f"engines.adapters.{name}") for name in BUILT_IN)
    return {module.ADAPTER.name: _with_common_rules(module.ADAPTER) for module in modules}


@cache
def adapters() -> dict[str, Adapter]:
    from importlib.metadata import entry_points

    found = dict(built_in())
    for point in entry_points(group=ENTRY_POINTS):
        try:
            adapter = point.load()
            if not isinstance(adapter, Adapter):
                raise TypeError("it is not an engines.spec.Adapter")
            if adapter.name in (*found, "url", "command", "all"):
                raise ValueError(f"the name {adapter.name} is taken")
        except Exception as error:  # one broken plug-in must not stop runs of the other engines
            logging.getLogger(__name__).warning("Skipping the engine plug-in %s: %s", point.value, error)
        else:
            plugin = f"{point.dist.name} {point.dist.version}" if point.dist else point.value
            found[adapter.name] = _with_common_rules(replace(adapter, plugin=plugin))
    return found


def adapter_for(engine: Engine) -> Adapter:
    if engine.name == COMMAND.name:
        return _with_common_rules(COMMAND)
    adapter = built_in().get(engine.name) or adapters().get(engine.name)
    if adapter is None:
        raise EngineError(f"There is no engine {engine.name!r}. The engines are: {', '.join(adapters())}.")
    return adapter


def plugin_of(engine: Engine) -> str | None:
    """The name and version of the distribution that its adapter came from; None unless that is a plug-in."""
    return None if engine.name in (*built_in(), "url", COMMAND.name) else adapter_for(engine).plugin


def _with_common_rules(adapter: Adapter) -> Adapter:
    return replace(adapter, launch=partial(_launch, adapter))


def _launch(adapter: Adapter, engine: Engine, site: Site) -> Launch:
    """What holds for every adapter: checked settings, none dropped in silence, `args`, `env` and no telemetry."""
    values = typed_settings(engine, adapter)
    if not adapter.generic and engine.api not in (None, "completions", "chat", *adapter.apis):
        raise Refusal(engine.label, f"does not serve the {engine.api} API", "Leave it out, or choose another --api.")
    if engine.images and not (adapter.generic or adapter.takes_images):
        raise Refusal(engine.label, "takes no images", "Name the other engines with --engine, or choose other data.")
    launch = adapter.launch(msgspec.structs.replace(engine, settings=values), site)
    for key, value in values.items():
        if key in settings.COMMON and value not in (launch.effective.get(key), settings.COMMON[key].neutral):
            remedy = f"Leave it out, or set it for other engines only, as in --set ENGINE.{key}=..."
            raise Refusal(engine.label, f"cannot honour {key}={str(value).lower()}", remedy)
    if not adapter.generic:
        overrides.check(engine, values, launch.effective)
    return replace(
        launch,
        commands=tuple((*command, *values.get("args", ())) for command in launch.commands),
        env={**NO_TELEMETRY, **launch.env, **values.get("env", {})},
        effective=redact_settings(launch.effective),
    )


def typed_settings(engine: Engine, adapter: Adapter) -> dict[str, Any]:
    """The user's settings, each converted to its type. Raises for one that this engine does not have."""
    known = {**settings.COMMON, **settings.PASSED, **adapter.settings}
    if adapter.dialect.flush or adapter.generic:
        known["flush_cache"] = settings.OF_A_URL["flush_cache"]
    for key in engine.settings.keys() - known.keys():
        if key == "flush_cache":
            raise Refusal(engine.label, "has no route that empties its prefix cache", "Use --restart cell instead.")
        if key in settings.OF_A_URL:
            raise Refusal(
                engine.label, f"has no setting {key}", f"It is for --url and --command: use --set NAME.{key}=..."
            )
        if owners := [name for name, other in adapters().items() if key in other.settings]:
            raise Refusal(
                engine.label, f"has no setting {key}", f"It is {owners[0]}'s: use --set {owners[0]}.{key}=..."
            )
    return {key: settings.convert(key, value, settings.lookup(key, known)) for key, value in engine.settings.items()}


def _all_settings() -> dict[str, Setting]:
    own = {name: setting for adapter in adapters().values() for name, setting in adapter.settings.items()}
    return own | settings.COMMON | settings.PASSED | settings.OF_A_URL | settings.KEY


def setting_names() -> list[str]:
    return list(_all_settings())


def parse_setting(key: str, text: str) -> Any:
    return settings.convert(key, text, settings.lookup(key, _all_settings()))
