"""One request to a running server. No proxy is used, and no redirect is followed."""

import os
from pathlib import Path
from typing import Any

import requests

from engines.headers import expanded, variables_in
from engines.launchers.spec import Running
from engines.server.reply_limit import HugeReply, bounded
from engines.spec import Engine, EngineError

TIMEOUT_S = 10.0
POLL_S = 0.1
_BODY_S = 4.0


def ask(method: str, running: Running, path: str, timeout_s: float = TIMEOUT_S) -> requests.Response:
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


def json_at(running: Running, path: str) -> dict[str, Any]:
    try:
        reply = ask("GET", running, path)
    except requests.RequestException:
        return {}
    return json_of(reply) if reply.status_code == 200 else {}


def json_of(reply: requests.Response) -> dict[str, Any]:
    try:
        return as_mapping(reply.json())
    except ValueError:
        return {}


def as_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
