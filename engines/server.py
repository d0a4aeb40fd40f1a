"""A running server's health, models, metrics and cache reset. No proxy is used, and no redirect is followed."""

import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import requests

from engines import catalog
from engines.adapters.vllm import metric_names
from engines.headers import expanded, variables_in
from engines.http import EndlessReply, HugeReply, bounded
from engines.launchers.spec import Running
from engines.launchers.url import is_azure
from engines.redact import redact, redact_reported
from engines.spec import Dialect, Engine, EngineError, ServerFacts

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

_TIMEOUT_S = 10.0
_BODY_S = 4.0
_POLL_S = 0.1
_FLUSH_WAIT_S = 3.0
_MOST_SETTINGS_TEXT = 200  # longer values are chat templates and the like


def wait_healthy(running: Running, timeout_s: float) -> None:
    """Waits until the server says that it is up. Only a real generation proves it: that is the probe's job."""
    deadline, label = time.monotonic() + timeout_s, running.engine.label
    while True:
        if ended := running.exited():
            cause = " It ran out of memory: lower max_context or memory_fraction." if ended.out_of_memory else ""
            who = f"{label} ({ended.part})" if ended.part else label
            raise EngineError(f"{who} exited with status {ended.code} while starting.{cause}")
        state = _why_not_ready(running, min(_TIMEOUT_S, max(1.0, deadline - time.monotonic())))
        if state is None:
            return running.check_ports()
        if time.monotonic() >= deadline:
            raise EngineError(f"{label} was not ready after {timeout_s:g} s: {state}.")
        time.sleep(_POLL_S)


def _why_not_ready(running: Running, timeout_s: float) -> str | None:
    """Raises if waiting cannot help."""
    engine, path = running.engine, running.dialect.health if running.dialect else f"{running.api_bases[0]}/models"
    if running.parts:
        return _why_parts_are_not_ready(running, timeout_s)
    if not running.is_listening(timeout_s):
        return f"nothing listens on {running.url}"
    if not path:
        return None
    try:
        reply = _ask("GET", running, path, timeout_s) if running.dialect else _find_models(running, timeout_s)
        status = reply.status_code
    except EndlessReply as error:
        raise EngineError(f"{error}. Check that this is the address of an OpenAI-style API.") from None
    except requests.exceptions.SSLError as error:
        remedy = "If its certificate is your own, name the authority's file in SSL_CERT_FILE."
        raise EngineError(f"TLS with {running.url} failed: {_cause(error)}. {remedy}") from None
    except requests.ReadTimeout:
        return f"{path} does not answer"
    except requests.RequestException as error:
        if not running.may_be_starting():
            raise EngineError(f"Cannot reach {running.url}: {_cause(error)}. Check that the server is up.") from None
        return f"{path} does not answer"
    if status in (401, 403):
        raise EngineError(f"{engine.label} refused the request with status {status}. {key_remedy(engine)}")
    if reply.is_redirect:
        raise EngineError(f"{running.url} redirects to {redact(reply.headers['location'])}. Give the final address.")
    # A server that we know nothing about need not have this route, and one that limits our rate is up.
    absent = running.dialect is None and status in (404, 405, 429, 501)
    return None if status == 200 or absent else f"{path} answers with status {status}"


def _why_parts_are_not_ready(running: Running, timeout_s: float) -> str | None:
    for name, part in running.parts.items():
        if state := _why_not_ready(part, timeout_s):
            return f"{name}: {state}"
    for member in running.members:
        with suppress(requests.RequestException):
            if _ask("GET", member, "/health").status_code in (404, 405):
                reason = "has no route /health, and the routers take no server without one"
                raise EngineError(f"{running.engine.label} {reason}. Run it as one server.")
    if running.start_next():
        return "it is still starting"
    return None if running.is_listening(timeout_s) else "the router does not know all its members"


def _find_models(running: Running, timeout_s: float) -> requests.Response:
    """Settles the API's base on the first that lists models. Failing that, gives the most telling reply."""
    replies = []
    for base in running.api_bases:
        replies.append(reply := _ask("GET", running, f"{base}/models", timeout_s))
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


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return redact(getattr(error, "strerror", None) or str(error))


