"""The memory and disk tiers behind one interface."""

import functools
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from qmlx_plugins.store.disk import DiskTier, Ranker
from qmlx_plugins.store.eviction_log import EvictionLog, format_megabytes
from qmlx_plugins.store.file_format import Label
from qmlx_plugins.store.index import DiskMatch
from qmlx_plugins.store.layers import GROWTH_DIVISOR, HEADROOM_TOKENS, KV, Caches, State
from qmlx_plugins.store.lease import Lease
from qmlx_plugins.store.memory import IDLE_SECONDS, Checkpoint, KVTree, MemoryTier, Namespace, Span
from qmlx_plugins.store.reader import DiskReader
from qmlx_plugins.store.writer import DiskWriter, WriteCandidate
from qmlx_plugins.support.tokens import (
    Tokens,
    align_to_image_start,
    count_common_prefix,
    has_prefix,
    to_token_array,
)
from qmlx_plugins.types import Entry, Role, Write
from qmlx_plugins.types.roles import get_role_properties

Requests = Collection[object]  # keys of `Store.reservations`
MAX_TREES = 64  # a lookup compares the prompt with each
FLUSH_TIMEOUT_SECONDS = 12.0  # well within the shutdown time that a signal allows


@dataclass
class Hit:
    """The best position from which to resume a prompt. Valid until the store next changes."""

    namespace: Namespace
    position: int
    stored_tokens: int  # tokens shared with any stored prompt
    tree: KVTree | None  # the tree that holds the most of its KV
    checkpoint: Checkpoint | None
    disk_match: DiskMatch
    prefix: Tokens  # the first `position` tokens of the prompt

    def count_copied_tokens(self) -> int:
        """Return the tokens of KV that a restore allocates: read from disk, or copied in memory."""
        if self.tree is None:
            return self.position
        trunk_tokens = count_common_prefix(self.tree.trunk.tokens, self.prefix)
        displaced_tokens = self.tree.count_displaced_tokens(trunk_tokens)
        if displaced_tokens is None:
            return self.position
        return displaced_tokens + self.position - trunk_tokens


