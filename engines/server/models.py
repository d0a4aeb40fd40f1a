"""The models that a server lists, and which engine that shows it to be."""

from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import requests

from engines import catalog
from engines.launchers.spec import Running
from engines.server.ask import TIMEOUT_S, as_mapping, ask
from engines.spec import Dialect


def find_models(running: Running, timeout_s: float) -> requests.Response:
    """Settles the API's base on the first that lists models. Failing that, gives the most telling reply."""
    replies = []
    for base in running.api_bases:
        replies.append(reply := ask("GET", running, f"{base}/models", timeout_s))
        if _listing(reply) is not None:
            running.api_bases = (base,)
            return reply
    # At the root, a refusal or a redirect is more likely a web page's than an API's.
    is_root = not urlsplit(running.url).path
    return replies[-1] if replies[0].status_code == 404 and not is_root else replies[0]


def _listing(reply: requests.Response) -> list[Any] | None:
    """Together AI sends the list without its `data` wrapper."""
    with suppress(ValueError):
        listed = reply.json() if reply.status_code == 200 else None
        listed = listed.get("data") if isinstance(listed, dict) else listed
        return listed if isinstance(listed, list) else None
    return None


def model_cards(running: Running) -> list[dict[str, Any]]:
    """That of the served name comes first, and adapters last."""
    cards = []
    with suppress(requests.RequestException):
        cards = [as_mapping(card) for card in _listing(find_models(running, TIMEOUT_S)) or ()]
    name, names = running.served_name, {str(card.get("id")) for card in cards}
    return sorted(
        cards, key=lambda card: (card.get("id") != name, not answers_to(card, name), _is_derived(card, names))
    )


def answers_to(card: dict[str, Any], name: str) -> bool:
    """Ollama adds a tag to a model's name, and Google a prefix. vLLM may list it only as the root of an alias."""
    if card.get("id") in (name, f"{name}:latest", f"models/{name}"):
        return True
    return bool(name) and card.get("root") == name and not card.get("parent")


def _is_derived(card: dict[str, Any], names: set[str]) -> bool:
    """An adapter names its base as its parent, or as its root."""
    own, root = card.get("id"), str(card.get("root"))
    return card.get("parent") not in (None, "", own) or (root != own and root in names)


def base_models(cards: list[dict[str, Any]]) -> tuple[str, ...]:
    """Names with one root are aliases, and the first stands for them."""
    names = {str(card.get("id")) for card in cards}
    bases: dict[str, str] = {}
    for card in cards:
        if "id" in card and not _is_derived(card, names):
            bases.setdefault(str(card.get("root") or card["id"]), str(card["id"]))
    return tuple(bases.values())


def server_dialect(running: Running) -> Dialect:
    """The engine's dialect. Behind a URL or a command, that of the known engine which the server says it is."""
    if running.members:
        return server_dialect(running.members[0])
    if running.recognised is None:
        running.recognised = running.dialect or _recognise(next(iter(model_cards(running)), {}))
    return running.recognised


def _recognise(card: dict[str, Any]) -> Dialect:
    known = catalog.built_in()
    for adapter in known.values():
        if adapter.dialect.owner and adapter.dialect.owner == card.get("owned_by"):
            return adapter.dialect
    if card.get("created") == 0 and isinstance(card.get("status"), dict):  # it names the model's owner instead
        return known["transformers"].dialect
    return Dialect()