def server_dialect(running: Running) -> Dialect:
    """The engine's dialect. Behind a URL or a command, that of the known engine which the server says it is."""
    if running.members:
        return server_dialect(running.members[0])
    if running.recognised is None:
        running.recognised = running.dialect or _recognise(next(iter(_model_cards(running)), {}))
    return running.recognised


def _recognise(card: dict[str, Any]) -> Dialect:
    known = catalog.built_in()
    for adapter in known.values():
        if adapter.dialect.owner and adapter.dialect.owner == card.get("owned_by"):
            return adapter.dialect
    if card.get("created") == 0 and isinstance(card.get("status"), dict):  # it names the model's owner instead
        return known["transformers"].dialect
    return Dialect()


def server_facts(running: Running) -> ServerFacts:
    if running.members:
        return _facts_of_members(running)
    cards = [] if is_azure(running.engine.url) and running.served_name else _model_cards(running)
    card = cards[0] if cards else {}
    dialect = server_dialect(running)
    path = dialect.info or ("/version" if running.dialect is None else None)
    info = _json(running, path) if path else {}
    context = card.get("max_model_len") or _mapping(card.get("meta")).get("n_ctx") or info.get("context_length")
    version = running.version or info.get("version") or info.get("build_info")
    own = {key: value for key, value in info.items() if key not in ("version", "details") and _is_brief(value)}
    listed, asked = tuple(str(each["id"]) for each in cards if "id" in each), running.served_name
    keeps_name = asked and (asked in listed or not _answers_to(card, asked))
    return ServerFacts(
        served_name=running.served_name if keeps_name else str(card.get("id", "")),
        listed=listed,
        bases=_bases(cards),
        root=root if isinstance(root := card.get("root"), str) else None,
        version=None if version is None else redact(str(version)),
        context=_count(context - dialect.reserved_tokens) if isinstance(context, int) else None,
        kv_cache_tokens=_kv_cache_tokens(running, info, card),
        settings=redact_reported(_mapping(info.get("settings")) or own),
        details=redact_reported(_mapping(info.get("details"))),
    )


def _facts_of_members(running: Running) -> ServerFacts:
    """The first one's, with the room that all have for requests which are decoding."""
    facts = [server_facts(member) for member in running.members if member.engine.role != "prefill"]
    caches = [each.kv_cache_tokens or 0 for each in facts]
    details = {key: value for key, value in facts[0].details.items() if key != "devices"}
    return replace(facts[0], kv_cache_tokens=sum(caches) if all(caches) else None, details=details)


def _kv_cache_tokens(running: Running, info: dict[str, Any], card: dict[str, Any]) -> int | None:
    """The capacity of the KV cache, summed over data-parallel copies. Each engine that tells has its own way."""
    if stated := _count(_mapping(info.get("settings")).get("kv_cache_tokens")):  # llmeng
        return stated
    if each_copy := _count(info.get("max_total_num_tokens")):  # SGLang
        return each_copy * (_count(info.get("dp_size")) or 1)
    if (slots := _count(info.get("total_slots"))) and (each_slot := _count(_mapping(card.get("meta")).get("n_ctx"))):
        # llama.cpp does not say whether its slots share one cache. They do by default, but not as we start it.
        apart = running.dialect is not None and not re.search(r" (-kvu|--kv-unified)\b", running.command or "")
        return slots * each_slot if apart or slots == 1 else None
    if server_dialect(running).owner == "vllm":
        with suppress(requests.RequestException, ValueError):
            copies = [sample.labels for sample in _samples(_metrics_page(running), ("vllm:cache_config_info",))]
            return _count(sum(int(labels.get("kv_cache_size_tokens", "")) for labels in copies))
    return None


