"""Settles how each server is spoken to: its API, and the headers of its requests."""

from msgspec import structs

from engines.headers import overlaid
from engines.launchers.url import is_azure
from engines.spec import Engine
from harness.errors import InputError
from harness.loadgen.protocols import PROTOCOLS, protocol_for, task_of
from harness.suite.apis import api_of, route_in
from harness.suite.spec import Suite
from harness.suite.validate import nearest
from reports.metrics.slo import parse_slo

_OF_THE_WORKLOAD = {"model", "prompt", "messages", "input", "query", "documents", "stream"}
_OF_THE_WORKLOAD |= {"max_tokens", "max_completion_tokens", "max_output_tokens"}


def with_api(engine: Engine, suite: Suite) -> Engine:
    api = api_of(engine.settings.get("api"), engine.url, suite)
    if api is not None and str(api) not in PROTOCOLS:
        raise InputError(
            f"The api of {engine.label} cannot be {api!r}.{nearest(str(api), PROTOCOLS)} Use: {', '.join(PROTOCOLS)}."
        )
    _check_body(engine, suite)
    if task_of(api):
        _check_task(api, suite)
    key = f"${{{engine.api_key_env}}}" if engine.api_key_env else ""
    headers = overlaid(
        {} if engine.url else protocol_for(None, "text").headers(key),  # engines guard all their routes in this way
        {"api-key": key} if key and is_azure(engine.url) else {},
        protocol_for(api, "text").headers(key),
        engine.settings.get("headers", {}),
    )
    return structs.replace(engine, api=api, route=route_in(engine.url), headers=headers)


def data_api(engines: list[Engine]) -> str | None:
    """If one server takes only chat, a user's plain prompts go as chat to all, so that they do the same work."""
    apis = [engine.api for engine in engines]
    if len({task_of(api) for api in apis}) > 1:
        named = ", ".join(f"{engine.label}: {engine.api or 'completions'}" for engine in engines[:4])
        raise InputError(f"These APIs do different work ({named}). Measure each in a run of its own.")
    if "completions" in apis:
        return None
    return next(filter(None, apis), None)


def _check_task(api: str | None, suite: Suite) -> None:
    if suite.sampling:
        raise InputError(f"--sampling is for generated text, and --api {api} has none. Leave it out.")
    if suite.slo and any(objective.metric != "e2e" for objective in parse_slo(suite.slo)):
        raise InputError(f"--api {api} has no tokens to time. Give an SLO on e2e alone, as in 'e2e.p99<100ms'.")


def _check_body(engine: Engine, suite: Suite) -> None:
    for key in engine.settings.get("body", {}):
        if key in _OF_THE_WORKLOAD:
            raise InputError(f"The body of {engine.label} cannot set {key}, which --model and --data decide.")
        if key in suite.sampling:
            raise InputError(
                f"The body of {engine.label} sets {key}, and --sampling does so for all. Drop one of them."
            )
