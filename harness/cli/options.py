"""The flags that several commands share. Those that set a suite's keys are made from harness.suite.spec."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.suite.spec import ENGINES, FLAGS, RESULTS, Suite, flag_name

Command = Callable[..., None]
DEFAULT_OUT = Path("results")


def option(panel: str, metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False, **more)


Out = Annotated[Path, option(RESULTS, "DIR", "Where results go. Default: results.")]
Threshold = Annotated[
    float, typer.Option(metavar="PERCENT", min=0, max=1000, help="The least change that counts as a regression.")
]
_SETTING = "An engine setting. Given twice, a key becomes an axis of the grid."
_ENGINE_OPTIONS = {
    "engine": option(ENGINES, "A,B|all", "Default: all that can run here; for serve, llmeng."),
    "url": option(ENGINES, "[NAME=]URL", "Measure a running server. Repeatable."),
    "command": option(ENGINES, "'... {port} ...'", "Start and measure any OpenAI-style server."),
    "label": option(ENGINES, "NAME", "The name in the results, where one engine is given."),
    "settings": option(ENGINES, "[ENGINE.]KEY=VALUE", _SETTING, "--set"),
}
ALL_FLAGS = (*_ENGINE_OPTIONS, *FLAGS)


def with_flags(keys: Iterable[str]) -> Callable[[Command], Command]:
    """Gives a command these flags, which it takes as `**flags` and hands to `suite_from`."""

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters = [*own[:1], *map(_parameter, keys), *(each.replace(kind=each.KEYWORD_ONLY) for each in own[1:])]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _parameter(key: str) -> inspect.Parameter:
    flag = FLAGS.get(key)
    declared = option(flag.panel, flag.metavar, flag.help, flag_name(key)) if flag else _ENGINE_OPTIONS[key]
    kind: Any = bool if flag and not flag.metavar else list[str] | None
    default = False if kind is bool else None
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, declared])


def suite_from(flags: dict[str, Any], file: str | None = None) -> Suite:
    """The suite in `file`, if one is named, with the flags laid over it."""
    from harness.suite.file import read_suite
    from harness.suite.flags import apply_flags, engine_entries, labelled, split
    from harness.suite.validate import is_list

    given = {key: values for key, values in flags.items() if values}
    keys: dict[str, Any] = {
        key: False if values is True else split(values, key) if is_list(Suite, key) else values[-1]
        for key, values in given.items()
        if key in FLAGS
    }
    if entries := engine_entries(*(given.get(key, []) for key in ("engine", "url", "command"))):
        keys["engines"] = entries
    if labels := given.get("label"):
        keys["engines"] = [labelled(entries, labels[-1])]
    return apply_flags(Suite() if file is None else read_suite(file), keys, given.get("settings", []))