class Store:
    """Finds, leases, writes and evicts checkpoints. Owned by the host's generation thread."""

    def __init__(self, disk: DiskTier | None, rank: Ranker, allow: Callable[[Write], bool]) -> None:
        self.memory, self.disk = MemoryTier(), disk
        self.memory_limit, self.max_trees = 0, MAX_TREES
        self.protects_active = False  # whether the active conversation may exceed `memory_limit`
        self.reader = DiskReader(disk) if disk else None
        self.writer = DiskWriter(disk, allow) if disk else None
        self.reservations: WeakKeyDictionary[object, tuple[Namespace, Tokens]] = WeakKeyDictionary()
        self._rank_evictions = rank
        self._eviction_log = EvictionLog()
        self._record_write_count = 0

    def find_hit(self, namespace: Namespace, tokens: Tokens, limit: int) -> Hit:
        """Find the longest stored prefix of `tokens` that can be restored, up to `limit` tokens."""
        limit = limit if namespace.max_position is None else min(limit, namespace.max_position)
        reader = self.reader
        match = reader.match_prefix(namespace.model_id, tokens) if reader else DiskMatch(0, [], [])
        matched_tokens = {
            tree: tree.find_covering_spans(tokens)[-1][2]
            for tree in self.memory.get_trees(namespace)
        }
        stored_tokens = max([match.length, *matched_tokens.values()])
        checkpoints: dict[int, tuple[KVTree, Checkpoint]] = {}
        if namespace.layout.is_stateless:
            position = align_to_image_start(tokens, min(stored_tokens, limit))
        else:
            matching_trees = filter(matched_tokens.get, matched_tokens)
            # Unleased trees come last, so that they win at equal positions.
            for tree in sorted(matching_trees, key=lambda tree: not tree.is_leased):
                for checkpoint in tree.find_prefix_checkpoints(tokens[:limit]):
                    checkpoints[len(checkpoint.tokens)] = tree, checkpoint
            disk_positions = (state.end for state in match.states if state.end <= limit)
            position = max([0, *checkpoints, *disk_positions])
        if position < namespace.min_position:
            return Hit(namespace, 0, stored_tokens, None, None, match, tokens[:0])
        if position in checkpoints:
            return Hit(
                namespace, position, stored_tokens, *checkpoints[position], match, tokens[:position]
            )
        best_tree = max(
            matched_tokens,
            key=lambda tree: (min(matched_tokens[tree], position), not tree.is_leased),
            default=None,
        )
        best_tree = best_tree if best_tree and matched_tokens[best_tree] else None
        return Hit(namespace, position, stored_tokens, best_tree, None, match, tokens[:position])

    def acquire_lease(self, hit: Hit, tokens: Tokens) -> tuple[Lease, Caches]:
        """Restore cache layers for `tokens[:hit.position]`. Raises `reader.ReadError`."""
        layout, prefix = hit.namespace.layout, tokens[: hit.position]
        segments = hit.tree.find_covering_spans(prefix) if hit.tree else []
        memory_tokens = segments[-1][2] if segments else 0
        state = hit.checkpoint.state if hit.checkpoint else None
        if layout.is_stateless:
            state = State([], [])
        disk_kv = None
        is_from_disk = memory_tokens < hit.position or state is None
        if is_from_disk:
            assert self.reader
            min_capacity = 0 if memory_tokens else len(tokens) + HEADROOM_TOKENS
            disk_kv, disk_state = self.reader.read_checkpoint(
                layout, hit.disk_match, memory_tokens, len(prefix), min_capacity, state is None
            )
            state = state or disk_state
        assert state
        tree, kv = self._assemble_kv(hit, segments, disk_kv)
        try:
            caches = layout.build_caches(kv, state)
            lease = Lease(self.memory, tree, prefix, caches)
        finally:
            if not tree.is_leased:
                self.memory.remove_checkpoints(tree, tree.checkpoints)
        lease.tier = "disk" if is_from_disk else "memory"
        if not layout.is_stateless:
            disk_roles = [file.role for file in hit.disk_match.states if file.end == hit.position]
            role: Role = hit.checkpoint.role if hit.checkpoint else disk_roles[0]
            lease.get_or_create_checkpoint(prefix, role, lambda: state)
        return lease, caches

    def create_empty_lease(self, namespace: Namespace, caches: Caches) -> Lease:
        """Return a lease for `caches` that were not restored from the store."""
        return Lease(self.memory, self._create_tree(namespace), to_token_array([]), caches)

    def mark_used(self, namespace: Namespace, tokens: Tokens) -> None:
        """Record that a request resumed from `tokens`."""
        for tree in self.memory.get_trees(namespace):
            for checkpoint in tree.find_prefix_checkpoints(tokens):
                checkpoint.reused = True
        if self.disk and self.writer:
            operation = functools.partial(self.disk.mark_used, namespace.model_id, tokens)
            self.writer.pending_operations.append(operation)

    def label_checkpoints(
        self, namespace: Namespace, tokens: Tokens, label: Label, system_end: int
    ) -> None:
        """Label the checkpoints along `tokens`, whose system prompt ends at `system_end`."""
        for tree in self.memory.get_trees(namespace):
            for checkpoint in tree.checkpoints:
                if not any(checkpoint.label) and has_prefix(tokens, checkpoint.tokens):
                    checkpoint.label = (
                        label if len(checkpoint.tokens) > system_end else label.strip_questions()
                    )

    def mark_stale(self, namespace: Namespace, tokens: Tokens, after: int) -> None:
        """Record that the conversation along `tokens` now renders differently from `after` on."""
        for tree in self.memory.get_trees(namespace):
            stale = [
                checkpoint
                for checkpoint in tree.checkpoints
                if len(checkpoint.tokens) > after
                and checkpoint.role != "pinned"
                and has_prefix(tokens, checkpoint.tokens)
            ]
            if stale:
                self.memory.remove_checkpoints(tree, stale, "the history was rendered differently")
        if self.disk and self.writer:
            operation = functools.partial(self.disk.mark_stale, namespace.model_id, tokens, after)
            self.writer.pending_operations.append(operation)

    def remove_superseded(
        self, namespace: Namespace, tokens: Tokens, roles: tuple[Role, ...]
    ) -> None:
        """Remove from memory the checkpoints with these `roles` that `tokens` extends."""
        for tree in self.memory.get_trees(namespace):
            ancestors = tree.find_prefix_checkpoints(tokens[:-1])
            if superseded := [checkpoint for checkpoint in ancestors if checkpoint.role in roles]:
                self.memory.remove_checkpoints(tree, superseded, "a later checkpoint superseded it")

    def has_capacity(self, hit: Hit, length: int) -> bool:
        """Return whether extending `hit` to `length` tokens would evict nothing from memory."""
        memory_tokens = hit.position if hit.tree else 0
        return (
            self.memory.nbytes + hit.namespace.layout.count_bytes(length - memory_tokens)
            <= self.memory_limit
        )

    def grow_active_kv(self) -> bool:
        """Grow one KV layer now, so that a later turn need not. Return whether one needed it."""
        for tree in self.memory.get_active_trees():
            if not tree.is_leased and (kv := tree.trunk.kv):
                layout = tree.namespace.layout
                grown_length = kv.length + 2 * kv.length // GROWTH_DIVISOR
                is_within_limit = (
                    self.protects_active or layout.count_bytes(grown_length) <= self.memory_limit
                )
                if is_within_limit and layout.grow_one_layer(kv):
                    return True
        return False

    @property
    def disk_capacity(self) -> int:
        """The disk tier's limit in bytes: 0 if it is disabled, or cannot be written now."""
        is_writable = self.disk and self.writer and self.writer.is_healthy
        return self.disk.space.effective_limit if self.disk and is_writable else 0

    def set_disk_limits(self, limit: int | None, keep_free: int | None) -> None:
        if self.disk and self.writer:
            self.disk.set_limits(limit, keep_free)
            self.writer.pending_operations.append(self.disk.enforce_limit)

    def schedule_writes(self) -> None:
        """Start the disk writes that are due, without blocking."""
        if not (self.disk and self.reader and self.writer):
            return
        self.reader.poll_usage()
        previous_write_count = self._record_write_count
        self._record_write_count = self.disk.records.write_count
        if (
            previous_write_count != self._record_write_count
            and self.disk.nbytes > self.disk.space.effective_limit
        ):
            self.writer.pending_operations.append(self.disk.enforce_limit)
        trees = self.memory.trees
        self.disk.active_prompts = [
            (tree.namespace.model_id, tree.trunk.tokens) for tree in trees if tree.is_leased
        ]
        self.writer.schedule_writes(trees)
        if self.writer.is_busy:
            return
        for tree in list(trees):
            disk_only = [
                checkpoint
                for checkpoint in tree.checkpoints
                if get_role_properties(checkpoint.role).is_disk_only
                and checkpoint.considered_reasons
            ]
            if disk_only:
                self.memory.remove_checkpoints(tree, disk_only, "this role is stored on disk only")

    def drain_writes(self) -> bool:
        """Wait for the batch being written. Return whether that freed its copies of the KV."""
        writer = self.writer
        return bool(
            writer
            and writer.is_busy
            and writer.wait_for_batch(time.monotonic() + FLUSH_TIMEOUT_SECONDS)
        )

    def evict_one(
        self, *, protect_active: bool, protected_requests: Requests | None = None
    ) -> bool:
        """Evict the lowest-ranked checkpoint from memory. Return whether that freed any bytes."""
        bytes_before = self.memory.nbytes
        self.evict_to_limit(
            bytes_before - 1,
            self.memory.get_active_checkpoints() if protect_active else (),
            protected_requests,
        )
        return self.memory.nbytes < bytes_before

    def evict_to_limit(
        self,
        limit: int | None = None,
        protected_checkpoints: Collection[Checkpoint] = (),
        protected_requests: Requests | None = None,
        *,
        reason: str = "memory pressure",
    ) -> bool:
        """Evict checkpoints until memory holds `limit` bytes. Return whether any was evictable.

        `limit` defaults to `memory_limit`; `reason` is logged for any other. The checkpoints in
        `protected_checkpoints` stay, and so do the hits of `protected_requests`, which defaults to
        every key of `reservations`.
        """
        protects_active = self.protects_active and limit is None
        if limit is None:
            limit_name = (
                "the automatic memory limit" if self.protects_active else "the memory limit"
            )
            reason = f"over {limit_name} of {format_megabytes(self.memory_limit)}"
        limit = self.memory_limit if limit is None else limit
        deadline = time.monotonic() + FLUSH_TIMEOUT_SECONDS

        def is_within_limits() -> bool:
            return self.memory.nbytes <= limit and len(self.memory.trees) <= self.max_trees

        if is_within_limits() or not (entries := self.memory.list_entries()):
            return False
        active_checkpoints = self.memory.get_active_checkpoints() if protects_active else ()
        protected_checkpoints = {
            *protected_checkpoints,
            *self._get_reserved_checkpoints(protected_requests),
            *active_checkpoints,
        }
        entries = {
            entry: (tree, checkpoint)
            for entry, (tree, checkpoint) in entries.items()
            if checkpoint not in protected_checkpoints
        }
        for entry in self._rank_evictions(list(entries)) if entries else ():
            tree, checkpoint = entries[entry]
            if is_within_limits():
                break
            if self.memory.nbytes <= limit:
                reason = f"over the limit of {self.max_trees} conversations in memory"
            if self.writer:
                self.writer.flush_candidates([(tree, checkpoint, "leaving")], deadline)
            self._log_eviction(entry, tree, checkpoint, reason)
            self.memory.remove_checkpoints(tree, [checkpoint])
        return bool(entries)

    def release_idle(self) -> bool:
        """Evict the idle conversations that the disk holds. Return whether there were any."""
        active_trees = self.memory.get_active_trees()
        idle_since = time.time() - IDLE_SECONDS
        idle_trees = [
            tree
            for tree in self.memory.trees
            if tree.used_at < idle_since and not (tree.is_leased or tree in active_trees)
        ]
        if not (idle_trees and self.writer and self.disk_capacity):
            return False
        reserved = set(self._get_reserved_checkpoints())
        saved_trees = [
            tree
            for tree in idle_trees
            if reserved.isdisjoint(tree.checkpoints) and self.writer.has_saved(tree)
        ]
        for entry, (tree, checkpoint) in self.memory.list_entries().items() if saved_trees else ():
            if tree in saved_trees:
                self._log_eviction(
                    entry, tree, checkpoint, f"idle for {IDLE_SECONDS // 60} minutes"
                )
        for tree in saved_trees:
            self.memory.remove_tree(tree)
        return bool(saved_trees)

    def flush_checkpoints(self) -> None:
        """Write every checkpoint that the policy allows at shutdown, the highest-ranked first."""
        entries = self.memory.list_entries()
        if self.writer:
            ranked = reversed(self._rank_evictions(list(entries)))
            candidates: list[WriteCandidate] = [(*entries[entry], "shutdown") for entry in ranked]
            self.writer.flush_candidates(candidates, time.monotonic() + FLUSH_TIMEOUT_SECONDS)

    def flush_records(self) -> None:
        if self.disk:
            self.disk.records.flush()

    def delete_model_files(self, keys: Collection[str]) -> None:
        """Delete the files of the models with these keys."""
        if self.disk and self.writer:
            self.writer.schedule_deletion(keys)
            self.writer.flush_candidates([], time.monotonic() + FLUSH_TIMEOUT_SECONDS)

    def check_integrity(self) -> None:
        """Raise AssertionError unless the memory tier holds valid KV for every checkpoint."""
        for tree in self.memory.trees:
            assert tree.is_leased or tree.checkpoints, "an unleased tree has no checkpoint"
            assert tree.is_leased or tree.trunk.kv, "an unleased tree has no KV"
            assert not (tree.device_error and tree.checkpoints), (
                "an invalidated tree has checkpoints"
            )
            for checkpoint in tree.checkpoints:
                covered_tokens = tree.find_covering_spans(checkpoint.tokens)[-1][2]
                assert covered_tokens == len(checkpoint.tokens), "a checkpoint lacks part of its KV"

    def _get_reserved_checkpoints(self, requests: Requests | None = None) -> list[Checkpoint]:
        """Return, for each reservation, the checkpoint that holds its hit in memory."""
        checkpoints = []
        for request, (namespace, tokens) in list(self.reservations.items()):
            if requests is not None and request not in requests:
                continue
            hit = self.find_hit(namespace, tokens, len(tokens) - 1)
            if hit.checkpoint:
                checkpoints.append(hit.checkpoint)
            elif hit.tree and hit.tree.checkpoints:
                checkpoints.append(
                    max(
                        hit.tree.checkpoints,
                        key=lambda checkpoint: count_common_prefix(checkpoint.tokens, tokens),
                    )
                )
        return checkpoints

    def _log_eviction(
        self, entry: Entry, tree: KVTree, checkpoint: Checkpoint, reason: str
    ) -> None:
        match = (
            self.disk.match_prefix(tree.namespace.model_id, checkpoint.tokens)
            if self.disk
            else None
        )
        is_on_disk = match is not None and match.get_last_state_end() == entry.position
        self._eviction_log.record_eviction(entry, reason, is_on_disk=is_on_disk)

    def _create_tree(self, namespace: Namespace) -> KVTree:
        self.memory.trees.append(KVTree(namespace, Span(to_token_array([]), 0)))
        return self.memory.trees[-1]

    def _assemble_kv(
        self, hit: Hit, segments: list[tuple[Span, int, int]], disk_kv: KV | None
    ) -> tuple[KVTree, KV]:
        """Join `segments` and `disk_kv` in one buffer. Return the tree that owns it, and the KV."""
        parts = [span.copy_range(start, end) for span, start, end in segments[1:]]
        if disk_kv:
            parts.append(disk_kv)
        tree = hit.tree
        trunk_tokens = segments[0][2] if segments else 0
        kv = tree.detach_trunk(trunk_tokens) if tree and trunk_tokens else None
        if tree is None or kv is None:
            kv = tree.trunk.copy_range(0, trunk_tokens) if tree and trunk_tokens else parts.pop(0)
            tree = self._create_tree(hit.namespace)
        try:
            for part in parts:
                kv.append_kv(part)
        except BaseException:
            self.memory.remove_checkpoints(tree, tree.checkpoints)
            raise
        return tree, kv
