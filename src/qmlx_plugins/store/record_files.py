"""The files of plugins' records: written in the background, read with a timeout, size-limited."""

import atexit
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from qmlx_plugins.store import directories
from qmlx_plugins.store.clear_log import ClearLog
from qmlx_plugins.store.health import StallDetector, get_disk_health
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.support.worker_pool import WorkerPool, WorkerTimeoutError

DIRECTORY_SUFFIX = "-v1"  # of a kind's directory
OWNERS_DIRECTORY = "record-owners"  # KIND.KEY lists the tags of the conversations that wrote it
CONTENT_ADDRESSED_KINDS = ("preambles",)  # every owner of such a record wrote all of it
MAX_OWNERS = 256
TIMEOUT_SECONDS = 2.0  # for a read, and for a flush
RETRY_SECONDS = 5.0

Encode = Callable[[], bytes]
_workers = WorkerPool("qmlx-records-reader")


class RecordFile(NamedTuple):
    kind: str
    key: str
    nbytes: int
    written_at: float


@dataclass
class RecordWrite:
    kind: str
    key: str
    encode: Encode | None  # None deletes the record
    clear_count: int  # the clear events that preceded it
    conversation_tag: str = ""


_collected_writes: ContextVar[list[RecordWrite] | None] = ContextVar("writes", default=None)


