"""Reads checkpoints on worker threads, and cancels a read from a disk that is too slow."""

import functools
import os
import time
from collections.abc import Callable
from contextlib import suppress

from qmlx_plugins.store import file_format
from qmlx_plugins.store.disk import DiskTier
from qmlx_plugins.store.file_format import CheckpointFile, CorruptFileError, ModelId
from qmlx_plugins.store.health import Progress, StallDetector
from qmlx_plugins.store.index import DiskMatch
from qmlx_plugins.store.layers import KV, CacheLayout, State
from qmlx_plugins.store.scanning import TRANSIENT_ERRORS
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.support.tokens import Tokens
from qmlx_plugins.support.worker_pool import WorkerPool

THREAD_COUNT = min(8, os.cpu_count() or 1)
READ_TIMEOUT_FACTOR = 2  # a canceled read costs a prefill, and a hard disk may have to spin up
BACKOFF_SECONDS = 15.0  # without reads, after one is canceled
REFRESH_INTERVAL_SECONDS = 0.25

# A file, and the `buffers` argument of `file_format.read_file`.
ReadJob = tuple[CheckpointFile, list[memoryview | int] | None]
_workers = WorkerPool("qmlx-reader")


class ReadError(Exception):
    """A read failed. The next lookup does not return the same hit."""


class _ReadCanceledError(Exception):
    pass


class _ParallelRead:
    """Reads files concurrently. The workers access jobs by index, so they never free a buffer."""

    def __init__(self, disk: DiskTier, jobs: list[ReadJob]) -> None:
        self.jobs = jobs
        self.keys: dict[int, bytes] = {}  # the key section of each job, by index
        self.stall_detector = StallDetector(READ_TIMEOUT_FACTOR)
        self.is_canceled = False
        self._disk = disk
        self._indexes = iter(range(len(jobs)))
        self.futures = [_workers.submit(self._run_worker) for _ in jobs[:THREAD_COUNT]]

    def _run_worker(self) -> None:
        with suppress(_ReadCanceledError):
            for index in self._indexes:
                self._record_progress(0)
                try:
                    self.keys[index] = file_format.read_file(
                        self._disk.directory, *self.jobs[index], self._record_progress
                    )
                except (OSError, CorruptFileError) as error:
                    if isinstance(error, OSError) and error.errno in TRANSIENT_ERRORS:
                        self._disk.health.report_io_error("reading", "read", error)
                        self.is_canceled = True
                    else:
                        self._disk.discard_file(self.jobs[index][0], error)
                    return

    def _record_progress(self, nbytes: int) -> None:
        if self.is_canceled:
            raise _ReadCanceledError
        self.stall_detector.record_progress(nbytes)


class DiskReader:
    """Owned by the generation thread. While the disk is failing, every lookup is a miss."""

    def __init__(self, disk: DiskTier) -> None:
        self._disk = disk
        # Retained, because only the generation thread may free its buffers.
        self._canceled_read: _ParallelRead | None = None
        self._backoff_until = 0.0
        self._refreshed_at = time.monotonic()
        self._start_refresh(disk.refresh_usage)

    def poll_usage(self) -> None:
        """Start a background refresh of the disk's usage if one is due. Never blocks."""
        self._is_backing_off()  # frees the buffers of a canceled read
        if not self._refresh_future.done():
            if self._stall_detector.is_stalled:
                self._disk.health.report_slow("refreshing")
        elif time.monotonic() - self._refreshed_at > REFRESH_INTERVAL_SECONDS:
            self._refreshed_at = time.monotonic()
            self._start_refresh(self._disk.refresh_usage)

    def sync_index(self) -> bool:
        """Load other processes' changes into the index. Return False if the disk stalls."""
        if self._stall_detector.wait_for_futures([self._refresh_future]):
            self._start_refresh(self._disk.refresh_index)
            if self._stall_detector.wait_for_futures([self._refresh_future]):
                return True
        self._disk.health.report_slow("refreshing")
        return False

    def match_prefix(self, model_id: ModelId, tokens: Tokens) -> DiskMatch:
        is_usable = not self._is_backing_off() and self.sync_index()
        return self._disk.match_prefix(model_id, tokens) if is_usable else DiskMatch(0, [], [])

    def read_checkpoint(
        self,
        layout: CacheLayout,
        match: DiskMatch,
        start: int,
        end: int,
        min_capacity: int,
        with_state: bool,
    ) -> tuple[KV | None, State | None]:
        """Read the KV from `start` to `end` and, if `with_state`, the state at `end`.

        The KV buffer holds at least `min_capacity` tokens. Raises ReadError.
        """
        jobs: list[ReadJob] = []
        kv = state = None
        if with_state:
            file = next(state for state in match.states if state.end == end)
            state = State.from_metadata(self._run_jobs([(file, None)])[0])
            jobs.append((file, [*state.get_views()]))
        if start < end:
            kv = layout.allocate_kv(end - start, min_capacity)
            jobs += _build_kv_jobs(kv, match, start, end)
        self._run_jobs(jobs)
        return kv, state

    def _run_jobs(self, jobs: list[ReadJob]) -> dict[int, bytes]:
        """Fill the buffers, and return each file's key section."""
        if self._is_backing_off():
            raise ReadError
        read, job_count = _ParallelRead(self._disk, jobs), len(jobs)
        if not read.stall_detector.wait_for_futures(read.futures):
            self._disk.health.report_slow("reading")
            read.is_canceled = True
        if read.is_canceled:
            self._canceled_read, self._backoff_until = read, time.monotonic() + BACKOFF_SECONDS
            raise ReadError
        jobs.clear()
        for future in read.futures:
            future.result()
        if len(read.keys) < job_count:
            raise ReadError
        return read.keys

    def _is_backing_off(self) -> bool:
        read = self._canceled_read
        if read and all(future.done() for future in read.futures):
            read.jobs.clear()
            if time.monotonic() >= self._backoff_until:
                self._canceled_read = None
                self._disk.health.clear_error("reading")
        return self._canceled_read is not None

    def _start_refresh(self, refresh: Callable[[Progress], None]) -> None:
        self._stall_detector = StallDetector()
        self._refresh_future = _workers.submit(
            functools.partial(self._run_refresh, refresh, self._stall_detector)
        )

    def _run_refresh(
        self, refresh: Callable[[Progress], None], stall_detector: StallDetector
    ) -> None:
        with log_exceptions("refreshing the store's index"):
            try:
                refresh(stall_detector.record_progress)
            except OSError as error:
                self._disk.health.report_io_error("refreshing", "read", error)
            else:
                self._disk.health.clear_error("refreshing")


def _build_kv_jobs(kv: KV, match: DiskMatch, start: int, end: int) -> list[ReadJob]:
    jobs: list[ReadJob] = []
    head_views = kv.get_head_views()
    for file, matched_end in match.kv:
        first, last = max(file.start, start), min(matched_end, end)
        buffers: list[memoryview | int] = []
        for view, token_bytes in head_views if first < last else ():
            target = view[(first - start) * token_bytes : (last - start) * token_bytes]
            buffers += [(first - file.start) * token_bytes, target, (file.end - last) * token_bytes]
        if buffers:
            jobs.append((file, buffers))
    return jobs
