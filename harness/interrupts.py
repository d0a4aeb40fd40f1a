"""Makes every way of ending a run behave as Ctrl-C does."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM, and the loss of the terminal, end a run as Ctrl-C does."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
            stack.enter_context(sent_again_if_lost(signal.SIGTERM, KeyboardInterrupt))
        yield


@contextlib.contextmanager
def sent_again_if_lost(
    number: signal.Signals, raises: type[BaseException], rearm: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """Python drops what a signal's handler raises if it lands in a finalizer, and the run would go on."""

    def send_again(lost: Any) -> None:
        if lost.exc_type is raises:
            rearm()
            threading.Timer(0.01, os.kill, (os.getpid(), number)).start()
        else:
            report(lost)

    report, sys.unraisablehook = sys.unraisablehook, send_again
    try:
        yield
    finally:
        sys.unraisablehook = report
