"""A server's Prometheus metrics, under names that are the same for all engines."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import requests

from engines import catalog
from engines.adapters.vllm import metric_names
from engines.launchers.spec import Running
from engines.server.ask import ask
from engines.server.models import server_dialect

if TYPE_CHECKING:
    from prometheus_client.samples import Sample


def read_metrics(running: Running) -> dict[str, float]:
    """Sums over the members and their workers, but the mean of kv_usage. What it does not report is left out."""
    if running.members:
        return metrics_of_members(running, [read_metrics(member) for member in running.members])
    dialect = server_dialect(running)
    if dialect.metrics_path is None:
        return {}
    found: dict[str, list[float]] = {}
    with suppress(requests.RequestException, ValueError):
        page = metrics_page(running)
        keys = {name: key for key, name in (dialect.metrics or _guess_metrics(page)).items()}
        for sample in samples_in(page, tuple(keys)):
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


def metrics_page(running: Running) -> str:
    path = server_dialect(running).metrics_path or ""
    return ask("GET", running, path, 2.0).content.decode(errors="replace")


def samples_in(page: str, names: tuple[str, ...]) -> "list[Sample]":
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