def _count(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None


def details_since(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """The later of two ServerFacts.details, with each device's counts and shares for the time between them."""
    try:
        devices = [
            now | {count: now[count] - then[count] for count in ("requests", "input_tokens", "output_tokens")}
            for then, now in zip(earlier["devices"], later["devices"], strict=True)
        ]
    except (KeyError, TypeError, ValueError):
        return later
    for share, counts in (("request_share", ["requests"]), ("token_share", ["input_tokens", "output_tokens"])):
        parts = [sum(device[count] for count in counts) for device in devices]
        for device, part in zip(devices, parts, strict=True):
            device[share] = part / sum(parts) if any(parts) else None
    return later | {"devices": devices}


def _is_brief(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) or (isinstance(value, str) and len(value) <= _MOST_SETTINGS_TEXT)


def _model_cards(running: Running) -> list[dict[str, Any]]:
    """That of the served name comes first, and adapters last."""
    cards = []
    with suppress(requests.RequestException):
        cards = [_mapping(card) for card in _listing(_find_models(running, _TIMEOUT_S)) or ()]
    name, names = running.served_name, {str(card.get("id")) for card in cards}
    return sorted(
        cards, key=lambda card: (card.get("id") != name, not _answers_to(card, name), _is_derived(card, names))
    )


def _answers_to(card: dict[str, Any], name: str) -> bool:
    """Ollama adds a tag to a model's name, and Google a prefix. vLLM may list it only as the root of an alias."""
    if card.get("id") in (name, f"{name}:latest", f"models/{name}"):
        return True
    return bool(name) and card.get("root") == name and not card.get("parent")


def _is_derived(card: dict[str, Any], names: set[str]) -> bool:
    """An adapter names its base as its parent, or as its root."""
    own, root = card.get("id"), str(card.get("root"))
    return card.get("parent") not in (None, "", own) or (root != own and root in names)


def _bases(cards: list[dict[str, Any]]) -> tuple[str, ...]:
    """Names with one root are aliases, and the first stands for them."""
    names = {str(card.get("id")) for card in cards}
    bases: dict[str, str] = {}
    for card in cards:
        if "id" in card and not _is_derived(card, names):
            bases.setdefault(str(card.get("root") or card["id"]), str(card["id"]))
    return tuple(bases.values())


def flush_cache(running: Running) -> bool:
    """Whether the server confirms that its prefix cache is now empty."""
    if running.members:
        return all(map(flush_cache, running.members))
    dialect = server_dialect(running)
    if dialect.flush is None:
        # An unknown server may have vLLM's route. A bare 200 could be a catch-all's, so it must say so too.
        with suppress(requests.RequestException):
            return dialect == Dialect() and _body(_ask("POST", running, "/reset_prefix_cache")).get("success") is True
        return False
    slots = _json(running, dialect.info or "").get("total_slots") if "{slot}" in dialect.flush else 1
    if not isinstance(slots, int) or slots < 1:
        return False
    paths = [dialect.flush.format(slot=slot) for slot in range(slots)]
    return all(_flush(running, path) for path in paths)


def _flush(running: Running, path: str) -> bool:
    deadline = time.monotonic() + _FLUSH_WAIT_S  # engines refuse until the last request has let go of its blocks
    while True:
        try:
            reply = _ask("POST", running, path)
        except requests.RequestException:
            return False
        if reply.status_code == 200 and _body(reply).get("success") is not False:
            return True
        if reply.status_code not in (200, 400) or time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)


def read_metrics(running: Running) -> dict[str, float]:
    """Sums over the members and their workers, but the mean of kv_usage. What it does not report is left out."""
    if running.members:
        return metrics_of_members(running, [read_metrics(member) for member in running.members])
    dialect = server_dialect(running)
    if dialect.metrics_path is None:
        return {}
    found: dict[str, list[float]] = {}
    with suppress(requests.RequestException, ValueError):
        page = _metrics_page(running)
        keys = {name: key for key, name in (dialect.metrics or _guess_metrics(page)).items()}
        for sample in _samples(page, tuple(keys)):
            replica = any(sample.labels.get(rank, "0") != "0" for rank in ("tp_rank", "pp_rank"))
            if sample.name in keys and math.isfinite(sample.value) and ("dp_rank" in sample.labels or not replica):
                found.setdefault(keys[sample.name], []).append(sample.value)
    if found:  # without a 0 to start from, a counter's first rise would be lost
        found = {key: [0.0] for key in dialect.late_counters} | found
    return {key: sum(values) / (len(values) if key == "kv_usage" else 1) for key, values in found.items()}


def metrics_of_members(running: Running, readings: list[dict[str, float]]) -> dict[str, float]:
    """A sum that lacks a member is left out. What both halves of a split see of a request counts in one of them."""
    skipped_role = {"requests": "prefill", "output_tokens": "prefill", "prefix_hit_tokens": "decode"}
    roles, totals = [member.engine.role for member in running.members], {}
    for key in dict.fromkeys(key for reading in readings for key in reading):
        counted = [each for role, each in zip(roles, readings, strict=True) if role != skipped_role.get(key)]
        if all(key in each for each in counted):
            totals[key] = sum(each[key] for each in counted) / (len(counted) if key == "kv_usage" else 1)
    return totals


def _metrics_page(running: Running) -> str:
    path = server_dialect(running).metrics_path or ""
    return _ask("GET", running, path, 2.0).content.decode(errors="replace")


def _samples(page: str, names: tuple[str, ...]) -> "list[Sample]":
    # Most of the page is histograms, and parsing them would take time from the load generator.
    wanted = [line for line in page.splitlines() if line.startswith(names)]
    if not wanted:
        return []
    from prometheus_client.parser import text_string_to_metric_families

    return [sample for family in text_string_to_metric_families("\n".join(wanted)) for sample in family.samples]


def _guess_metrics(page: str) -> Mapping[str, str]:
    """A known engine's names, or else vLLM's under another prefix, as many servers have them."""
    for adapter in catalog.built_in().values():
        if (running := adapter.dialect.metrics.get("running")) and f"\n{running}" in f"\n{page}":
            return adapter.dialect.metrics
    match = re.search(r"^(\w+):num_requests_running\b", page, re.MULTILINE)
    return metric_names(match[1]) if match else {}


def _ask(method: str, running: Running, path: str, timeout_s: float = _TIMEOUT_S) -> requests.Response:
    if (url := running.url + path) in running.endless:
        raise HugeReply(f"The reply from {url} did not end")
    try:
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method,
                url + (running.query and f"{'&' if '?' in path else '?'}{running.query}"),
                headers=sent_headers(running.engine),
                timeout=timeout_s,
                allow_redirects=False,
                verify=authorities() if running.url.startswith("https:") else True,
                hooks=bounded(min(timeout_s, _BODY_S)),
            )
    except HugeReply:
        running.endless.add(url)
        raise


