"""Which router may stand in front of a deployment. Each rewrites requests, and must not change their work in doing so.

What is known of them here was seen on the wire at the pinned releases, and a test holds it to that.
"""

from collections.abc import Mapping
from typing import Any

from engines.deployment.layout import Deployment, layout_of
from engines.deployment.routers import ROUTERS, Router
from engines.spec import Adapter, Engine, Refusal

# vLLM's router passes a body on unread, and without its headers, if it does not know the path. To a member this is /v1.
UNREAD_BASE = "/%761"
OWN_ROUTERS = {"vllm": "vllm-router", "sglang": "sglang-router", "xllm": "xllm-service"}
# SGLang's router drops every field of a chat request that it does not know.
SGLANG_CHAT_FIELDS = frozenset(
    "temperature top_p top_k min_p seed frequency_penalty presence_penalty repetition_penalty logit_bias n logprobs "  # noqa: SIM905
    "top_logprobs stop stop_token_ids ignore_eos min_tokens stream_options chat_template_kwargs reasoning_effort "
    "tools tool_choice parallel_tool_calls response_format regex lora_path".split()
)


def routers_for(engine: Engine, adapter: Adapter, deployment: Deployment) -> list[Router]:
    """Those that leave its work as it is, the best first."""
    names = ["vllm-router", "sglang-router"]
    if deployment.is_split:  # each speaks only its own engine's protocol for handing over the KV cache
        names = [OWN_ROUTERS[engine.name]]
    elif engine.name == "sglang" or _is_blind(engine, deployment, adapter.dialect.owner):
        names.reverse()
    if asked := layout_of(engine).get("router_program"):
        if asked not in names:
            raise Refusal(engine.label, f"cannot honour router_program={asked}", f"Its two halves need {names[0]}.")
        names = [asked]
    dialect = adapter.dialect
    body = {**dialect.body, **dialect.ignore_eos, **engine.settings.get("body", {})}
    owner = "vllm" if adapter.generic else dialect.owner  # a command may be vLLM: `check_routable` will know
    objections = {name: objection(name, engine, deployment, owner, body) for name in names}
    if all(objections.values()):
        raise refusal(engine, objections)
    return [ROUTERS[name] for name in names if not objections[name]]


def refusal(engine: Engine, objections: Mapping[str, str | None]) -> Refusal:
    reasons = "; ".join(f"{name} {reason}" for name, reason in objections.items())
    remedy = "Choose another router or router_program, or other requests: docs/deployments.md says what each passes on."
    return Refusal(engine.label, f"would not get the same work behind a router: {reasons}", remedy)


def objection(
    router: str, engine: Engine, deployment: Deployment, owner: str | None, body: Mapping[str, Any]
) -> str | None:
    """Why this router will not do. `body` holds the fields that every request has beside its prompt."""
    if router == "vllm-router":
        if _is_blind(engine, deployment, owner):
            return "matches prefixes only in token ids, unless its members are vLLM"
        harm = _harm_in_reading(engine)
        if harm and _must_read(deployment):
            return harm
        if _needs_headers(engine) and (harm or engine.api in ("responses", "messages")):
            return "drops the key and every other header from such a request"
        return None
    if router != "sglang-router":
        return None
    if engine.name == "transformers":
        return "adds fields that transformers rejects"
    if engine.api in ("responses", "messages", "rerank"):
        return f"does not pass the {engine.api} API on as it is"
    if lost := sorted(name for name in engine.settings.get("headers", {}) if name.lower() != "authorization"):
        return f"drops the header {', '.join(lost)}"
    if engine.prompt_form == "chat":
        if lost := sorted(key for key, value in body.items() if value is not None and key not in SGLANG_CHAT_FIELDS):
            return f"drops {', '.join(lost)} from a chat request"
        if body.get("top_k") == 0:
            return "rejects top_k=0 in a chat request (--set body=top_k=-1 may mean the same)"
    return None


def api_bases(router: str, engine: Engine, deployment: Deployment) -> tuple[str, ...]:
    """/v1, as in production, unless the router does harm there. A server of unknown make shows that to the probe."""
    if router != "vllm-router" or _must_read(deployment) or _needs_headers(engine):
        return ("/v1",)
    return (UNREAD_BASE,) if _harm_in_reading(engine) else ("/v1", UNREAD_BASE)


def _harm_in_reading(engine: Engine) -> str | None:
    """What vLLM's router does to these requests under /v1."""
    if engine.name == "transformers":
        return "adds fields that transformers rejects"
    if engine.api == "rerank":
        return "does not pass the rerank API on as it is"
    if engine.has_strict_tools and engine.api in (None, "chat"):
        return "drops strict from tools, which frees the replies from their grammar"
    return None


def _needs_headers(engine: Engine) -> bool:
    return bool(engine.api_key_env or engine.settings.get("headers"))


def _must_read(deployment: Deployment) -> bool:
    return deployment.policy == "cache_aware" or deployment.is_split


def _is_blind(engine: Engine, deployment: Deployment, owner: str | None) -> bool:
    """vLLM's router matches token ids. It has text turned into them by vLLM's routes, and else quietly goes by load."""
    return deployment.policy == "cache_aware" and owner != "vllm" and engine.prompt_form != "ids"
