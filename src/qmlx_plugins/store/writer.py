"""Writes checkpoints from memory to disk on a background thread, one bounded batch at a time."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread

from qmlx_plugins.store.clear_log import ClearEvent
from qmlx_plugins.store.disk import DiskTier, WriteRequest
from qmlx_plugins.store.health import StallDetector
from qmlx_plugins.store.memory import Checkpoint, KVTree
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.support.tokens import Tokens, count_common_prefix, has_prefix, is_on_path
from qmlx_plugins.types import Reason, Write

BATCH_BYTES = 256 << 20  # the most KV that is copied and queued at one time
FILE_BYTES = 64 << 20  # the maximum size of a KV file, like FILE_TOKENS
FILE_TOKENS = 8192
IDLE_SECONDS = 60
RETRY_SECONDS = 1.0  # the first delay after a failure; it doubles with each
MAX_RETRY_SECONDS = 30.0
MAX_PENDING_OPERATIONS = 128

WriteCandidate = tuple[KVTree, Checkpoint, Reason]


@dataclass
class WriteBatch:
    """One unit of work for the writer thread. `requests` and `candidates` are parallel lists."""

    requests: list[WriteRequest] = field(default_factory=list)
    candidates: list[WriteCandidate] = field(default_factory=list)
    pending_operations: list[Callable[[], None]] = field(default_factory=list)
    future: Future[list[bool]] = field(default_factory=Future)
    stall_detector: StallDetector = field(default_factory=StallDetector)
    nbytes: int = 0
    has_failed: bool = False
    keys_to_delete: set[str] = field(default_factory=set)  # emptied once their files are deleted
    applied_clear_count: int = 0
    is_outdated: bool = False  # the store was cleared after the batch was made


def _describe_write(
    reason: Reason, tree: KVTree, checkpoint: Checkpoint, state_end: int, kv_end: int
) -> Write:
    """Build the `Write` for `checkpoint`, whose prefix on disk ends at `state_end` and `kv_end`."""
    end, state_tokens = len(checkpoint.tokens), tree.namespace.layout.state_tokens
    # KV is stored only for a state, so KV that covers `checkpoint` belongs to a later one.
    return Write(reason, checkpoint.role, True, end - state_end, state_tokens, end, kv_end >= end)


class DiskWriter:
    """The generation thread builds and frees each batch. The writer thread sees only its bytes."""

    def __init__(self, disk: DiskTier, allow: Callable[[Write], bool]) -> None:
        self.copy_limit = BATCH_BYTES  # lower where the device has little free memory
        self.pending_operations: list[Callable[[], None]] = []  # run with the next batch
        self.applied_clear_count = 0  # the clear events that the memory tier reflects
        self.blocked_prompts: list[Tokens] = []  # of running requests that were cleared
        self._keys_to_delete: set[str] = set()  # unlike `pending_operations`, never dropped
        self._disk, self._allows_write = disk, allow
        self._batch: WriteBatch | None = None
        self._retry_at: float | None = None  # set while the last batch has failed
        self._retry_seconds = RETRY_SECONDS
        # Not an executor: those refuse work once the interpreter begins to exit.
        self._queue: SimpleQueue[WriteBatch] = SimpleQueue()
        Thread(target=self._run_loop, name="qmlx-writer", daemon=True).start()

    @property
    def max_batch_bytes(self) -> int:
        return min(BATCH_BYTES, self.copy_limit)

    @property
    def is_busy(self) -> bool:
        return self._batch is not None

    @property
    def is_healthy(self) -> bool:
        """Whether a checkpoint that is submitted now can be expected to reach the disk."""
        is_stalled = (
            self._batch and self._batch.stall_detector.is_stalled and not self._batch.future.done()
        )
        return not is_stalled and self._retry_at is None and self._disk.space.limit != 0

    def get_unapplied_clears(self) -> list[ClearEvent]:
        """Return the clear events not yet applied to memory. They block all checkpoint writes."""
        return self._disk.records.clear_log.events[self.applied_clear_count :]

    def schedule_deletion(self, keys: Iterable[str]) -> None:
        """Delete the files of the models with these `keys`, before any later write."""
        self._keys_to_delete.update(keys)

    def schedule_writes(self, trees: list[KVTree]) -> None:
        """Start a batch of the writes that are due, unless one is in progress. Never blocks."""
        del self.pending_operations[:-MAX_PENDING_OPERATIONS]
        if not self.wait_for_batch(deadline=0):
            return
        if self._retry_at is not None:
            if time.monotonic() >= self._retry_at:  # probe the directory before copying any KV
                self.pending_operations.append(self._disk.enforce_limit)
                self._start_batch([])
            return
        candidates: list[WriteCandidate] = []
        for tree in trees:
            for checkpoint in sorted(
                tree.checkpoints, key=lambda checkpoint: len(checkpoint.tokens)
            ):
                is_idle = not tree.is_leased and time.time() - checkpoint.used_at > IDLE_SECONDS
                reason: Reason = (
                    "periodic" if checkpoint.is_urgent else "idle" if is_idle else "turn"
                )
                candidates.append((tree, checkpoint, reason))
        self._start_batch(candidates)

    def flush_candidates(self, candidates: list[WriteCandidate], deadline: float) -> None:
        """Write the `candidates` that the policy allows, until a failure, a stall or `deadline`."""
        can_continue = self.wait_for_batch(deadline)
        while can_continue and time.monotonic() < deadline and self._start_batch(candidates):
            can_continue = self.wait_for_batch(deadline) and self._retry_at is None

    def wait_for_batch(self, deadline: float = math.inf) -> bool:
        """Wait for the current batch. Return False on a stall or at the monotonic `deadline`."""
        batch, disk = self._batch, self._disk
        if batch is None:
            return True
        if not batch.stall_detector.wait_for_futures([batch.future], deadline):
            if batch.stall_detector.is_stalled and disk.is_waiting_for_lock:
                disk.health.report_locked("waiting", disk.lock_path)
            elif batch.stall_detector.is_stalled:
                disk.health.report_slow("waiting")
            return False
        disk.health.clear_error("waiting")
        self._batch = None
        self._finish_batch(batch)
        return True

    def has_saved(self, tree: KVTree) -> bool:
        """Return whether the disk holds `tree`, except what the policy would not write."""
        model_id, layout = tree.namespace.model_id, tree.namespace.layout
        unsaved_writes = []
        for checkpoint in tree.checkpoints:
            match = self._disk.match_prefix(model_id, checkpoint.tokens)
            if (state_end := match.get_last_state_end()) < len(checkpoint.tokens):
                unsaved_writes.append(
                    _describe_write("leaving", tree, checkpoint, state_end, match.length)
                )
        has_usable_checkpoint = (
            len(unsaved_writes) < len(tree.checkpoints)
            or tree.length < layout.min_checkpoint_tokens
        )
        return has_usable_checkpoint and not any(map(self._allows_write, unsaved_writes))

    def _finish_batch(self, batch: WriteBatch) -> None:
        results = batch.future.result()
        for (_, checkpoint, reason), request, is_written in zip(
            batch.candidates, batch.requests, results, strict=True
        ):
            if not is_written and (batch.has_failed or batch.is_outdated):  # retry it
                checkpoint.considered_reasons.discard(reason)
                checkpoint.role = "pinned" if request.role == "pinned" else checkpoint.role
            elif not is_written:
                checkpoint.considered_reasons.add(reason)
        self.pending_operations[:0] = batch.pending_operations
        self._keys_to_delete |= batch.keys_to_delete
        self._retry_at = time.monotonic() + self._retry_seconds if batch.has_failed else None
        if batch.has_failed:
            self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
        elif any(results):
            self._retry_seconds = RETRY_SECONDS
        batch.requests.clear()
        batch.candidates.clear()

    def _start_batch(self, candidates: Iterable[WriteCandidate]) -> bool:
        """Queue the pending operations and allowed `candidates`. Return whether a batch started."""
        batch = WriteBatch(
            pending_operations=self.pending_operations, keys_to_delete=self._keys_to_delete
        )
        batch.applied_clear_count = self.applied_clear_count
        self.pending_operations, self._keys_to_delete = [], set()
        for tree, checkpoint, reason in () if self.get_unapplied_clears() else candidates:
            if batch.nbytes >= self.max_batch_bytes or self._disk.space.limit == 0:
                break
            if reason not in checkpoint.considered_reasons and not is_on_path(
                checkpoint.tokens, self.blocked_prompts
            ):
                checkpoint.considered_reasons.add(reason)
                if request := self._prepare_request(batch, tree, checkpoint, reason):
                    batch.requests.append(request)
                    batch.candidates.append((tree, checkpoint, reason))
                    if request.state is None:
                        checkpoint.considered_reasons.remove(reason)  # the next batch continues it
                if checkpoint.role == "pinned" and reason in checkpoint.considered_reasons:
                    checkpoint.role = "system"  # or it would be pinned again after `cache unpin`
        if batch.requests or batch.pending_operations or batch.keys_to_delete:
            self._batch, batch.stall_detector = batch, StallDetector()
            self._queue.put(batch)
        return self._batch is not None

    def _prepare_request(
        self, batch: WriteBatch, tree: KVTree, checkpoint: Checkpoint, reason: Reason
    ) -> WriteRequest | None:
        """Copy what the disk lacks of `checkpoint`. Return None if it needs no write."""
        model_id, layout, tokens = tree.namespace.model_id, tree.namespace.layout, checkpoint.tokens
        match = self._disk.match_prefix(model_id, tokens)
        kv_end, state_end = match.length, match.get_last_state_end()
        if state_end == len(tokens) and (
            checkpoint.role != "pinned" or match.states[-1].role == "pinned"
        ):
            return None
        for queued_request in batch.requests:
            if queued_request.model_id == model_id:
                kv_end = max(kv_end, count_common_prefix(queued_request.tokens, tokens))
                state_end = max(
                    state_end,
                    len(queued_request.tokens) if has_prefix(tokens, queued_request.tokens) else 0,
                )
        if not self._allows_write(
            _describe_write(reason, tree, checkpoint, state_end, match.length)
        ):
            return None
        request = WriteRequest(
            model_id,
            tokens,
            checkpoint.role,
            checkpoint.reused,
            checkpoint.used_at,
            layout.token_bytes,
            checkpoint.state.nbytes,
            label=tree.get_label(checkpoint),
        )
        file_bytes = min(FILE_BYTES, self.copy_limit)
        file_tokens = max(1, min(FILE_TOKENS, file_bytes // max(1, layout.token_bytes)))
        while kv_end < len(tokens) and batch.nbytes < self.max_batch_bytes:
            for start, kv in tree.copy_range(tokens[: kv_end + file_tokens], kv_end):
                request.kv.append(
                    (start, start + kv.length, [view for view, _ in kv.get_head_views()])
                )
                batch.nbytes += kv.nbytes
            kv_end += file_tokens
        if kv_end >= len(tokens):
            request.state = checkpoint.state.serialize_metadata(), checkpoint.state.get_views()
            batch.nbytes += checkpoint.state.nbytes
        return request

    def _run_loop(self) -> None:
        while True:
            batch = self._queue.get()
            results = [False] * len(batch.requests)
            with log_exceptions("writing checkpoints"):
                self._write_batch(batch, results)
            batch.future.set_result(results)

    def _write_batch(self, batch: WriteBatch, results: list[bool]) -> None:
        disk, task = self._disk, "opening"
        try:
            if disk.space.limit == 0 and not disk.directory.parent.exists():
                batch.pending_operations, batch.keys_to_delete = [], set()
                return disk.health.clear_error(task)
            with disk.lock_for_write(batch.stall_detector.record_progress):
                disk.health.clear_error(task)
                task = "writing"
                if batch.keys_to_delete:
                    disk.delete_model_files(batch.keys_to_delete)
                    batch.keys_to_delete = set()
                # The operations that remain after an error run with the next batch.
                while batch.pending_operations:
                    batch.pending_operations.pop(0)()
                disk.records.clear_log.read_events()
                batch.is_outdated = disk.records.clear_log.event_count > batch.applied_clear_count
                for index, request in enumerate([] if batch.is_outdated else batch.requests):
                    results[index] = disk.write_checkpoint(
                        request, batch.stall_detector.record_progress
                    )
            if any(results):
                disk.health.clear_error(task)
        except OSError as error:
            batch.has_failed = True
            disk.health.report_io_error(task, "write", error)
