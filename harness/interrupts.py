"""Makes every way of ending a run behave as Ctrl-C does."""

import contextlib
import functools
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
            stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
            sys.unraisablehook = functools.partial(interrupt_again, sys.unraisablehook)
        yield


def interrupt_again(report: Callable[[Any], object], lost: Any) -> None:
    """Python drops an interrupt that lands in a finalizer, and the run would go on."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
        report(lost)
