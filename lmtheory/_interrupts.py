"""Hearing every Ctrl-C.

Python drops an exception that is raised inside a finaliser or a callback of the garbage collector.
JAX has such a callback, and it is often the first Python to run after a long call into XLA. So
that is where a waiting signal's KeyboardInterrupt tends to be raised, and lost.
"""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

_DELAY = 0.02
"""The seconds until a lost signal comes again. Sent at once, it would be lost in the hook."""


@contextlib.contextmanager
def interruptible(by: signal.Signals = signal.SIGINT) -> Iterator[None]:
    """Work in which the KeyboardInterrupt of that signal is raised again if Python drops it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(signal.getsignal(by)):  # Then the signal raises nothing here.
        yield
        return
    before, timers = sys.unraisablehook, list[threading.Timer]()

    def send_again(lost: Any) -> None:
        if issubclass(lost.exc_type, KeyboardInterrupt):
            timers.append(threading.Timer(_DELAY, _thread.interrupt_main, [by]))
            timers[-1].start()
        else:
            before(lost)

    sys.unraisablehook = send_again
    try:
        yield
    finally:
        try:
            for timer in timers:  # If the work ends first, the interrupt must not hit what follows.
                timer.join()
        finally:
            sys.unraisablehook = before
