"""Keeps PyTorch's rendezvous store on loopback. Every Python process of an engine imports this file as it starts.

A TCPStore listens on every interface, whatever host it is given, unless it is handed a socket that is already bound.
No engine has a flag for that. This file runs in the engine's environment, so it uses only the standard library.
"""

import contextlib
import importlib.util
import os
import socket
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_POSITIONAL = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant")
_NODE = os.environ.get("HARNESS_NODE_ADDRESS", "")  # of an engine that spans nodes, whose store must be reached there
_ADDRESSES = {"127.0.0.1": "127.0.0.1", "localhost": "127.0.0.1", _NODE: _NODE}


def _bind_to_loopback(store_class: Any) -> None:
    original = store_class.__init__

    def init(self: Any, *args: Any, **options: Any) -> None:
        options |= dict(zip((*_POSITIONAL, "master_listen_fd", "use_libuv"), args))  # noqa: B905 - may be fewer
        address = _ADDRESSES.get(options.get("host_name", ""))
        if address and options.get("is_master") and options.get("master_listen_fd") is None:
            # If the port is taken, PyTorch either shares this process's own store on it or raises its usual error.
            with contextlib.suppress(OSError):
                listener = socket.create_server((address, options["port"]))
                options["port"] = listener.getsockname()[1]
                options["master_listen_fd"] = listener.detach()
        original(self, **options)

    store_class.__init__ = init


class _WhenImported:
    """Waits for the engine to import torch.distributed: importing it here would slow every helper process."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch.distributed" or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            if hasattr(module, "TCPStore"):
                _bind_to_loopback(module.TCPStore)

        loader.exec_module = exec_module
        return spec


def _run_the_environments_own() -> None:
    """Python imports only the first sitecustomize on its path, which is this one."""
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _WhenImported())
    _run_the_environments_own()
