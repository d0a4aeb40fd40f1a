"""Lets --resume notice that a masked value has changed, without a stored run that gives the value away."""

import contextlib
import functools
import hmac
import json
import os
import secrets
import tempfile
from pathlib import Path

from engines.redact import hidden_in_url, hidden_values
from engines.spec import Engine
from reports.store.files import state_folder


def hidden_digest(engine: Engine, seed: int | None) -> str | None:
    hidden = hidden_values(engine.command, dict(sorted(engine.settings.items())), engine.model)
    return digest_of([*hidden, *hidden_in_url(engine.url or "")], seed)


def digest_of(values: list[str], seed: int | None) -> str | None:
    """None if nothing is masked. The seed keeps two runs from showing that they share a secret."""
    if not values:
        return None
    return hmac.new(_key(key_path()), json.dumps([seed, values]).encode(), "sha256").hexdigest()[:16]


def key_path() -> Path:
    return state_folder() / "resume.key"


@functools.cache
def _key(path: Path) -> bytes:
    """Made on first use. Where it cannot be kept, it lasts for this process, and the run cannot be resumed."""
    key = secrets.token_bytes(32)
    with contextlib.suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:  # readable by its owner alone
                draft.write(key)
                os.link(draft.name, path)
    with contextlib.suppress(OSError):
        return path.read_bytes() or key
    return key