class RecordFiles:
    """The records of one store. Thread-safe.

    `read_record`, `write_record`, `submit_write` and `flush` block for TIMEOUT_SECONDS at most. The
    other methods access the disk without a timeout.
    """

    def __init__(self, store_directory: Path) -> None:
        self.budget_bytes = math.inf  # bytes, for all kinds together
        self.limits: dict[str, int] = {}  # the maximum record count, by kind
        self.nbytes = 0
        self.write_count = 0
        self._configured_directory = store_directory
        self._root = store_directory / directories.STORE_DIRECTORY_NAME
        self._health = get_disk_health(store_directory)
        self.clear_log = ClearLog(store_directory)
        self._invalidation_count = 0
        self._pending: dict[str, dict[str, RecordWrite]] = {}  # by kind and key
        self._condition = threading.Condition()  # guards `_pending`; never held during disk I/O
        self._writer: threading.Thread | None = None
        self._stall_detector: StallDetector | None = None  # of the write in progress
        self._stalled_read: Future[Any] | None = None
        self._listing_lock = threading.RLock()  # guards the listing
        self._listing: dict[str, dict[str, RecordFile]] = {}
        self._listed_at: dict[str, int] = {}

    @property
    def generation(self) -> int:
        """Changes whenever copies of records in memory may hold cleared text."""
        return self.clear_log.event_count + self._invalidation_count

    def read_record(self, kind: str, key: str) -> bytes | None:
        with self._condition:
            write = self._pending.get(kind, {}).get(key)
            if write and not self._is_cleared(write):
                return write.encode() if write.encode else None
        if self._stalled_read is None or self._stalled_read.done():
            try:
                return _workers.call_with_timeout(
                    (self._get_directory(kind) / key).read_bytes, TIMEOUT_SECONDS
                )
            except WorkerTimeoutError as timeout_error:
                self._stalled_read = timeout_error.future
                self._health.report_slow("reading records")
                timeout_error.future.add_done_callback(
                    lambda _: self._health.clear_error("reading records")
                )
            except OSError:
                pass
        return None

    def write_record(self, kind: str, key: str, encode: Encode | None) -> None:
        write = RecordWrite(kind, key, encode, self.clear_log.event_count)
        if (collected := _collected_writes.get()) is None:
            self.submit_write(write)
        else:
            collected.append(write)

    def invalidate_copies(self) -> None:
        """Discard the records that hooks hold in memory, after they saw a cleared request."""
        self._invalidation_count += 1

    def submit_write(self, write: RecordWrite) -> None:
        with self._condition:
            pending = self._pending.setdefault(write.kind, {})
            pending.pop(write.key, None)
            pending[write.key] = write
            if len(pending) > 2 * self.limits[write.kind]:  # writes are failing or stalled
                del pending[next(iter(pending))]
            if self._writer is None:
                self._writer = threading.Thread(
                    target=self._run_writer, name="qmlx-records", daemon=True
                )
                self._writer.start()
                atexit.register(self.flush)
            if self._is_stalled():
                self._health.report_slow("writing records")
            self._condition.notify_all()

    def flush(self) -> None:
        with self._condition:
            self._condition.wait_for(
                lambda: not any(self._pending.values()) or self._is_stalled(), TIMEOUT_SECONDS
            )

    def refresh_usage(self) -> None:
        """Update the listing with the records that other processes wrote and deleted."""
        with self._listing_lock:
            kinds = {
                directory.name.removesuffix(DIRECTORY_SUFFIX)
                for directory in self._root.glob(f"*{DIRECTORY_SUFFIX}/")
            }
            for kind in kinds | set(self._listing):
                if self._listed_at.get(kind) != (changed_at := self._get_change_time(kind)):
                    self._listing[kind] = self._scan_directory(kind)
                    self._listed_at[kind] = changed_at
                    self.nbytes = sum(file.nbytes for file in self.list_files())

    def list_files(self) -> list[RecordFile]:
        """Return the records as of the last `refresh_usage`."""
        with self._listing_lock:
            return [file for files in self._listing.values() for file in files.values()]

    def delete_files(self, files_to_delete: Iterable[RecordFile]) -> None:
        with self._listing_lock:
            for file in files_to_delete:
                (self._get_directory(file.kind) / file.key).unlink(missing_ok=True)
                self._get_owners_path(file.kind, file.key).unlink(missing_ok=True)
                self._update_listing(file.kind, file.key, None)

    def belongs_to(
        self, record: RecordFile, tags: Collection[str], excluded_tags: Collection[str]
    ) -> bool:
        """Whether a conversation in `tags` wrote `record`, and none in `excluded_tags` did."""
        owners = set(self._read_owners(record.kind, record.key))
        is_exclusive = record.kind in CONTENT_ADDRESSED_KINDS or owners.isdisjoint(excluded_tags)
        return is_exclusive and not owners.isdisjoint(tags)

    def create_lock(self, timeout: float = -1) -> FileLock:
        """Return the file lock that serializes a server's record writes with `cache clear`."""
        return FileLock(self._root / "records.lock", timeout, mode=0o600)

    def enforce_limits(self) -> None:
        """Delete the oldest records, down to each kind's limit and to `budget_bytes`."""
        with self._listing_lock:
            self.refresh_usage()
            for kind, files in self._listing.items():
                if len(files) > (limit := self.limits.get(kind, len(files))):
                    self.delete_files(_sort_oldest_first(files.values())[: -(limit - limit // 8)])
            if self.nbytes <= self.budget_bytes:
                return
            for file in _sort_oldest_first(self.list_files()):
                if self.nbytes > self.budget_bytes:
                    self.delete_files([file])

    def _is_cleared(self, write: RecordWrite) -> bool:
        return write.clear_count < self.clear_log.event_count

    def _is_stalled(self) -> bool:
        return self._stall_detector is not None and self._stall_detector.is_stalled

    def _run_writer(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: any(self._pending.values()))
                queued_writes = [
                    write for pending in self._pending.values() for write in pending.values()
                ]
            for write in queued_writes:
                if not self._try_write(write):
                    time.sleep(RETRY_SECONDS)
                    break
                with self._condition:
                    if self._pending[write.kind].get(write.key) is write:
                        del self._pending[write.kind][write.key]
                    self._condition.notify_all()

    def _try_write(self, write: RecordWrite) -> bool:
        """Return False if `write` must be retried."""
        self._stall_detector = StallDetector()
        with log_exceptions("saving a record"):
            try:
                self._write_file(write)
            except OSError as error:
                self._health.report_io_error("writing records", "write", error)
                return False
            finally:
                self._stall_detector = None
        self._health.clear_error("writing records")
        return True

    def _write_file(self, write: RecordWrite) -> None:
        kind, key, data = write.kind, write.key, write.encode() if write.encode else None
        if data is None or len(data) > self.budget_bytes:
            self.refresh_usage()
            return self.delete_files([RecordFile(kind, key, 0, 0)])
        directory = directories.create_private_directory(
            self._configured_directory, kind + DIRECTORY_SUFFIX
        )
        # In this order, so that `refresh_usage` never waits for the file lock.
        with self.create_lock(), self._listing_lock:
            self.clear_log.read_events()
            if self._is_cleared(write):
                return None
            self.refresh_usage()
            self._add_owner(write)
            _replace_if_changed(directory / key, data)
            self._update_listing(kind, key, RecordFile(kind, key, len(data), time.time()))
            self.enforce_limits()
            self.write_count += 1

    def _add_owner(self, write: RecordWrite) -> None:
        """Add the tag of `write` to its record's owners. With no tag, the owners become unknown."""
        path = self._get_owners_path(write.kind, write.key)
        if not write.conversation_tag:
            path.unlink(missing_ok=True)
        elif write.conversation_tag not in (owners := self._read_owners(write.kind, write.key)):
            directories.create_private_directory(self._configured_directory, OWNERS_DIRECTORY)
            owners = [*owners, write.conversation_tag][-MAX_OWNERS:]
            directories.replace_file(path, "\n".join(owners).encode())

    def _read_owners(self, kind: str, key: str) -> list[str]:
        with suppress(FileNotFoundError):
            return self._get_owners_path(kind, key).read_text(errors="replace").split()
        return []

    def _get_owners_path(self, kind: str, key: str) -> Path:
        return self._root / OWNERS_DIRECTORY / f"{kind}.{key}"

    def _update_listing(self, kind: str, key: str, file: RecordFile | None) -> None:
        """Record this process's own change, so that the directory need not be scanned again."""
        files = self._listing.setdefault(kind, {})
        previous = files.pop(key, None)
        if file:
            files[key] = file
        self.nbytes += (file.nbytes if file else 0) - (previous.nbytes if previous else 0)
        self._listed_at[kind] = self._get_change_time(kind)

    def _scan_directory(self, kind: str) -> dict[str, RecordFile]:
        files = {}
        with suppress(FileNotFoundError), os.scandir(self._get_directory(kind)) as entries:
            for entry in (entry for entry in entries if entry.is_file(follow_symlinks=False)):
                with suppress(FileNotFoundError):  # another process has just deleted it
                    stat = entry.stat()
                    files[entry.name] = RecordFile(kind, entry.name, stat.st_size, stat.st_mtime)
        return files

    def _get_change_time(self, kind: str) -> int:
        return directories.get_change_time(self._get_directory(kind))

    def _get_directory(self, kind: str) -> Path:
        return self._root / f"{kind}{DIRECTORY_SUFFIX}"


@contextmanager
def collect_writes() -> Iterator[list[RecordWrite]]:
    """Collect this thread's record writes in a list, for the caller to submit or discard."""
    writes: list[RecordWrite] = []
    token = _collected_writes.set(writes)
    try:
        yield writes
    finally:
        _collected_writes.reset(token)


@functools.cache
def get_record_files(store_directory: Path) -> RecordFiles:
    """Return the store's single instance, which the engine and the plugins share."""
    return RecordFiles(store_directory)


def _sort_oldest_first(files: Iterable[RecordFile]) -> list[RecordFile]:
    """Sort by `written_at`. A future time sorts first, or it would outlast every new record."""
    now = time.time()
    return sorted(files, key=lambda file: file.written_at if file.written_at <= now + 1 else 0)


def _replace_if_changed(path: Path, data: bytes) -> None:
    with suppress(OSError):
        if path.stat().st_size == len(data) and path.read_bytes() == data:
            return os.utime(path)  # only its timestamp needs updating
    directories.replace_file(path, data)
