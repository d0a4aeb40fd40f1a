"""Which API each server of a suite is asked for."""

from typing import Any

from engines.launchers.url import url_parts
from engines.spec import EngineError
from harness.loadgen.protocols import DEFAULT_APIS, PROTOCOLS
from harness.suite.spec import Entry, Suite

_APIS = {each.route: each.name for each in PROTOCOLS.values()}
_MODELS_ROUTE = "/models"


def route_in(url: str | None) -> str:
    """The route that a URL ends with, if any."""
    try:
        path = url_parts(url).path.rstrip("/") if url else ""
    except EngineError:
        return ""  # its launcher says what is wrong
    return max((route for route in (*_APIS, _MODELS_ROUTE) if path.endswith(route)), key=len, default="")


def api_of(setting: Any, url: str | None, suite: Suite) -> Any:
    """A server's own setting comes first, then --api, then the route that its URL names. It is not yet checked."""
    by_route = _APIS.get(route_in(url))
    return setting or suite.api or (None if by_route in DEFAULT_APIS else by_route)


def task_in(suite: Suite) -> str | None:
    """Embeddings or reranking, if a server is asked for one. A run cannot mix them."""
    apis = []
    for entry in suite.engines or [Entry(engine="all")]:
        setting = (suite.settings | entry.settings).get("api")
        apis += [api_of(each, entry.url, suite) for each in (setting if isinstance(setting, list) else [setting])]
    return next((each.task for each in PROTOCOLS.values() if each.task and each.name in apis), None)
