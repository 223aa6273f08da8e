"""Computes how many bytes a store may hold, from its limit and the disk's minimum free space."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qmlx_plugins.store.health import get_disk_health

MAX_DEFAULT_LIMIT_BYTES = 200 * 10**9
DEFAULT_KEEP_FREE_BYTES = 5 * 10**9
SAMPLE_BYTES = 64 << 20  # deleted before checking whether deletion raises the free space
EVICTION_BACKOFF_SECONDS = 3600


class DiskSpace:
    """The size limits of one store. It blocks on the disk, so not for the generation thread."""

    def __init__(self, store_directory: Path) -> None:
        self.limit: int | None = None  # `store.disk_limit`
        self.keep_free: int | None = None  # `store.keep_free`
        self.default_limit = 0  # as last measured
        self._configured_directory = store_directory
        self._health = get_disk_health(store_directory)
        self._rejected_bytes = 0  # the size of the last write that found the disk full
        self._deleted_bytes = self._freed_bytes = 0
        self._backoff_until, self._backoff_threshold_bytes = 0.0, 0

    @property
    def effective_limit(self) -> int:
        return self.default_limit if self.limit is None else self.limit

    @property
    def is_eviction_ineffective(self) -> bool:
        """Whether recent deletions freed no space, as when a snapshot holds the files."""
        return time.monotonic() < self._backoff_until

    def measure_headroom(self, stored_bytes: int) -> int:
        """Return the free bytes minus `keep_free` (may be negative). Update `default_limit`."""
        total_bytes, free_bytes = self._get_disk_usage()
        self.default_limit = min((free_bytes + stored_bytes) // 4, MAX_DEFAULT_LIMIT_BYTES)
        default_keep_free = min(DEFAULT_KEEP_FREE_BYTES, total_bytes // 10)
        headroom_bytes = free_bytes - (
            default_keep_free if self.keep_free is None else self.keep_free
        )
        if free_bytes >= self._backoff_threshold_bytes:  # the deleted bytes were freed late
            self._backoff_until = 0.0
        if headroom_bytes >= self._rejected_bytes:
            self._health.clear_error("space")
        return headroom_bytes

    def compute_allowance(self, stored_bytes: int, needed_bytes: int) -> int | None:
        """Return the bytes that the store may hold; None if no eviction frees `needed_bytes`."""
        headroom_bytes = self.measure_headroom(stored_bytes)
        if needed_bytes <= headroom_bytes + (0 if self.is_eviction_ineffective else stored_bytes):
            if needed_bytes:
                self._health.clear_error("space")
            return min(self.effective_limit, stored_bytes + headroom_bytes)
        if self.limit is None or (self.limit > 0 and needed_bytes <= self.limit):
            self._rejected_bytes = needed_bytes
            self._health.report_full("space")
        return None

    @contextmanager
    def track_deletion(self, nbytes: int) -> Iterator[None]:
        """Measure how much free space the enclosed deletion of `nbytes` gains."""
        free_bytes_before = self._get_disk_usage()[1]
        yield
        free_bytes = self._get_disk_usage()[1]
        self._deleted_bytes += nbytes
        self._freed_bytes += free_bytes - free_bytes_before
        if self._deleted_bytes >= SAMPLE_BYTES:
            if 2 * self._freed_bytes < self._deleted_bytes:
                self._backoff_until = time.monotonic() + EVICTION_BACKOFF_SECONDS
                self._backoff_threshold_bytes = free_bytes + self._deleted_bytes // 2
            self._deleted_bytes = self._freed_bytes = 0

    def _get_disk_usage(self) -> tuple[int, int]:
        """Return the total and free bytes of the store's disk."""
        directory = self._configured_directory
        existing_path = next(path for path in (directory, *directory.parents) if path.exists())
        usage = shutil.disk_usage(existing_path)
        return usage.total, usage.free
