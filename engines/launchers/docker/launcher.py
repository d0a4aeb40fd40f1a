"""Runs an engine in a container."""

import io
import resource
import secrets
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from engines import redact
from engines.deployment import LOOPBACK
from engines.launchers import loopback
from engines.launchers.docker import reaper
from engines.launchers.docker.container import (
    SCRATCH,
    Plan,
    docker_command,
    image_of,
    plan_container,
    version_in,
    with_entrypoint,
)
from engines.launchers.docker.daemon import DockerUnavailable, connect, pull_if_missing, require_built
from engines.launchers.docker.running import RunningContainer, append_to_log
from engines.launchers.managed import ManagedLauncher
from engines.launchers.resources import gpu_memory_returned, reserved_port
from engines.spec import Adapter, Availability, Engine, EngineError, Installation

_CUDA_ONLY_IMAGES = ("vllm/vllm-openai:", "lmsysorg/sglang:", "engine-harness-threaded:")
_REMEDIES = {
    "could not select device driver": "Install the NVIDIA Container Toolkit, and restart Docker.",
    "address already in use": "Stop what listens there, or choose another port.",
    "port is already allocated": "Stop the container that has it, or choose another port.",
}


class DockerLauncher(ManagedLauncher):
    on = "docker"

    def find(self) -> Availability:
        engine, adapter = self.engine, self.adapter
        try:
            image = _image(engine, adapter)
            if engine.device == "cpu" and image.startswith(_CUDA_ONLY_IMAGES):
                remedy = f"Name a CPU image with --set {engine.name}.image=NAME."
                return Availability(reason="its image needs an NVIDIA GPU", remedy=remedy)
            inside = Installation(bin="", python="python3", version=version_in(image, adapter), packages={})
            if adapter.obstacle and (obstacle := adapter.obstacle(engine, inside)):
                return obstacle
            with connect(timeout_s=10) as client:
                require_built(client, image)
        except DockerUnavailable as error:
            return Availability(reason=error.reason, remedy=error.remedy)
        return Availability(version=None if "image" in engine.settings else adapter.version or None)

    def preview(self, *, installed: bool = True, port: int = 8000) -> str:
        image = image_of(self.engine, self.adapter) or "IMAGE"
        return docker_command(plan_container(self.engine, self.adapter, image, port))

    def fetch(self, say: Callable[[str], None]) -> None:
        with connect() as client:
            pull_if_missing(client, _image(self.engine, self.adapter), say)

    @contextmanager
    def start(self, log: Path, *, port: int | None = None) -> Iterator[RunningContainer]:
        engine, adapter = self.with_model_folder(), self.adapter
        image = _image(engine, adapter)
        with ExitStack() as stack:
            client = stack.enter_context(connect())
            reaper.remove_orphans(client)
            port = stack.enter_context(reserved_port(port))
            has_bridge = any(network["Name"] == "bridge" for network in client.api.networks())
            plan = plan_container(engine, adapter, image, port, published=has_bridge)
            try:
                Path(plan.mounts[0].source).mkdir(parents=True, exist_ok=True)
                log.parent.mkdir(parents=True, exist_ok=True)
                log.touch()
            except OSError as error:
                raise EngineError(f"Cannot write the files of {engine.label}: {error}.") from error
            pull_if_missing(client, image, lambda line: append_to_log(log, f"{line}\n".encode()))

            name = f"engine-harness-{engine.name}-{secrets.token_hex(4)}"
            stack.enter_context(gpu_memory_returned(plan.gpu_ids))
            stack.enter_context(reaper.watching())
            stack.callback(_remove, client, name)
            version = adapter.version if image == adapter.image else None  # any other image's server must say
            running = RunningContainer(self, _start(client, plan, name), plan, version, log)
            stack.callback(running.stop)
            yield running


def _image(engine: Engine, adapter: Adapter) -> str:
    image = image_of(engine, adapter)
    if image is None:
        raise DockerUnavailable("it has no published image", f"Name one with --set {engine.name}.image=NAME.")
    return image


def _start(client: Any, plan: Plan, name: str) -> Any:
    from docker.errors import APIError

    def attempt(memlock: int) -> Any:
        container = client.containers.create(plan.image, name=name, **_options(client, plan, memlock))
        container.put_archive("/tmp", _scratch_archive({**plan.member.launch.files, **loopback.files()}))
        container.start()
        return container

    try:
        try:
            return attempt(memlock=-1)
        except APIError as error:
            if "rlimit" not in str(error):
                raise
        _remove(client, name)  # a rootless or nested daemon cannot grant more than it has itself
        return attempt(memlock=resource.getrlimit(resource.RLIMIT_MEMLOCK)[1])
    except APIError as error:
        cause = redact.redact(str(error.explanation))
        remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in cause), "Check the image.")
        raise EngineError(f"Docker cannot start {plan.image}: {cause}. {remedy}") from error


def _options(client: Any, plan: Plan, memlock: int) -> dict[str, Any]:
    from docker.types import DeviceRequest, LogConfig, Mount, Ulimit

    config = client.images.get(plan.image).attrs["Config"]
    entrypoint, env = config.get("Entrypoint") or [], dict(plan.env)
    if plan.confined:
        own = dict(variable.partition("=")[::2] for variable in config.get("Env") or [])
        env = loopback.environment({"PYTHONPATH": own.get("PYTHONPATH", "")} | env, SCRATCH)
    open_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 20)
    limits = {"memlock": memlock, "stack": 64 << 20, "nofile": open_files}
    gpus = [DeviceRequest(device_ids=[str(index) for index in plan.gpu_ids], capabilities=[["gpu"]])]
    port = plan.member.port
    network = {"ports": {port: (LOOPBACK, port)}} if plan.published else {"network_mode": "host"}
    return network | {
        "entrypoint": with_entrypoint(plan.command, entrypoint),
        "environment": env,
        "mounts": [Mount(mount.target, mount.source, "bind", mount.read_only) for mount in plan.mounts],
        "device_requests": gpus if plan.gpu_ids else [],
        "shm_size": client.info()["MemTotal"] // 2,  # as much as a host's own /dev/shm; only what is used is taken
        "ulimits": [Ulimit(name=limit, soft=value, hard=value) for limit, value in limits.items()],
        "init": True,  # as process 1, an engine would ignore the signal to stop
        "healthcheck": {"test": ["NONE"]},  # an image's own would send requests during the measurement
        "log_config": LogConfig(type="json-file"),  # not every default driver can be read back
        "labels": reaper.labels(),
    }


def _scratch_archive(files: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        folder = tarfile.TarInfo(Path(SCRATCH).name)
        folder.type, folder.mode = tarfile.DIRTYPE, 0o777  # the image's user need not be root
        archive.addfile(folder)
        for name, text in files.items():
            file = tarfile.TarInfo(f"{folder.name}/{name}")
            file.size = len(text.encode())
            archive.addfile(file, io.BytesIO(text.encode()))
    return buffer.getvalue()


def _remove(client: Any, name: str) -> None:
    with suppress(OSError):
        client.api.remove_container(name, force=True, v=True)
