"""Containers on Modal, each with a deadline. What runs in them is the caller's business."""

import importlib.util
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from engines.launchers import loopback
from engines.launchers.docker.container import in_image
from engines.spec import EngineError
from harness.backends.modal.image import Recipe, define_image
from harness.backends.modal.placement import Placement

if TYPE_CHECKING:
    import modal
    from modal.container_process import ContainerProcess

LONGEST_S = 24 * 3600  # Modal's own limit
APP = "engine-harness"
MODELS_VOLUME = "engine-harness-models"
# Unpinned, it is the workspace's. Older builders install Modal's own packages over those of the engine's image.
IMAGE_BUILDER = "2025.06"
TOKEN_SECRET = "huggingface-secret"

_MODELS = "/mnt/models"
_IDLE_S = 600  # with no command running, as when the harness was killed between two


class StoppedByModal(EngineError):
    pass


@dataclass(frozen=True)
class Sandbox:
    handle: "modal.Sandbox"
    deadline_s: int

    def check_alive(self) -> None:
        if self.handle.poll() is not None:
            cause = f"it was preempted, or reached its deadline of {math.ceil(self.deadline_s / 60)} min"
            raise StoppedByModal(f"Modal stopped its container: {cause}.")

    def start(self, *command: str, merge_output: bool = False) -> "ContainerProcess[bytes]":
        """Read its output with `lines`."""
        return self.handle.exec(*in_image(command, merge_output=merge_output), text=False)

    def read(self, path: str) -> bytes:
        process = self.handle.exec("cat", path, text=False)
        content = process.stdout.read()
        if process.wait() != 0:  # then the content may be only a part
            raise EngineError(f"{path} could not be read from the container.")
        return content


@dataclass(frozen=True)
class Session:
    app: "modal.App"
    started: "list[modal.Sandbox]" = field(default_factory=list)  # and not yet stopped


def require_client() -> None:
    """Fail at once if Modal cannot be used. This contacts nothing."""
    if importlib.util.find_spec("modal") is None:
        raise EngineError("The modal package is not installed. In the checkout, run `pip install '.[modal]'`.")
    from modal.config import config

    if not (config["token_id"] and config["token_secret"]):
        raise EngineError("There is no Modal token. Run `modal setup`, or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET.")


@contextmanager
def explained() -> Iterator[None]:
    """Turn the client's errors into ours."""
    from modal import exception

    remedies: dict[type[Exception], str] = {
        exception.AuthError: "Run `modal setup`, or check MODAL_TOKEN_ID and MODAL_TOKEN_SECRET.",
        exception.ConnectionError: "Check the network, and try again.",
        exception.ImageBuildError: "Check the image's name, or choose another with --set image=NAME.",
        exception.ResourceExhaustedError: "Try again later, or choose another GPU_TYPE.",
    }
    try:
        yield
    except exception.Error as error:
        message = f"Modal: {str(error).strip().rstrip('.') or type(error).__name__}. {remedies.get(type(error), '')}"
        raise EngineError(message.strip()) from error


@contextmanager
def running(app: "modal.App | None" = None) -> Iterator[Session]:
    """An ephemeral app, which Modal stops together with its containers when this process ends or goes silent."""
    require_client()
    import modal
    from modal.config import config

    if not config.get("image_builder_version"):
        os.environ["MODAL_IMAGE_BUILDER_VERSION"] = IMAGE_BUILDER
    os.environ.setdefault("MODAL_SANDBOX_V2", "0")  # a container without a GPU is then of the same kind as the others
    session = Session(app or modal.App(APP))
    finished = False
    with explained(), session.app.run():
        try:
            yield session
        finally:
            for handle in session.started.copy():  # those of threads that were abandoned
                _stop(handle)
        finished = True
    if not finished:  # the client swallows an interrupt
        raise KeyboardInterrupt


@contextmanager
def sandbox(
    session: Session,
    recipe: Recipe,
    placement: Placement,
    deadline_s: int,
    *,
    env: Mapping[str, str] = {},
    ports: Sequence[int] = (),
) -> Iterator[Sandbox]:
    """One node. Waits for its image to be built and for its GPUs to be free."""
    import modal

    with explained():
        handle = modal.Sandbox.create(
            "sleep",
            str(deadline_s),
            app=session.app,
            image=define_image(recipe),
            timeout=deadline_s,
            idle_timeout=_IDLE_S,
            encrypted_ports=ports,
            **container_options(placement, env),
        )
        session.started.append(handle)
        container = Sandbox(handle, deadline_s)
        try:
            yield container
        except (EngineError, modal.exception.Error):  # whatever was under way, the container's end is the cause
            container.check_alive()
            raise
        finally:
            _stop(handle)
            session.started.remove(handle)
            handle.detach()


def _stop(handle: "modal.Sandbox") -> None:
    from modal.exception import Error

    with suppress(Error):  # its deadline and the app's end still stop it
        handle.terminate()


def container_options(placement: Placement, env: Mapping[str, str]) -> dict[str, Any]:
    """What a Sandbox and a Function have in common."""
    import modal

    # Nothing outside reaches a container but through the ports that we name, and a cluster's nodes must meet.
    secrets = [modal.Secret.from_dict({"HF_HOME": _MODELS, loopback.ALLOW_VARIABLE: "1", **env})]
    with suppress(modal.exception.NotFoundError):
        secrets.insert(0, modal.Secret.from_name(TOKEN_SECRET).hydrate())
    return {
        "gpu": placement.gpu,
        # Left alone, Modal reserves an eighth of a core, and the rest depends on the neighbours.
        "cpu": 4 + 2 * placement.n_gpu,
        "memory": 1024 * 16 * (1 + placement.n_gpu),
        "volumes": {_MODELS: modal.Volume.from_name(MODELS_VOLUME, create_if_missing=True)},
        "secrets": secrets,
    }


def lines(process: "ContainerProcess[bytes]") -> Iterator[str]:
    """Its standard output as it comes. The client's own text mode raises on bytes that are not UTF-8."""
    rest = b""
    for chunk in process.stdout:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from (line.decode(errors="replace") for line in whole)
    if rest:
        yield rest.decode(errors="replace")
