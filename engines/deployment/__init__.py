"""A deployment's member. `layout` says which there are, `routers` what can stand in front, and `choice` which does."""

import math
import shlex
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from engines.catalog import NO_TELEMETRY
from engines.redact import MASK, Masker, hidden_values
from engines.redact_allowlist import is_credential
from engines.settings import GPU_FACTORS, PASSED, convert, draft_folder
from engines.spec import Adapter, Engine, Installation, Launch, Site

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Member:
    """One server, with its own port, metrics and prefix cache. It may take several processes."""

    engine: Engine  # with its role and its own GPUs
    launch: Launch
    port: int

    @property
    def gpus(self) -> int:
        """How many its settings ask for."""
        effective = self.launch.effective
        return int(effective.get("gpus", math.prod(effective.get(key, 1) for key in GPU_FACTORS)))


def member_at(site: Site, engine: Engine, adapter: Adapter) -> Member:
    launch = adapter.launch(engine, site)
    if (draft := draft_folder(engine)) and draft not in launch.reads:
        launch = replace(launch, reads=(*launch.reads, draft))
    return Member(engine=engine, launch=launch, port=site.port)


def local_site(
    engine: Engine, adapter: Adapter, found: Installation | None = None, port: int = 8000, scratch: str = "SCRATCH"
) -> Site:
    """This machine as a site. Without an installation, the pinned version is assumed."""
    path = Path(engine.model).expanduser()
    model = str(path.absolute()) if engine.model and path.exists() else engine.model
    site = Site(host=LOOPBACK, port=port, scratch=scratch, model=model, version=adapter.version)
    return replace(site, version=found.version, bin=found.bin, python=found.python) if found else site


def shell_command(member: Member) -> str:
    """Its launch as a user would type it, without secrets."""
    launch = without_secrets(member)
    shown = {name: value for name, value in launch.env.items() if NO_TELEMETRY.get(name) != value}
    variables = "".join(f"{name}={shlex.quote(value)} " for name, value in shown.items())
    return " & ".join(variables + shlex.join(command) for command in launch.commands)


def without_secrets(member: Member) -> Launch:
    """For display. What the user gave is hidden unless it is harmless, and an adapter's word only if it is a secret."""
    engine, launch, port = member.engine, member.launch, str(member.port)
    masker = Masker(engine.model)
    own = None if engine.command else engine.settings
    hidden = set(hidden_values(None, own or {}, masker.model))

    def command(words: tuple[str, ...]) -> tuple[str, ...]:
        if own is None:
            shown = masker.words([word.replace(port, "{port}") for word in words], program=True)
            return tuple(word.replace("{port}", port) for word in shown)
        start = len(words) - len(convert("args", own.get("args", []), PASSED["args"]))
        adapters = (
            MASK if word in hidden or (flag[:2] == "--" != word[:2] and is_credential(flag)) else word
            for flag, word in pairwise(("", *words[:start]))
        )
        return (*adapters, *masker.words(words[start:]))

    def variable(name: str, value: str) -> str:
        given = own is None or name in convert("env", own.get("env", {}), PASSED["env"])
        return masker.value(name, value) if given or value in hidden or is_credential(name) else value

    env = {name: variable(name, value) for name, value in launch.env.items()}
    return replace(launch, commands=tuple(map(command, launch.commands)), env=env)
