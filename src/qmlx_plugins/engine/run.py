"""Tracks one request's prefill and decode, and saves its checkpoints."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qmlx_plugins.engine.outcome import RunOutcome, classify_error
from qmlx_plugins.engine.restore import restore_checkpoint
from qmlx_plugins.engine.scheduler.scheduler import Scheduler
from qmlx_plugins.store.layers import BatchSlot, Caches, UnsupportedCacheError
from qmlx_plugins.store.lease import Lease
from qmlx_plugins.support.errors import log, log_exceptions, report_error
from qmlx_plugins.support.tokens import Tokens, align_to_image_start, has_prefix, to_token_array
from qmlx_plugins.types import NEAR, Mark, Role, Turn
from qmlx_plugins.types.roles import ROLE_PROPERTIES, get_role_properties

PROGRESS_SECONDS = 30.0  # the interval between progress checkpoints in a long prefill
ROLES: tuple[Role, ...] = tuple(ROLE_PROPERTIES)  # in order of precedence


class Run:
    """One pass of the model over a prompt and its reply. Owned by the generation thread.

    A driver ends its chunks at `get_split_positions`, reports each chunk and token, and calls
    `finish` on every exit path.
    """

    def __init__(self, scheduler: Scheduler, lease: Lease, tokens: Tokens) -> None:
        self.tokens, self.cached_tokens = tokens, lease.cached_tokens
        self.position, self.chunk_tokens = lease.cached_tokens, scheduler.model.chunk_tokens
        self.restore_limit = len(tokens) - 1  # the last position that it may resume from
        self.is_suspended = False
        self.reply: list[int] = []
        self.checkpoint_roles: dict[int, Role] = {}
        self.system_end = 0  # the end of the prefix that conversations share
        self.keeps_interrupted = True
        self.has_urgent_checkpoint = False  # its write must not wait for the reply
        self.has_ended = False
        self.lease = lease
        self.turn: Turn | None = None
        self._marks: list[Mark] = []
        self._scheduler, self._store = scheduler, scheduler.store
        self._model, self._ranks = scheduler.model, scheduler.ranks
        self.arrived_at = self.served_at = self._saved_at = self._started_at = time.monotonic()

    @property
    def can_suspend(self) -> bool:
        """Whether the run is active and a checkpoint can be saved at `position`."""
        return not self.has_ended and self._is_at_resumable_position()

    def plan_checkpoints(self, marks: list[Mark]) -> None:
        """Choose the checkpoint positions for `marks`.

        Each position costs one more forward pass, so marks within `NEAR` tokens share one.
        """
        aligned_marks = (
            Mark(align_to_image_start(self.tokens, mark.position), mark.role)
            for mark in marks
            if 0 < mark.position <= len(self.tokens)
        )
        self._marks = sorted(aligned_marks, key=lambda mark: ROLES.index(mark.role))
        previous_position = self.cached_tokens
        for position, role in sorted(self._marks, key=lambda mark: mark.position):
            min_gap = 0 if get_role_properties(role).needs_exact_position else NEAR
            if position - previous_position > min_gap and self._is_worth_keeping(position, role):
                self.checkpoint_roles[position] = role
                previous_position = position

    def get_split_positions(self, end: int) -> list[int]:
        """Return the positions before `end` at which a prefill chunk must end.

        A model without recurrent state needs none for checkpoints: its KV can be truncated later.
        """
        namespace = self.lease.namespace
        split_positions = {
            namespace.max_position or 0,
            *(() if namespace.layout.is_stateless else self.checkpoint_roles),
        }
        return sorted(split for split in split_positions if self.position < split < end)

    def iterate_chunks(
        self, end: int, size: Callable[[], int] | None = None
    ) -> Iterator[tuple[int, int]]:
        """Yield the ranges to prefill up to `end`. Each is recorded when the next is requested.

        `size` returns each chunk's length. By default the scheduler plans it.
        """
        for stop in [*self.get_split_positions(end), end]:
            while self.position < stop:
                chunk_end = min(stop, self.position + size() if size else self.plan_chunk_end(stop))
                yield self.position, chunk_end
                self.record_chunk(chunk_end)

    def plan_chunk_end(self, stop: int) -> int:
        """Return the end of the next chunk: at most `stop` and the next split position."""
        stop = min([stop, *self.get_split_positions(stop)])
        max_tokens = min(self.chunk_tokens, stop - self.position)
        return self.position + self._scheduler.plan_chunk([self], max_tokens)

    def suspend_prefill(self) -> None:
        """Return the KV to the store, with a checkpoint at `position`. The driver drops its caches.

        The store keeps that checkpoint in memory, or on disk if another run needs the memory.
        """
        if self.position:
            self._save_checkpoint(self.tokens[: self.position], "progress")
        with log_exceptions("suspending a prefill"):
            self.lease.close()
        self.defer_restore(self.position)

    def defer_restore(self, position: int) -> None:
        """Suspend the run at `position` without a lease, until `resume_prefill` restores the KV."""
        self.is_suspended, self.position = True, position
        self._store.reservations[self] = self.lease.namespace, self.tokens

    def resume_prefill(self) -> Caches:
        """Restore the longest checkpoint, and move `position` to it."""
        limit = max(self.position, self.restore_limit)
        reused = self.lease.reused
        self._scheduler.memory_planner.evict_for_restore(self, limit, evicts_active=True)
        self.lease, caches, _ = restore_checkpoint(
            self._store, self._model, self._ranks, self.tokens, limit
        )
        self.lease.reused = reused
        self.lease.adopt_progress()
        del self._store.reservations[self]
        self.is_suspended, self.position = False, self.lease.cached_tokens
        self.cached_tokens = min(self.cached_tokens, self.position)
        self.served_at = self._started_at = time.monotonic()
        if turn := self.turn:
            turn.cached_tokens, turn.read_tokens = self.cached_tokens, self.position
            turn.set_waiting_for(None)
        return caches

    def record_wait(self, others: Sequence["Run"]) -> None:
        """Record in the turn that the first of `others` runs instead."""
        if self.turn and others and others[0].turn:
            self.turn.set_waiting_for(others[0].turn.uid)

    def raise_if_invalid(self) -> None:
        """Raise the device error that invalidated this run's cache, if it was caught elsewhere."""
        if self.lease.device_error and not (self.has_ended or self.is_suspended):
            raise RuntimeError(str(self.lease.device_error))

    def bind_cache(self, get_slot: Callable[[], BatchSlot]) -> None:
        """Set the function that returns the batch slot holding this run's cache."""
        self.lease.get_slot = get_slot

    def record_chunk(self, position: int) -> None:
        """Record a prefill chunk that ended at `position`, and save the checkpoints it passed."""
        self.raise_if_invalid()
        self._scheduler.record_chunk(position - self.position, self.served_at)
        passed_splits = [
            split for split in self.checkpoint_roles if self.position < split <= position
        ]
        self._advance_position(position)
        is_progress_due = time.monotonic() - self._saved_at >= PROGRESS_SECONDS
        is_progress_due = self._ranks.broadcast_value(is_progress_due and self.keeps_interrupted)
        for split in passed_splits:
            if split == position or self.lease.namespace.layout.is_stateless:
                self._save_checkpoint(self.tokens[:split], self.checkpoint_roles[split])
        if is_progress_due:
            self._saved_at = time.monotonic()
            self.has_urgent_checkpoint = True
            self._save_progress(urgent=True)

    def record_token(self, token: int) -> None:
        """Record that the cache holds the whole prompt, the reply so far and now `token`."""
        if not self.reply:
            self._advance_position(len(self.tokens))
        self.reply.append(token)
        if turn := self.turn:
            now = time.time()
            if turn.first_token_seconds is None:
                turn.first_token_seconds = now - turn.started_at
            turn.decode_seconds = now - turn.started_at - turn.first_token_seconds
            turn.reply_tokens += 1

    def share_progress(self, tokens: Tokens) -> None:
        """Save a checkpoint at `position` if the prompt `tokens`, such as a retry, can use it."""
        is_shared = has_prefix(tokens[:-1], self.tokens[: self.position])
        if is_shared and self.keeps_interrupted and not self.is_suspended:
            self._save_progress()

    def finish(self, outcome: RunOutcome) -> None:
        """Return what `outcome` leaves valid to the store. Only the first call has an effect."""
        if self.has_ended:
            return
        self.has_ended = True
        if self.turn:
            self.turn.set_waiting_for(None)
        if self.is_suspended:
            self._store.reservations.pop(self, None)
            return
        is_interrupted = outcome is RunOutcome.INTERRUPTED
        if outcome is RunOutcome.COMPLETED or (is_interrupted and self.keeps_interrupted):
            if self.reply:
                self._save_checkpoint(
                    np.concatenate([self.tokens, to_token_array(self.reply)]), "reply"
                )
            else:
                self._save_progress()
        is_kv_valid = outcome is not RunOutcome.KV_INVALID
        with log_exceptions("returning a request's cache to the store"):
            try:
                passed_marks = [mark for mark in self._marks if mark.position <= self.position]
                if self._marks and is_kv_valid:
                    self.lease.prune_checkpoints(self.tokens, passed_marks)
            finally:
                self.lease.close(keep=is_kv_valid)

    def fail(self, error: BaseException) -> None:
        """Finish after a forward pass raised `error`."""
        report_error(error)
        self.finish(classify_error(error))

    def _advance_position(self, position: int) -> None:
        self.position, self.served_at = position, time.monotonic()
        if turn := self.turn:
            self._scheduler.prefill_timer.record_chunk(
                turn, position - turn.read_tokens, self._started_at
            )
            turn.read_tokens = position

    def _is_worth_keeping(self, position: int, role: Role) -> bool:
        layout = self.lease.namespace.layout
        if role == "reply":  # it saves a retry only a few tokens, so short prompts go without
            return position >= layout.min_checkpoint_tokens
        return role == "pinned" or position >= min(NEAR, layout.min_checkpoint_tokens)

    def _is_at_resumable_position(self) -> bool:
        """Whether `position` is inside the prompt and outside any image."""
        is_outside_image = align_to_image_start(self.tokens, self.position) == self.position
        return is_outside_image and self.position < len(self.tokens)

    def _save_progress(self, *, urgent: bool = False) -> None:
        if self._is_at_resumable_position() and (self.position > self.cached_tokens or urgent):
            self._save_checkpoint(self.tokens[: self.position], "progress", urgent=urgent)

    def _save_checkpoint(self, tokens: Tokens, role: Role, *, urgent: bool = False) -> None:
        namespace = next(
            candidate
            for candidate in reversed(self._model.namespaces)
            if candidate.min_position <= self.position
        )
        # A short prompt's reply is quantized sooner than a prefill of the same tokens would be.
        differs_from_prefill = self.reply and len(tokens) >= namespace.reply_limit
        if differs_from_prefill or not self._is_worth_keeping(len(tokens), role):
            return
        with log_exceptions("saving a checkpoint"):
            if self.lease.device_error:
                return
            if namespace is not self.lease.namespace:  # the host has quantized the KV
                old_lease, self.lease = self.lease, self._store.create_empty_lease(namespace, [])
                self.lease.get_slot, self.lease.reused = old_lease.get_slot, old_lease.reused
                old_lease.close()
            try:
                self.lease.save_checkpoint(tokens, role, urgent=urgent)
            except UnsupportedCacheError as error:
                log.warning("not keeping a checkpoint: %s", error)
