"""A server that someone else started, and that the harness leaves running."""

from typing import Any

from engines.address import base_url
from engines.spec import Engine, Exit


class RunningUrl:
    def __init__(self, engine: Engine) -> None:
        self.url = base_url(engine.url or "")
        self.served_name: str = engine.settings.get("served_name", engine.model)
        self.command: str | None = None
        self.version: str | None = None
        self.effective: dict[str, Any] = {}
        self.details: dict[str, Any] = {}

    def exited(self) -> Exit | None:
        return None

    def pids(self) -> set[int]:
        return set()
