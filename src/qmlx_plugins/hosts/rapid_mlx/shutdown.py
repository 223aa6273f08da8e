"""Adds a timeout to the host's shutdown, and starts a shutdown on SIGHUP too."""

import signal
from typing import Any

from qmlx_plugins.hosts.common import signals
from qmlx_plugins.hosts.patching import patch_points
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches

DRAIN_FRACTION = 1 / 3  # of the shutdown timeout, during which running requests may finish


class ShutdownHandler:
    REQUIRED_SYMBOLS = (PatchPoint("uvicorn.config:Config", has="timeout_graceful_shutdown"),)

    def install_patches(self, server: Any) -> None:
        patch_points.apply_patches(self)
        signals.install_stop_handler(server.handle_exit, signal.SIGHUP)

    @patches("uvicorn.server:Server.handle_exit", "self, sig, frame")
    def _handle_exit(self, stop: HostCall, server: Any, sig: Any) -> None:
        signals.begin_shutdown(sig)
        server.config.timeout_graceful_shutdown = signals.STOP_TIMEOUT_SECONDS * DRAIN_FRACTION
        stop()
