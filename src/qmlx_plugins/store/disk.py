"""The disk tier: a size-limited directory of checkpoint files that processes can share."""

import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import orjson
from filelock import FileLock, Timeout

from qmlx_plugins.store import directories, file_format, pruning, write_counter
from qmlx_plugins.store.disk_space import DiskSpace
from qmlx_plugins.store.eviction_log import EvictionLog, format_megabytes
from qmlx_plugins.store.file_format import (
    NO_LABEL,
    CheckpointFile,
    CorruptFileError,
    Label,
    ModelId,
)
from qmlx_plugins.store.health import Progress, get_disk_health, ignore_progress
from qmlx_plugins.store.index import (
    STALE_TIMESTAMP,
    DiskIndex,
    DiskMatch,
    fix_future_timestamps,
    select_evictions,
)
from qmlx_plugins.store.key_migrations import KeyMigrations
from qmlx_plugins.store.record_files import get_record_files
from qmlx_plugins.store.scanning import TRANSIENT_ERRORS, UNREADABLE, scan_files
from qmlx_plugins.support.errors import log
from qmlx_plugins.support.tokens import Tokens
from qmlx_plugins.types import Entry, Role

Ranker = Callable[[list[Entry]], list[Entry]]
FORMAT_DIRECTORY = f"v{file_format.VERSION}"
MAX_HEADER_BYTES = 512  # an upper bound for a file's fixed and JSON headers
TOKEN_ID_BYTES = 8  # in the key section of a KV file
ROW_SIZE_BYTES = 7  # an upper bound for one item of `row_bytes` in a JSON header
RECORD_BUDGET_DIVISOR = 4  # records may use the disk limit divided by this


@dataclass
class WriteRequest:
    """A checkpoint to write. A long one takes several requests, and the last has the state."""

    model_id: ModelId
    tokens: Tokens
    role: Role
    reused: bool
    used_at: float
    token_bytes: int
    state_bytes: int
    # The start, the end and one view per attention head, for each KV file.
    kv: list[tuple[int, int, list[memoryview]]] = field(default_factory=list)
    state: tuple[bytes, list[memoryview]] | None = None  # its metadata and arrays
    label: Label = NO_LABEL


