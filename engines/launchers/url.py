"""Connects to a server that someone else started, and that the harness leaves running."""

import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from urllib.parse import SplitResult, parse_qs, urlsplit

from engines import settings
from engines.launchers.spec import Launcher, Running
from engines.redact import redact
from engines.spec import Availability, Engine, EngineError, Refusal


class UrlLauncher(Launcher):
    on = "url"
    managed = False
    ready_timeout_s = 60.0

    def check(self) -> None:
        engine = self.engine
        url_parts(engine.url or "")
        if names := ", ".join(key for key in engine.settings if key not in settings.OF_A_URL):
            raise Refusal(engine.label, f"is already running, so it cannot be given {names}", "Leave that out.")
        for key, value in engine.settings.items():
            settings.convert(key, value, settings.OF_A_URL[key])

    def availability(self) -> Availability:
        return Availability()

    def preview(self, *, installed: bool = True) -> str:
        query = url_parts(self.engine.url or "").query
        return redact(base_url(self.engine) + (query and f"?{query}"))

    def start(self, log: Path, *, port: int | None = None) -> AbstractContextManager[Running]:
        engine, url = self.engine, base_url(self.engine)
        served_name = engine.settings.get("served_name", engine.model)
        bases, query = api_bases(engine), url_parts(engine.url or "").query
        return nullcontext(Running(engine=engine, url=url, query=query, api_bases=bases, served_name=served_name))


def url_parts(url: str) -> SplitResult:
    """Raises EngineError for what is not a server's URL."""
    url = url.strip()
    has_scheme = re.match(r"[^/?]*://", url)
    if "@" in re.split("[/?]", url[has_scheme.end() if has_scheme else 0 :])[0]:
        raise EngineError("A URL must not hold credentials. Put the key in a variable, and name it with --api-key-env.")
    try:
        parts = urlsplit(url if has_scheme else f"http://{url}")
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"\s", url)
    except ValueError:
        sound = False
    if not sound:
        raise EngineError(f"{redact(url)!r} is not a server's URL. Write it like http://127.0.0.1:8000.")
    if parts.fragment:
        raise EngineError("A server's URL must end before #. In its query, write that character as %23.")
    return parts


def base_url(engine: Engine) -> str:
    """Its URL without /v1, a route, a trailing slash or a query."""
    parts = url_parts(engine.url or "")
    return f"{parts.scheme}://{parts.netloc}{_path(engine).removesuffix('/v1')}"


def api_bases(engine: Engine) -> tuple[str, ...]:
    """What may lie between `base_url` and a route, likeliest first. A URL that names /v1 or a route settles it."""
    if _path(engine).endswith("/v1"):
        return ("/v1",)
    return ("",) if engine.route else ("/v1", "")


def _path(engine: Engine) -> str:
    return url_parts(engine.url or "").path.rstrip("/").removesuffix(engine.route)


def is_azure(url: str | None) -> bool:
    """Azure's API takes its key in a header of its own, and lists base models where requests name deployments."""
    if not (url and host_and_port(url)):
        return False
    parts = url_parts(url)
    of_ai = (parts.hostname or "").endswith((".openai.azure.com", ".ai.azure.com", ".cognitiveservices.azure.com"))
    return of_ai or "api-version" in parse_qs(parts.query)


def host_and_port(url: str | None) -> str | None:
    """A server's default label. None for a URL that `check` will refuse."""
    try:
        return url_parts(url).netloc if url else None
    except EngineError:
        return None
