"""What a server says of itself: its version, context, settings and KV cache."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import requests

from engines.launchers.spec import Running
from engines.launchers.url import is_azure
from engines.redact import redact, redact_reported
from engines.server.ask import as_mapping, json_at
from engines.server.metrics import metrics_page, samples_in
from engines.server.models import answers_to, base_models, model_cards, server_dialect
from engines.spec import ServerFacts

_MOST_SETTINGS_TEXT = 200  # longer values are chat templates and the like


def server_facts(running: Running) -> ServerFacts:
    if running.members:
        return _facts_of_members(running)
    cards = [] if is_azure(running.engine.url) and running.served_name else model_cards(running)
    card = cards[0] if cards else {}
    dialect = server_dialect(running)
    path = dialect.info or ("/version" if running.dialect is None else None)
    info = json_at(running, path) if path else {}
    context = card.get("max_model_len") or as_mapping(card.get("meta")).get("n_ctx") or info.get("context_length")
    version = running.version or info.get("version") or info.get("build_info")
    own = {key: value for key, value in info.items() if key not in ("version", "details") and _is_brief(value)}
    listed, asked = tuple(str(each["id"]) for each in cards if "id" in each), running.served_name
    keeps_name = asked and (asked in listed or not answers_to(card, asked))
    return ServerFacts(
        served_name=running.served_name if keeps_name else str(card.get("id", "")),
        listed=listed,
        bases=base_models(cards),
        root=root if isinstance(root := card.get("root"), str) else None,
        version=None if version is None else redact(str(version)),
        context=_count(context - dialect.reserved_tokens) if isinstance(context, int) else None,
        kv_cache_tokens=_kv_cache_tokens(running, info, card),
        settings=redact_reported(as_mapping(info.get("settings")) or own),
        details=redact_reported(as_mapping(info.get("details"))),
    )


def _facts_of_members(running: Running) -> ServerFacts:
    """The first one's, with the room that all have for requests which are decoding."""
    facts = [server_facts(member) for member in running.members if member.engine.role != "prefill"]
    caches = [each.kv_cache_tokens or 0 for each in facts]
    details = {key: value for key, value in facts[0].details.items() if key != "devices"}
    return replace(facts[0], kv_cache_tokens=sum(caches) if all(caches) else None, details=details)


def _kv_cache_tokens(running: Running, info: dict[str, Any], card: dict[str, Any]) -> int | None:
    """The capacity of the KV cache, summed over data-parallel copies. Each engine that tells has its own way."""
    if stated := _count(as_mapping(info.get("settings")).get("kv_cache_tokens")):  # llmeng
        return stated
    if each_copy := _count(info.get("max_total_num_tokens")):  # SGLang
        return each_copy * (_count(info.get("dp_size")) or 1)
    if (slots := _count(info.get("total_slots"))) and (each_slot := _count(as_mapping(card.get("meta")).get("n_ctx"))):
        # llama.cpp does not say whether its slots share one cache. They do by default, but not as we start it.
        apart = running.dialect is not None and not re.search(r" (-kvu|--kv-unified)\b", running.command or "")
        return slots * each_slot if apart or slots == 1 else None
    if server_dialect(running).owner == "vllm":
        with suppress(requests.RequestException, ValueError):
            copies = [sample.labels for sample in samples_in(metrics_page(running), ("vllm:cache_config_info",))]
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
