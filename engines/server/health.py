"""Waits for a server to come up, and says why it has not."""

import time
from contextlib import suppress

import requests

from engines.launchers.spec import Running
from engines.redact import redact
from engines.server.ask import POLL_S, TIMEOUT_S, ask, key_remedy
from engines.server.models import find_models
from engines.server.reply_limit import EndlessReply
from engines.spec import EngineError


def wait_healthy(running: Running, timeout_s: float) -> None:
    """Waits until the server says that it is up. Only a real generation proves it: that is the probe's job."""
    deadline, label = time.monotonic() + timeout_s, running.engine.label
    while True:
        if ended := running.exited():
            cause = " It ran out of memory: lower max_context or memory_fraction." if ended.out_of_memory else ""
            who = f"{label} ({ended.part})" if ended.part else label
            raise EngineError(f"{who} exited with status {ended.code} while starting.{cause}")
        state = _why_not_ready(running, min(TIMEOUT_S, max(1.0, deadline - time.monotonic())))
        if state is None:
            return running.check_ports()
        if time.monotonic() >= deadline:
            raise EngineError(f"{label} was not ready after {timeout_s:g} s: {state}.")
        time.sleep(POLL_S)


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
        reply = ask("GET", running, path, timeout_s) if running.dialect else find_models(running, timeout_s)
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
            if ask("GET", member, "/health").status_code in (404, 405):
                reason = "has no route /health, and the routers take no server without one"
                raise EngineError(f"{running.engine.label} {reason}. Run it as one server.")
    if running.start_next():
        return "it is still starting"
    return None if running.is_listening(timeout_s) else "the router does not know all its members"


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return redact(getattr(error, "strerror", None) or str(error))
