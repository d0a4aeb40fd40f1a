"""What an engine's container is to be, worked out without a daemon."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from engines.catalog import NO_TELEMETRY
from engines.deployment import LOOPBACK, Member, local_site, member_at, without_secrets
from engines.launchers import loopback
from engines.redact import MASK, redact_url
from engines.redact_allowlist import is_credential
from engines.spec import Adapter, Engine, EngineError

SCRATCH = "/tmp/engine-harness"
HUB_CACHE = "/hub"
_HUB_VARIABLES = ("HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET")

# What the images' own entrypoints would have done: NVIDIA's sets up library paths, and llama.cpp's runs in /app,
# beside its libraries.
_PRELUDE = (
    "PATH=$PATH:/app; [ -x /app/llama-server ] && export LD_LIBRARY_PATH=/app${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}; "
    'setup=/opt/nvidia/nvidia_entrypoint.sh; [ -x $setup ] || setup=; exec $setup "$@"'
)


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    read_only: bool = True


@dataclass(frozen=True, kw_only=True)
class Plan:
    image: str
    member: Member
    command: tuple[str, ...]
    env: Mapping[str, str]
    mounts: tuple[Mount, ...]
    gpu_ids: tuple[int, ...]
    published: bool  # on loopback, from a network of its own; otherwise it shares the host's and binds loopback itself
    confined: bool = False  # on the host's network, its other ports must be kept on loopback too


def image_of(engine: Engine, adapter: Adapter) -> str | None:
    image: str | None = engine.settings.get("image") or adapter.image
    return image


def version_in(image: str, adapter: Adapter) -> str:
    """The release whose flags the image is assumed to take: the one in its tag, or else the pinned one."""
    tagged = re.search(r":v?(\d+\.\d+(?:\.\d+)?)[^/]*$", image.partition("@")[0])
    version = tagged[1] if tagged and image != adapter.image and not adapter.in_tree else adapter.version
    return f"{version}+cpu" if "cpu" in image else version


def plan_container(engine: Engine, adapter: Adapter, image: str, port: int, *, published: bool = True) -> Plan:
    from huggingface_hub import constants

    confined = not published and loopback.applies_to(adapter)
    if confined and adapter.listens_everywhere:
        raise EngineError(f"{engine.label} cannot share the host's network: {loopback.EVERYWHERE}. {loopback.REMEDY}")
    site = local_site(engine, adapter, None, port, SCRATCH)
    site = replace(site, host="0.0.0.0" if published else LOOPBACK, version=version_in(image, adapter))
    member = member_at(site, engine, adapter)
    local_model = [site.model] if not adapter.generic and Path(site.model).is_absolute() else []
    mounts = [mount for path in dict.fromkeys([*local_model, *member.launch.reads]) for mount in _mounts_of(Path(path))]
    return Plan(
        image=image,
        member=member,
        command=_one_command(member.launch.commands),
        env=_environment(engine, adapter) | dict(member.launch.env),
        mounts=(Mount(str(Path(constants.HF_HUB_CACHE).absolute()), HUB_CACHE, read_only=False), *mounts),
        gpu_ids=engine.gpu_ids if engine.device == "cuda" else (),
        published=published,
        confined=confined,
    )


def with_entrypoint(command: Sequence[str], entrypoint: Sequence[str]) -> list[str]:
    """Our command replaces the image's entrypoint, except NVIDIA's, which sets library paths and then runs it."""
    return [*entrypoint, *command] if entrypoint and entrypoint[0].endswith("/nvidia_entrypoint.sh") else [*command]


def in_image(command: Sequence[str], *, merge_output: bool = False) -> list[str]:
    """For a runtime that skips the image's entrypoint."""
    return ["sh", "-c", _PRELUDE + (" 2>&1" if merge_output else ""), "sh", *command]


def docker_command(plan: Plan) -> str:
    """The same container as a `docker run` command, without secrets, limits or labels."""
    words = ["docker", "run", "--rm", "--init"]
    port = plan.member.port
    words += ["--publish", f"{LOOPBACK}:{port}:{port}"] if plan.published else ["--network", "host"]
    words += ["--gpus", f'"device={",".join(map(str, plan.gpu_ids))}"'] if plan.gpu_ids else []
    for mount in plan.mounts:
        words += ["--volume", f"{mount.source}:{mount.target}{':ro' if mount.read_only else ''}"]
    shown = without_secrets(plan.member)
    for name, value in {**plan.env, **shown.env}.items():
        if NO_TELEMETRY.get(name) != value:
            words += ["--env", name if value == MASK or is_credential(name) else f"{name}={redact_url(value)}"]
    program, *arguments = _one_command(shown.commands)
    return shlex.join([*words, "--entrypoint", program, plan.image, *arguments])


def _one_command(commands: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """An engine's processes share a container, which ends with the first of them to end."""
    if len(commands) == 1:
        return tuple(commands[0])
    return ("bash", "-c", " & ".join([*map(shlex.join, commands), "wait -n"]))


def _mounts_of(path: Path) -> list[Mount]:
    """A link would dangle in the container, so a folder that holds any (as the hub's cache does) goes file by file."""
    entries = sorted(path.rglob("*")) if path.is_dir() else []
    if not any(entry.is_symlink() for entry in entries):
        return [Mount(str(path.resolve()), str(path))]
    leaves = [entry for entry in entries if entry.is_file() or (entry.is_symlink() and entry.exists())]
    return [Mount(str(leaf.resolve()), str(leaf)) for leaf in leaves]


def _environment(engine: Engine, adapter: Adapter) -> dict[str, str]:
    from huggingface_hub import get_token

    env = {"PYTHONUNBUFFERED": "1", "HF_HUB_CACHE": HUB_CACHE}
    env |= {name: os.environ[name] for name in _HUB_VARIABLES if name in os.environ}
    if token := get_token():
        env["HF_TOKEN"] = token
    if engine.device == "cuda":
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    else:
        env["NVIDIA_VISIBLE_DEVICES"] = "void"  # CUDA images ask for all, and get them where NVIDIA's is the runtime
    if adapter.key_env and (key := os.environ.get(engine.api_key_env or "", "").strip()):
        env[adapter.key_env] = key
    return env
