"""The life of the HTTP process."""

import asyncio
import gc
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from aiohttp import web

from engines.llmeng.api.chat import load_chat_template
from engines.llmeng.api.link import Link, step_loop
from engines.llmeng.api.routes import Api
from engines.llmeng.api.text import load_tokenizer
from engines.llmeng.config import ModelConfig
from engines.llmeng.messages import Refused, Start
from engines.llmeng.scheduling.grammars import Grammars
from engines.llmeng.settings import Settings, StartError

BACKLOG = 16_384
OPEN_FILES = 65_536


def serve(settings: Settings, config: ModelConfig, folder: Path) -> int:
    """Serve until SIGTERM or SIGINT, and return the exit status."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Most calls have one text; a pool would only spin.
    with _bind(settings.host, settings.port) as listener, step_loop(Start(settings, config, str(folder))) as channel:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
        return asyncio.run(_serve(listener, channel, config, folder))


def _bind(host: str, port: int) -> socket.socket:
    """Claim the port before the slow part of starting. Connections are refused until the engine is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise StartError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from error
    return listener


async def _serve(listener: socket.socket, channel: socket.socket, config: ModelConfig, folder: Path) -> int:
    tokenizer, template = load_tokenizer(folder), load_chat_template(folder)
    grammars = Grammars(folder, config)
    loop = asyncio.get_running_loop()
    _, link = await loop.create_unix_connection(Link, sock=channel)
    asked_to_stop = asyncio.Event()

    def stop() -> None:
        asked_to_stop.set()
        link.close()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)

    stopped = asyncio.ensure_future(link.stopped.wait())
    either: list[asyncio.Future[Any]] = [link.started, stopped]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if link.started.done():
        ready = link.started.result()
        if isinstance(ready, Refused):
            raise StartError(ready.reason)
        api = Api(link, ready, config, tokenizer, template, grammars)
        app = api.application(os.environ.get("LLMENG_API_KEY", ""))
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        site = web.SockSite(runner, listener, backlog=BACKLOG)
        gc.freeze()
        await site.start()
        settings = ready.settings
        print(
            f"llmeng: serving {settings.served_name} at {site.name} ({settings.device}, {settings.dtype}, "
            f"context {settings.max_context}, cache of {ready.cache_tokens} tokens)",
            file=sys.stderr,
        )
        await stopped
        await runner.cleanup()
    if asked_to_stop.is_set():
        return 0
    print("llmeng: the step loop died; its error, if it had one, is above", file=sys.stderr)
    return 1
