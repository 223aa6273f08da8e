"""Handles stop signals: the first saves the cache within a timeout; a second exits at once."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.support.errors import log

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
STOP_TIMEOUT_SECONDS = 15.0  # launchd kills a service after 20
THREAD_EXIT_SECONDS = 0.2


def install_stop_handler(handler: Callable[[int, FrameType | None], None], *numbers: int) -> None:
    """Install `handler` for each signal in `numbers` that is not ignored, as by nohup."""
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)


def begin_shutdown(number: int) -> None:
    """Start the stop timeout, and let a second signal kill the process. Call from a handler."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a closing terminal sends it more than once
    timer = threading.Timer(STOP_TIMEOUT_SECONDS, _force_exit, [number])
    timer.daemon = True
    timer.start()


def save_before_exit(engine: Engine) -> None:
    """Make stop signals wait for the generation thread to save. For a host with no handler."""
    previous_handlers = {int(number): signal.getsignal(number) for number in STOP_SIGNALS}

    def handle_signal(number: int, frame: FrameType | None) -> None:
        begin_shutdown(number)
        log.info("qmlx-plugins is saving the cache")
        engine.stop_requested.set()
        while engine.model and not engine.stopped.wait(0.05):
            pass
        # MLX frees a thread's data after Python has joined it, and aborts if Python has exited.
        time.sleep(THREAD_EXIT_SECONDS)
        if callable(previous_handler := previous_handlers[number]):
            previous_handler(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    install_stop_handler(handle_signal, *STOP_SIGNALS)


def _force_exit(number: int) -> None:
    log.error("qmlx-plugins ends the server, which did not stop within %g s", STOP_TIMEOUT_SECONDS)
    os._exit(128 + number)
