"""Decides which server gets which API key. A key goes to one host, unless the user names it for each."""

import os
import shlex
from urllib.parse import urlsplit

from msgspec import structs

from engines.headers import variables_in
from engines.launchers.url import host_and_port
from engines.server.ask import sent_headers
from engines.spec import Engine
from harness.errors import InputError


def assign_keys(engines: list[Engine], shared: str | None) -> list[Engine]:
    """`shared` is --api-key-env. It is for the run's URL if it has one, and else for the servers that it starts."""
    hosts = {origin(engine.url): engine for engine in engines if engine.url and not engine.api_key_env}
    if shared and len(hosts) > 1:
        labels = (engine.label for engine in hosts.values())
        remedy = shlex.join(word for label in labels for word in ("--set", f"{label}.api_key_env=NAME"))
        raise InputError(
            f"--api-key-env would send one key to {len(hosts)} hosts. "
            f"Leave it out, and name the variable of each server that needs a key: {remedy}"
        )
    has_url = any(engine.url for engine in engines)
    own = [engine.api_key_env or (shared if engine.url or not has_url else None) for engine in engines]
    used = [
        {name, *variables_in(engine.settings.get("headers", {}))} for engine, name in zip(engines, own, strict=True)
    ]
    every = {shared}.union(*used)
    return [
        structs.replace(engine, api_key_env=name, foreign_key_envs=tuple(sorted(filter(None, every - its))))
        for engine, name, its in zip(engines, own, used, strict=True)
    ]


def origin(url: str) -> tuple[str, str]:
    """Its scheme, and its host with any port but the scheme's own."""
    scheme = urlsplit(url.strip()).scheme if host_and_port(url) and "://" in url else "http"
    return scheme, (host_and_port(url) or "").lower().removesuffix(":443" if scheme == "https" else ":80")


def check_keys_are_set(engines: list[Engine], shared: str | None) -> None:
    """The name is not repeated, as it may be the key itself."""
    for engine in engines:
        if engine.api_key_env and not os.environ.get(engine.api_key_env):
            where = "--api-key-env" if engine.api_key_env == shared else f"The api_key_env of {engine.label}"
            raise InputError(f"{where} names a variable that is not set. Export the key, and give the variable's name.")
        sent_headers(engine)
