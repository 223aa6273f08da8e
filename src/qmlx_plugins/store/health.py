"""Detects a stalled disk, and reports a store's disk errors to the user."""

import functools
import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent import futures
from pathlib import Path
from typing import Any

from qmlx_plugins.support import problems

STALL_TIMEOUT_SECONDS = 5.0
MIN_PROGRESS_BYTES = 32 << 20  # per timeout; below this rate, a prefill is faster than a read
POLL_SECONDS = 0.05

Progress = Callable[[int], None]  # receives the number of bytes just transferred


def ignore_progress(nbytes: int) -> None:
    """The `Progress` callback for disk access that no server waits for."""


class StallDetector:
    """Detects that disk I/O on other threads transfers too few bytes per timeout."""

    def __init__(self, timeout_factor: float = 1) -> None:
        self._timeout_seconds = timeout_factor * STALL_TIMEOUT_SECONDS
        self._min_bytes = timeout_factor * MIN_PROGRESS_BYTES
        self._transferred_bytes, self._window_started_at = 0, time.monotonic()

    def record_progress(self, nbytes: int) -> None:
        self._transferred_bytes += nbytes
        if self._transferred_bytes >= self._min_bytes:
            self._transferred_bytes, self._window_started_at = 0, time.monotonic()

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._window_started_at > self._timeout_seconds

    def wait_for_futures(
        self, pending: Collection[futures.Future[Any]], deadline: float = math.inf
    ) -> bool:
        """Return whether all of `pending` finished before a stall or the monotonic `deadline`."""
        while not all(future.done() for future in pending):
            if self.is_stalled or time.monotonic() >= deadline:
                return False
            futures.wait(pending, POLL_SECONDS)
        return True


class DiskHealth:
    """The current errors of one store's disk, by task. Thread-safe.

    One disk failure makes several tasks fail, so only the first error is reported.
    """

    def __init__(self, store_directory: Path) -> None:
        self._configured_directory = store_directory
        self._errors: dict[str, str] = {}  # by task
        self._lock = threading.Lock()

    def report_io_error(self, task: str, verb: str, error: OSError) -> None:
        self._set_error(
            task,
            f"cannot {verb} the store in {self._configured_directory} ({error.strerror or error}); "
            "serving from memory. Fix that directory, or change store.dir and restart.",
        )

    def report_slow(self, task: str) -> None:
        self._set_error(
            task,
            f"the disk of {self._configured_directory} is too slow or does not answer; serving "
            "from memory until it does. Check that disk, or change store.dir and restart.",
        )

    def report_locked(self, task: str, lock_path: Path) -> None:
        self._set_error(
            task,
            f"another process holds {lock_path}, so no checkpoint is saved; serving from memory. "
            "Resume or end that process: it may be a server stopped with Ctrl-Z.",
        )

    def report_full(self, task: str) -> None:
        self._set_error(
            task,
            f"the disk of {self._configured_directory} is too full for more checkpoints. Free "
            "some space (on a Mac, local snapshots may hold it), or lower store.keep_free.",
        )

    def clear_error(self, task: str) -> None:
        if task in self._errors:
            self._set_error(task, "")

    def _is_healthy(self) -> bool:
        return not self._errors

    def _set_error(self, task: str, text: str) -> None:
        key = f"store {self._configured_directory}"
        with self._lock:
            updated = self._errors | {task: text}
            self._errors = {name: error for name, error in updated.items() if error}
            if self._errors:
                problems.report_problem(
                    key, next(iter(self._errors.values())), until=self._is_healthy
                )
            else:
                problems.clear_problem(key)


@functools.cache
def get_disk_health(store_directory: Path) -> DiskHealth:
    return DiskHealth(store_directory)
