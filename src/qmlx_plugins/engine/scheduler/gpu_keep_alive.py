"""Keeps the weights resident on the GPU between turns.

After about 2.5 s without GPU work macOS drops their residency, and the next request pays for it.
"""

import math
import time

from qmlx_plugins.engine.model import Model
from qmlx_plugins.engine.scheduler.power import is_on_battery

INTERVAL_SECONDS = 1.0
TIMEOUT_SECONDS = 600.0  # since the latest request


class GpuKeepAlive:
    """Owned by the generation thread. Any thread may read `kernel_count`."""

    def __init__(self) -> None:
        self.kernel_count = 0
        self._request_at = self._kernel_at = -math.inf

    def record_request(self) -> None:
        self._request_at = self._kernel_at = time.monotonic()

    def run_if_due(self, model: Model) -> None:
        """Run one tiny kernel, if `model` is on Metal and the machine is on mains power."""
        now = time.monotonic()
        is_due = now - self._kernel_at >= INTERVAL_SECONDS
        is_recent = now - self._request_at < TIMEOUT_SECONDS
        if model.uses_metal and is_due and is_recent and not is_on_battery():
            self._kernel_at = now
            model.run_empty_kernel()
            self.kernel_count += 1