def sent_headers(engine: Engine) -> dict[str, str]:
    try:
        return expanded(engine.headers)
    except ValueError as error:
        raise EngineError(f"No request can go to {engine.label}: {error}. Export the value in it.") from None


def key_remedy(engine: Engine) -> str:
    """What to do when the server refuses a request as unauthorised."""
    if not (names := variables_in(engine.headers)):
        return "Name its key with --api-key-env."
    carriers = [name for name, value in engine.headers.items() if "${" in value]
    return (
        f"Check the key in {' and '.join(names)}. It went in the header {' and '.join(carriers)}: for another, "
        f"add --set headers='NAME=${{{names[0]}}}'."
    )


def authorities() -> str | bool:
    """The ones that the load generator trusts, rather than the bundle that requests brings."""
    import ssl

    named = map(os.environ.get, ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    system = ssl.get_default_verify_paths()
    bundle = next(filter(None, named), None) or system.cafile or system.capath
    if bundle and not Path(bundle).exists():
        raise EngineError(f"The certificate bundle {bundle} does not exist. Mend the variable that names it.")
    return bundle or True


def _json(running: Running, path: str) -> dict[str, Any]:
    try:
        reply = _ask("GET", running, path)
    except requests.RequestException:
        return {}
    return _body(reply) if reply.status_code == 200 else {}


def _body(reply: requests.Response) -> dict[str, Any]:
    try:
        return _mapping(reply.json())
    except ValueError:
        return {}


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