class DiskTier:
    """Thread-safe. Changes are made under a file lock, after syncing with other processes.

    Only `match_prefix`, `list_entries`, `get_latest_prompt` and `set_limits` never block on the
    disk.
    """

    def __init__(self, store_directory: Path, rank: Ranker) -> None:
        self.directory = store_directory / directories.STORE_DIRECTORY_NAME / FORMAT_DIRECTORY
        self.lock_path = self.directory.with_suffix(".lock")
        self.is_waiting_for_lock = False
        self.loaded_models: list[ModelId] = []
        self.active_prompts: list[tuple[ModelId, Tokens]] = []
        self.written_bytes = self.written_today = 0
        self.index = DiskIndex()
        self.space = DiskSpace(store_directory)
        self.health = get_disk_health(store_directory)
        self.records = get_record_files(store_directory)
        self._configured_directory = store_directory
        self._rank_evictions = rank
        self._mutex = threading.RLock()  # for the index; never held during disk I/O
        self._write_lock = threading.Lock()
        self._modified_at: int | None = None
        self._stamp = b""
        self._unreadable: set[str] = set()
        self._eviction_log = EvictionLog()  # used only within `lock_for_write`
        self._migrations = KeyMigrations(self.directory)

    @property
    def nbytes(self) -> int:
        return self.index.nbytes + self.records.nbytes

    def set_limits(self, limit: int | None, keep_free: int | None) -> None:
        self.space.limit, self.space.keep_free = limit, keep_free
        self.records.budget_bytes = math.inf if limit is None else limit // RECORD_BUDGET_DIVISOR

    def match_prefix(self, model_id: ModelId, tokens: Tokens) -> DiskMatch:
        with self._mutex:
            return self.index.match_prefix(model_id, tokens)

    def list_entries(self) -> dict[Entry, CheckpointFile]:
        with self._mutex:
            return self.index.list_entries(self.loaded_models)

    def get_latest_prompt(self, model_id: ModelId) -> Tokens | None:
        """Return the tokens of the most recently used conversation."""
        with self._mutex:
            states = [
                file
                for file in self.index.files.values()
                if file.is_state and file.parent_file and file.model_id.key == model_id.key
            ]
            latest_state = max(
                states,
                key=lambda file: (file.reused or file.role == "ahead", file.used_at, file.end),
                default=None,
            )
            return (
                np.concatenate(self.index.get_token_segments(latest_state))
                if latest_state
                else None
            )

    def refresh_index(self, progress: Progress = ignore_progress) -> None:
        """Sync the index with other processes' changes, unless a write is in progress."""
        if self._write_lock.acquire(blocking=False):
            try:
                self._sync_index(progress)
            finally:
                self._write_lock.release()

    def refresh_usage(self, progress: Progress = ignore_progress) -> None:
        """Refresh the index, the clear events, the record sizes and the disk usage."""
        self.refresh_index(progress)
        self.records.clear_log.read_events()
        self.records.refresh_usage()
        self.space.measure_headroom(self.nbytes)
        self.written_today = write_counter.read_bytes_today(self._configured_directory)

    @contextmanager
    def lock_for_write(
        self, progress: Progress = ignore_progress, timeout: float = -1
    ) -> Iterator[None]:
        """Exclude all other writers, and sync the index. Raises `filelock.Timeout`."""
        directories.create_private_directory(self._configured_directory, FORMAT_DIRECTORY)
        with self._acquire_file_lock(timeout), self._write_lock:
            # A directory's ctime is too coarse to show a write that closely follows ours.
            stamp_path = self.directory.with_suffix(".stamp")
            stamp_path.touch(mode=0o600)
            with stamp_path.open("r+b") as stamp_file:
                if stamp_file.read() != self._stamp:
                    self._modified_at = None
                self._sync_index(progress)
                self._stamp = uuid.uuid4().bytes
                with suppress(OSError):  # a full disk must not prevent deletion
                    os.pwrite(stamp_file.fileno(), self._stamp, 0)
            try:
                yield
            except BaseException:
                self._modified_at = None  # the index may lack a file that could not be deleted
                raise
            self._modified_at = directories.get_change_time(self.directory)

    def delete_files(self, files_to_delete: Iterable[CheckpointFile]) -> None:
        for file in files_to_delete:
            with self._mutex:
                self.index.remove_file(file)
            (self.directory / file.name).unlink(missing_ok=True)

    def delete_model_files(self, keys: Collection[str]) -> None:
        """Delete the files of the models with these `keys`. Call within `lock_for_write`."""
        self.delete_files(
            [file for file in list(self.index.files.values()) if file.model_id.key in keys]
        )

    def discard_file(self, file: CheckpointFile, error: Exception) -> None:
        """Stop using `file`, whose read raised `error`. Delete it if it is corrupt."""
        with self._mutex:
            self.index.remove_file(file)
        if isinstance(error, FileNotFoundError):
            return
        log.warning("dropping checkpoint file %s: %s", file.name, str(error))
        if isinstance(error, CorruptFileError):
            with suppress(OSError):
                return self.delete_files([file])
        with self._mutex:
            self._unreadable.add(file.name)
            self.index.add_file(file, UNREADABLE)

    def mark_used(self, model_id: ModelId, tokens: Tokens) -> None:
        """Record that a request used the checkpoints along `tokens`."""
        for state in self.match_prefix(model_id, tokens).states[-1:]:
            state.reused = True
            self._set_used_at(state, time.time())

    def mark_stale(self, model_id: ModelId, tokens: Tokens, after: int) -> None:
        """Mark the unpinned states along `tokens` beyond position `after` for early eviction."""
        for state in self.match_prefix(model_id, tokens).states:
            if state.end > after and state.role != "pinned":
                self._set_used_at(state, STALE_TIMESTAMP)

    def enforce_limit(self) -> None:
        """Evict down to the limit. Call within `lock_for_write`."""
        self.records.enforce_limits()
        self._fix_future_timestamps()
        self._evict_for_write(0, None, set())

    def write_checkpoint(self, request: WriteRequest, progress: Progress = ignore_progress) -> bool:
        """Write the part of `request` that the disk lacks. Call within `lock_for_write`.

        Return False if it does not fit without evicting a higher-ranked file.
        """
        match, end = self.match_prefix(request.model_id, request.tokens), len(request.tokens)
        if match.length < (request.kv[0][0] if request.kv else end):
            return False  # the preceding KV was deleted since the request was built
        header_bytes = (len(request.kv) + 1) * MAX_HEADER_BYTES
        header_bytes += len(request.state[0]) if request.state else 0
        header_bytes += len(orjson.dumps(tuple(request.label)))
        header_bytes += sum(ROW_SIZE_BYTES * len(views) for *_, views in request.kv)
        kv_bytes = (end - match.length) * (request.token_bytes + TOKEN_ID_BYTES)
        needed_bytes = kv_bytes + request.state_bytes + header_bytes
        entry = Entry("disk", needed_bytes, request.used_at, request.role, end, end, request.reused)
        if not self._evict_for_write(needed_bytes, entry, {file for file, _ in match.kv}):
            return False
        parent_name, position = match.kv[-1][0].link_name if match.kv else "", match.length
        for kv_start, kv_end, views in request.kv:
            if kv_end > position:
                file = CheckpointFile(
                    request.model_id,
                    parent_name,
                    position,
                    kv_end,
                    tokens=request.tokens[position:kv_end].copy(),
                )
                new_views = [
                    view[len(view) // (kv_end - kv_start) * (position - kv_start) :]
                    for view in views
                ]
                file.row_bytes = [len(view) // (kv_end - kv_start) for view in views]
                self._write_file(
                    file, file.tokens.astype("<i8").tobytes(), new_views, time.time(), progress
                )
                parent_name, position = file.name, kv_end
        if request.state and position == end:
            self.delete_files(state for state in match.states if state.end == end)
            file = CheckpointFile(
                request.model_id,
                parent_name,
                end,
                end,
                request.role,
                request.reused,
                label=request.label,
            )
            self._write_file(file, *request.state, request.used_at, progress)
            self._prune_states(request)
        return True

    def _prune_states(self, request: WriteRequest) -> None:
        state_tokens = request.state_bytes // request.token_bytes if request.token_bytes else 0
        states = self.match_prefix(request.model_id, request.tokens).states
        for state in pruning.find_prunable_states(states, state_tokens):
            self.delete_files([state])
            entry = Entry("disk", state.nbytes, state.used_at, state.role, state.end)
            entry.stale = state.used_at <= STALE_TIMESTAMP
            self._eviction_log.record_eviction(entry, "an old state close to the previous one")

    @contextmanager
    def _acquire_file_lock(self, timeout: float) -> Iterator[None]:
        lock = FileLock(self.lock_path, mode=0o600)
        try:
            acquired_lock = lock.acquire(0)
        except Timeout:
            self.is_waiting_for_lock = True
            acquired_lock = lock.acquire(timeout)
        finally:
            self.is_waiting_for_lock = False
        with acquired_lock:
            yield

    def _write_file(
        self,
        file: CheckpointFile,
        key: bytes,
        payload: list[memoryview],
        created_at: float,
        progress: Progress,
    ) -> None:
        file.created_at = file.used_at = created_at
        file_format.write_file(self.directory, file, key, payload, progress)
        self.written_bytes += file.nbytes
        write_counter.add_written_bytes(self._configured_directory, file.nbytes)
        with self._mutex:
            self._unreadable.discard(file.name)
            self.index.add_file(file)

    def _evict_for_write(
        self, needed_bytes: int, incoming: Entry | None, protected: set[CheckpointFile]
    ) -> bool:
        """Evict files until `needed_bytes` fit. Return whether the write can proceed."""
        allowed_bytes = self.space.compute_allowance(self.nbytes, needed_bytes)
        if allowed_bytes is None and not incoming:
            allowed_bytes = self.space.limit  # the disk stays full, but the limit still applies
        if allowed_bytes is None or needed_bytes > allowed_bytes:
            return False
        excess_bytes = self.nbytes + needed_bytes - allowed_bytes
        if excess_bytes <= 0:
            return True
        # Free 1% extra, so that a full store is not ranked for every write.
        files_to_delete = self._plan_evictions(
            excess_bytes + allowed_bytes // 100, incoming, protected
        )
        if incoming and sum(file.nbytes for file in files_to_delete) < excess_bytes:
            return False
        is_low_on_space = allowed_bytes < self.space.effective_limit
        limit_reason = f"over the disk limit of {format_megabytes(self.space.effective_limit)}"
        for file, entry in files_to_delete.items():
            is_within_limit = self.nbytes + needed_bytes <= self.space.effective_limit
            if is_low_on_space and self.space.is_eviction_ineffective and is_within_limit:
                break
            with self.space.track_deletion(file.nbytes) if is_low_on_space else nullcontext():
                self.delete_files([file])
            if entry:
                is_for_space = is_low_on_space and is_within_limit
                reason = "free disk space below store.keep_free" if is_for_space else limit_reason
                self._eviction_log.record_eviction(entry, reason)
        return not (is_low_on_space and self.space.is_eviction_ineffective)

    def _plan_evictions(
        self, nbytes: int, incoming: Entry | None, protected: set[CheckpointFile]
    ) -> dict[CheckpointFile, Entry | None]:
        """Choose files that free `nbytes`: none in use, and none that outranks `incoming`.

        Each maps to its entry, or to None if it is KV that is deleted with its last state.
        """
        self._fix_future_timestamps()
        with self._mutex:
            entries = self.list_entries()
            for model_id, tokens in self.active_prompts:
                match = self.match_prefix(model_id, tokens)
                protected = protected | {file for file, _ in match.kv} | set(match.states[-1:])
        ranked = self._rank_evictions([*entries, incoming] if incoming else [*entries])
        lower_ranked = ranked[: ranked.index(incoming)] if incoming else ranked
        with self._mutex:
            files = select_evictions((entries[entry] for entry in lower_ranked), nbytes, protected)
        entry_by_file = {file: entry for entry, file in entries.items()}
        return {file: entry_by_file.get(file) for file in files}

    def _fix_future_timestamps(self) -> None:
        with self._mutex:
            files = list(self.index.files.values())
        timestamps = {file: file.used_at for file in files}
        for file, timestamp in fix_future_timestamps(timestamps).items():
            self._set_used_at(file, timestamp)

    def _set_used_at(self, state: CheckpointFile, timestamp: float) -> None:
        state.used_at = timestamp
        with suppress(OSError):
            os.utime(self.directory / state.name, (timestamp, timestamp))

    def _sync_index(self, progress: Progress) -> None:
        try:
            if (modified_at := directories.get_change_time(self.directory)) != self._modified_at:
                names = os.listdir(self.directory) if modified_at else []  # noqa: PTH208
                self._scan_files(set(names), progress)
                self._modified_at = modified_at
            self._adopt_legacy_files(progress)
        except OSError as error:
            self._modified_at = None
            if error.errno not in TRANSIENT_ERRORS:
                self._scan_files(set(), progress)
            if not isinstance(error, FileNotFoundError):
                raise

    def _adopt_legacy_files(self, progress: Progress) -> None:
        for model_id in self.loaded_models:
            legacy_key = model_id.legacy_key
            if self.index.has_model(legacy_key) and legacy_key not in self._migrations:
                self._migrations.add_alias(model_id)
                self._scan_files(set(self.index.files), progress)

    def _scan_files(self, names: set[str], progress: Progress) -> None:
        """Rebuild the index from the files in `names`. Only new files' headers are read."""
        with self._mutex:
            self._unreadable &= names
            indexed_files = [file for name, file in self.index.files.items() if name in names]
            reasons = {
                file: "" for file in indexed_files if file.checksum or file.name in self._unreadable
            }
        reasons |= scan_files(
            self.directory, sorted(names - {file.name for file in reasons}), progress
        )
        self._migrations.load_aliases(names)
        with self._mutex:
            for file in reasons:
                file.model_id = self._migrations.resolve_model_id(file.model_id)
            self._unreadable |= {
                file.name for file, reason in reasons.items() if reason == UNREADABLE
            }
            reasons |= {file: UNREADABLE for file in reasons if file.name in self._unreadable}
            self.index = DiskIndex(file for file, reason in reasons.items() if not reason)
            for file in filter(reasons.get, reasons):
                self.index.add_file(file, reasons[file])
