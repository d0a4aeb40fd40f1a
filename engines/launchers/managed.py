"""What the launchers that start a server themselves have in common."""

import socket
from abc import abstractmethod
from pathlib import Path

from msgspec import structs

from engines import catalog
from engines.deployment import LOOPBACK, Member, local_site, member_at
from engines.launchers.spec import Launcher, Running
from engines.spec import Adapter, Availability, Dialect, Engine, EngineError, Refusal

START_TIMEOUT_S = 1800.0


class ManagedLauncher(Launcher):
    managed = True
    ready_timeout_s = START_TIMEOUT_S

    def __init__(self, engine: Engine, adapter: Adapter | None = None) -> None:
        super().__init__(engine)
        self.adapter = adapter or catalog.adapter_for(engine)

    @property
    def dialect(self) -> Dialect | None:
        return None if self.adapter.generic else self.adapter.dialect

    def check(self) -> None:
        engine, values = self.engine, catalog.typed_settings(self.engine, self.adapter)
        if engine.model.startswith("-"):
            raise EngineError(f"The model {engine.model!r} would be read as a flag. Write it as ./{engine.model}.")
        if engine.context and values.get("max_context", engine.context) < engine.context:
            reason = f"has max_context={values['max_context']}, but the longest request has {engine.context} tokens"
            raise Refusal(engine.label, reason, "Raise max_context, or choose shorter data.")
        self.planned()

    def availability(self) -> Availability:
        if self.engine.device in self.adapter.devices:
            return self.find()
        or_modal = ", or use --on modal" if self.adapter.image else ""
        return Availability(reason="it needs an NVIDIA GPU", remedy=f"Run on a machine with one{or_modal}.")

    @abstractmethod
    def find(self) -> Availability:
        """Whether its program or its image is here."""

    def gpus_needed(self) -> int:
        return self.planned_at(8000).gpus

    @abstractmethod
    def preview(self, *, installed: bool = True, port: int = 8000) -> str: ...

    def planned(self) -> list[Member]:
        """All that it starts, at the pinned releases."""
        return [self.planned_at(8000)]

    def planned_at(self, port: int) -> Member:
        return member_at(local_site(self.engine, self.adapter, port=port), self.engine, self.adapter)

    def with_model_folder(self) -> Engine:
        """The engine, with its model downloaded if it cannot do that itself."""
        model = self.engine.model
        if not self.adapter.model_folder or Path(model).expanduser().is_dir():
            return self.engine
        from huggingface_hub import snapshot_download

        try:
            files = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt"]
            folder = snapshot_download(model, allow_patterns=files, ignore_patterns=["*/*", "consolidated*"])
        except (OSError, ValueError) as error:
            raise EngineError(f"Cannot download {model}: {error}. Give the model as a folder instead.") from error
        return structs.replace(self.engine, model=str(folder))


class ManagedServer(Running):
    """A server that listens on this machine's loopback."""

    def __init__(self, launcher: ManagedLauncher, member: Member, command: str, version: str | None) -> None:
        launch, self._port = member.launch, member.port
        super().__init__(
            engine=launcher.engine,
            url=f"http://{LOOPBACK}:{member.port}",
            served_name=launch.served_name,
            dialect=launcher.dialect,
            command=command,
            version=version,
            effective=dict(launch.effective),
            details={"caveat": launch.caveat} if launch.caveat else {},
        )

    def is_listening(self, timeout_s: float) -> bool:
        try:
            socket.create_connection((LOOPBACK, self._port), timeout_s).close()
        except OSError:
            return False
        return True

    def may_be_starting(self) -> bool:
        return True
