"""The engines' own routers, each as an adapter. They are set to pass every request on once, and to hold none back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from engines.adapters.flags import refuse
from engines.catalog import NO_TELEMETRY
from engines.deployment import LOOPBACK
from engines.deployment.layout import Deployment
from engines.settings import BOOTSTRAP_PORT_OFFSET
from engines.spec import Adapter, Dialect, Engine, Launch, Site

_NO_LIMIT = str(1_000_000)


@dataclass(frozen=True)
class Routing:
    """What a router is told."""

    deployment: Deployment
    ports: tuple[int, ...]  # of the members
    model: str  # as they load it
    registry: str = ""  # the address at which they announce themselves, for a router that is not told of them

    def urls(self, role: str) -> list[tuple[str, int]]:
        pairs = zip(self.deployment.members, self.ports, strict=True)
        return [(f"http://{LOOPBACK}:{port}", port) for member, port in pairs if member.role == role]


@dataclass(frozen=True)
class Router:
    adapter: Adapter  # how it is installed and found
    command: Callable[[Routing, Engine, Site], list[str]]
    registry: Adapter | None = None  # starts before the members, which then find the router through it

    def adapter_for(self, routing: Routing) -> Adapter:
        return replace(self.adapter, launch=partial(_launch, partial(self.command, routing)))


def _launch(command: Callable[[Engine, Site], list[str]], engine: Engine, site: Site) -> Launch:
    # SGLang's would download the members' tokenizer, which it needs only for routes that are not measured.
    return Launch(commands=(tuple(command(engine, site)),), served_name="", env=NO_TELEMETRY | {"HF_HUB_OFFLINE": "1"})


def _shared_flags(routing: Routing, site: Site) -> list[str]:
    """SGLang's router is the ancestor of vLLM's, and these flags are the same in both."""
    replicas = [url for url, _ in routing.urls("replica")]
    return [
        *("--host", site.host, "--port", str(site.port)),
        *("--prometheus-host", LOOPBACK, "--prometheus-port", str(site.port + 1)),
        *(("--worker-urls", *replicas) if replicas else ()),
        *(word for url, _ in routing.urls("decode") for word in ("--decode", url)),
        *("--disable-retries", "--disable-circuit-breaker"),
        *("--request-timeout-secs", _NO_LIMIT, "--worker-startup-check-interval", "1"),
    ]


def _vllm(routing: Routing, engine: Engine, site: Site) -> list[str]:
    by_load = "power_of_two" if len(routing.ports) > 1 else "round_robin"  # it refuses to draw two out of one
    policy = {"least_loaded": by_load}.get(routing.deployment.policy, routing.deployment.policy)
    prefill = [word for url, _ in routing.urls("prefill") for word in ("--prefill", url)]
    return [
        *(site.python, "-m", "vllm_router.launch_router", *_shared_flags(routing, site), "--policy", policy),
        *(("--vllm-pd-disaggregation", "--kv-connector", "nixl", *prefill) if prefill else ()),
        # A member that is slow to answer a health check under load must keep its share.
        *("--health-failure-threshold", _NO_LIMIT, "--max-concurrent-requests", _NO_LIMIT, "--log-level", "error"),
    ]


def _sglang(routing: Routing, engine: Engine, site: Site) -> list[str]:
    # Its power_of_two goes by loads that it polls now and then. When no prefix can match, cache_aware picks the
    # member with the fewest open requests.
    by_load = routing.deployment.policy == "least_loaded"
    policy = ("cache_aware", "--cache-threshold", "1") if by_load else (routing.deployment.policy,)
    prefill = [
        word for url, port in routing.urls("prefill") for word in ("--prefill", url, str(port + BOOTSTRAP_PORT_OFFSET))
    ]
    return [
        *(site.python, "-m", "sglang_router.launch_router", *_shared_flags(routing, site), "--policy", *policy),
        *(("--pd-disaggregation", *prefill) if prefill else ()),
        *("--disable-health-check", "--shutdown-grace-period-secs", "0", "--log-level", "warn"),
    ]


def _xllm(routing: Routing, engine: Engine, site: Site) -> list[str]:
    if routing.deployment.policy != "round_robin":
        refuse(engine, f"router={routing.deployment.policy}", "With prefill and decode, xLLM takes round_robin.")
    return [
        *(site.program("xllm_master_serving"), "--server_host", site.host, "--http_server_port", str(site.port)),
        *("--rpc_server_port", str(site.port + 1), "--etcd_addr", routing.registry),
        *("--tokenizer_path", routing.model, "--load_balance_policy", "RR"),
        *(word for flag in ("http_server_", "rpc_server_", "") for word in (f"--{flag}max_concurrency", _NO_LIMIT)),
    ]


def _etcd(engine: Engine, site: Site) -> list[str]:
    clients, peers = (f"http://{site.host}:{port}" for port in (site.port, site.port + 1))
    return [
        *(site.program("etcd"), "--data-dir", f"{site.scratch}/etcd", "--listen-peer-urls", peers),
        *("--listen-client-urls", clients, "--advertise-client-urls", clients),
    ]


def _adapter(name: str, version: str, health: str, *, program: str | None = None, remedy: str = "") -> Adapter:
    """Without a program, it is the package of that name, which pip can install."""
    return Adapter(
        name=name,
        version=version,
        launch=partial(_launch, lambda engine, site: []),
        dialect=Dialect(health=health, metrics_path=None),
        program=program,
        packages=() if program else (name,),
        requirements=() if program else (f"{name}=={version}",),
        remedy=remedy or f"Run `harness engines install {name}`, or name its environment with --set router_venv=DIR.",
    )


_XLLM_REMEDY = "Put xllm-service's xllm_master_serving and etcd in one folder, and name it with --set router_venv=DIR."
_ETCD = replace(_adapter("etcd", "", "/health", program="etcd", remedy=_XLLM_REMEDY), launch=partial(_launch, _etcd))
ROUTERS = {
    router.adapter.name: router
    for router in (
        Router(_adapter("vllm-router", "0.1.17", "/health"), _vllm),
        Router(_adapter("sglang-router", "0.3.2", "/readiness"), _sglang),
        Router(_adapter("xllm-service", "", "", program="xllm_master_serving", remedy=_XLLM_REMEDY), _xllm, _ETCD),
    )
}
