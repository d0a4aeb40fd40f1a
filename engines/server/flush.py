"""Empties a server's prefix cache."""

import time
from contextlib import suppress

import requests

from engines.launchers.spec import Running
from engines.server.ask import POLL_S, ask, json_at, json_of
from engines.server.models import server_dialect
from engines.spec import Dialect

_FLUSH_WAIT_S = 3.0


def flush_cache(running: Running) -> bool:
    """Whether the server confirms that its prefix cache is now empty."""
    if running.members:
        return all(map(flush_cache, running.members))
    dialect = server_dialect(running)
    if dialect.flush is None:
        # An unknown server may have vLLM's route. A bare 200 could be a catch-all's, so it must say so too.
        with suppress(requests.RequestException):
            return dialect == Dialect() and json_of(ask("POST", running, "/reset_prefix_cache")).get("success") is True
        return False
    slots = json_at(running, dialect.info or "").get("total_slots") if "{slot}" in dialect.flush else 1
    if not isinstance(slots, int) or slots < 1:
        return False
    paths = [dialect.flush.format(slot=slot) for slot in range(slots)]
    return all(_flush(running, path) for path in paths)


def _flush(running: Running, path: str) -> bool:
    deadline = time.monotonic() + _FLUSH_WAIT_S  # engines refuse until the last request has let go of its blocks
    while True:
        try:
            reply = ask("POST", running, path)
        except requests.RequestException:
            return False
        if reply.status_code == 200 and json_of(reply).get("success") is not False:
            return True
        if reply.status_code not in (200, 400) or time.monotonic() > deadline:
            return False
        time.sleep(POLL_S)
