"""The memory tier: trees of checkpoints that share one buffer of KV."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from qmlx_plugins.store.eviction_log import log_removal
from qmlx_plugins.store.file_format import NO_LABEL, Label, ModelId
from qmlx_plugins.store.index import fix_future_timestamps
from qmlx_plugins.support.tokens import Tokens, count_common_prefix, has_prefix
from qmlx_plugins.types import Entry, Reason, Role
from qmlx_plugins.types.roles import get_role_properties

if TYPE_CHECKING:
    from qmlx_plugins.store.layers import KV, CacheLayout, Caches, State

MAX_TAILS = 8  # beyond this a new tree starts, so that `free_unused_kv` stays cheap
IDLE_SECONDS = 600  # without a turn, after which a conversation is idle
SIDE_REQUEST_RATIO = 4  # a conversation is at least this many times as long as its side requests
MAX_ACTIVE_STATES = 8  # the latest in a tree, which other conversations may share


@dataclass(frozen=True, eq=False)
class Namespace:
    """The checkpoints of one model in one cache layout, and the positions that may use them."""

    model_id: ModelId
    layout: CacheLayout
    min_position: int = 1
    max_position: int | None = None
    reply_limit: float = math.inf  # decoding leaves this layout at this position


@dataclass(eq=False)
class Checkpoint:
    """The state after `tokens`. Its KV belongs to its tree."""

    tokens: Tokens
    state: State
    role: Role
    used_at: float
    reused: bool
    # The reasons for which the write policy has been asked about it since its last use.
    considered_reasons: set[Reason] = field(default_factory=set)
    is_urgent: bool = False  # the write policy is asked with the reason `periodic`
    label: Label = NO_LABEL

    def create_entry(self) -> Entry:
        end = len(self.tokens)
        return Entry("memory", self.state.nbytes, self.used_at, self.role, end, end, self.reused)


@dataclass(eq=False)
class Span:
    """The KV of `tokens[start:]`. While it is leased, `get_leased_kv` reads it from the request."""

    tokens: Tokens
    start: int
    kv: KV | None = None
    get_leased_kv: Callable[[int], KV] | None = None

    def copy_range(self, start: int, end: int) -> KV:
        kv = self.kv or (self.get_leased_kv(end) if self.get_leased_kv else None)
        assert kv is not None
        return kv.copy_range(start - self.start, end - self.start)


@dataclass(eq=False)
class KVTree:
    """A trunk of KV from the first token, and the tails of the branches that diverge from it.

    Together they hold the KV of every checkpoint in the tree.
    """

    namespace: Namespace
    trunk: Span
    tails: list[Span] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    is_leased: bool = False
    device_error: BaseException | None = None  # a device error that may have damaged the leased KV
    is_prediction: bool = False  # last leased for a transformed prompt, so it is never active

    def find_covering_spans(self, tokens: Tokens) -> list[tuple[Span, int, int]]:
        """Return (span, start, end) for each segment of the longest stored prefix of `tokens`."""
        position = count_common_prefix(self.trunk.tokens, tokens)
        segments = [(self.trunk, 0, position)]
        ends = {
            tail: count_common_prefix(tail.tokens, tokens)
            for tail in self.tails
            if position < len(tokens)
        }
        while usable := [tail for tail in ends if tail.start <= position < ends[tail]]:
            tail = max(usable, key=ends.__getitem__)
            segments.append((tail, position, ends[tail]))
            position = ends[tail]
        return segments

    def find_prefix_checkpoints(self, tokens: Tokens) -> list[Checkpoint]:
        return [
            checkpoint for checkpoint in self.checkpoints if has_prefix(tokens, checkpoint.tokens)
        ]

    def copy_range(self, tokens: Tokens, start: int) -> list[tuple[int, KV]]:
        """Return copies of the KV for `tokens[start:]`, each with its start position."""
        return [
            (max(start, span_start), span.copy_range(max(start, span_start), span_end))
            for span, span_start, span_end in self.find_covering_spans(tokens)
            if span_end > start
        ]

    def get_label(self, checkpoint: Checkpoint) -> Label:
        """Return the nearest label in the tree, since idle prefill does not label checkpoints."""
        labeled = [other for other in (checkpoint, *self.checkpoints) if any(other.label)]
        nearest = max(
            labeled,
            key=lambda other: count_common_prefix(other.tokens, checkpoint.tokens),
            default=checkpoint,
        )
        is_shared = get_role_properties(checkpoint.role).is_shared
        return nearest.label.strip_questions() if is_shared else nearest.label

    def copy_layers(self, checkpoint: Checkpoint) -> Caches:
        kv, *rest = (part for _, part in self.copy_range(checkpoint.tokens, 0))
        for part in rest:
            kv.append_kv(part)
        return self.namespace.layout.build_caches(kv, checkpoint.state)

    def count_displaced_tokens(self, length: int) -> int | None:
        """Return the tokens that `detach_trunk(length)` would copy to a tail; None if it fails."""
        trunk = self.trunk
        needed_length = max(
            (
                count_common_prefix(checkpoint.tokens, trunk.tokens)
                for checkpoint in self.checkpoints
            ),
            default=0,
        )
        has_too_many_tails = needed_length > length and len(self.tails) >= MAX_TAILS
        if self.is_leased or trunk.kv is None or needed_length > 2 * length or has_too_many_tails:
            return None
        return max(0, needed_length - length)

    def detach_trunk(self, length: int) -> KV | None:
        """Remove and return the trunk's KV, truncated to `length`; None if a copy is cheaper."""
        trunk, displaced_tokens = self.trunk, self.count_displaced_tokens(length)
        if trunk.kv is None or displaced_tokens is None:
            return None
        needed_length = length + displaced_tokens
        if needed_length > length:
            self.tails.append(
                Span(trunk.tokens[:needed_length], length, trunk.copy_range(length, needed_length))
            )
        kv, trunk.kv = trunk.kv, None
        kv.length = length
        return kv

    def free_unused_kv(self) -> None:
        """Free the KV that no checkpoint needs."""
        needed_ends: dict[Span, int] = {}
        for checkpoint in self.checkpoints:
            for span, _, end in self.find_covering_spans(checkpoint.tokens):
                needed_ends[span] = max(needed_ends.get(span, 0), end)
        self.tails = [tail for tail in self.tails if tail in needed_ends]
        for span, end in needed_ends.items():
            is_unleased = span.kv and not (self.is_leased and span is self.trunk)
            if is_unleased and 2 * (end - span.start) < len(span.tokens) - span.start:
                span.kv, span.tokens = span.copy_range(span.start, end), span.tokens[:end]

    @property
    def used_at(self) -> float:
        return max((checkpoint.used_at for checkpoint in self.checkpoints), default=0.0)

    @property
    def length(self) -> int:
        return max((len(checkpoint.tokens) for checkpoint in self.checkpoints), default=0)

    @property
    def kv_bytes(self) -> int:
        token_bytes = self.namespace.layout.token_bytes
        spans = (self.trunk, *self.tails)
        return sum(span.kv.nbytes if span.kv else len(span.tokens) * token_bytes for span in spans)


def _count_bytes(trees: list[KVTree], checkpoints: Iterable[Checkpoint]) -> int:
    states = {id(checkpoint.state): checkpoint.state for checkpoint in checkpoints}
    return sum(state.nbytes for state in states.values()) + sum(tree.kv_bytes for tree in trees)


class MemoryTier:
    """All trees in memory. Owned by the generation thread."""

    def __init__(self) -> None:
        self.trees: list[KVTree] = []

    @property
    def nbytes(self) -> int:
        return _count_bytes(
            self.trees, (checkpoint for tree in self.trees for checkpoint in tree.checkpoints)
        )

    @property
    def active_bytes(self) -> int:
        return _count_bytes(self.get_active_trees(), self.get_active_checkpoints())

    def get_active_checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints that the active conversation's next turn may resume from."""
        checkpoints = []
        for tree in self.get_active_trees():
            usable = [
                checkpoint
                for checkpoint in tree.checkpoints
                if not get_role_properties(checkpoint.role).is_edit_only
            ]
            usable.sort(key=lambda checkpoint: (checkpoint.used_at, len(checkpoint.tokens)))
            checkpoints += usable[-MAX_ACTIVE_STATES:]
        return checkpoints

    def get_active_trees(self) -> list[KVTree]:
        """Return the latest conversation, and those for which it is only a side request.

        A side request, for a title or from a sub-agent, is much shorter than its conversation.
        """
        conversations = (tree for tree in self.trees if not tree.is_prediction)
        trees = sorted(conversations, key=lambda tree: (tree.is_leased, tree.used_at), reverse=True)
        active: list[KVTree] = []
        for tree in trees:
            is_recent = trees[0].used_at - tree.used_at < IDLE_SECONDS or tree.is_leased
            if is_recent and tree.length >= SIDE_REQUEST_RATIO * sum(
                newer.length for newer in active
            ):
                active.append(tree)
        return active

    def get_trees(self, namespace: Namespace) -> list[KVTree]:
        return [
            tree for tree in self.trees if tree.namespace.model_id.key == namespace.model_id.key
        ]

    def remove_checkpoints(
        self, tree: KVTree, checkpoints: list[Checkpoint], reason: str = ""
    ) -> None:
        """Remove `checkpoints` and free the KV that only they needed. Log `reason`, if given."""
        for checkpoint in checkpoints if reason else ():
            log_removal(checkpoint.role, len(checkpoint.tokens), reason)
        tree.checkpoints = [
            checkpoint for checkpoint in tree.checkpoints if checkpoint not in checkpoints
        ]
        if tree.checkpoints or tree.is_leased:
            tree.free_unused_kv()
        elif tree in self.trees:
            self.remove_tree(tree)

    def remove_tree(self, tree: KVTree) -> None:
        """Remove `tree` and free its arrays now, even if references to it remain."""
        self.trees.remove(tree)
        tree.trunk.kv, tree.tails, tree.checkpoints = None, [], []

    def invalidate_leased(self, error: BaseException) -> None:
        """Drop the checkpoints of every tree that a run holds: `error` may have damaged its KV."""
        for tree in self.trees:
            if tree.is_leased:
                tree.device_error, tree.checkpoints, tree.tails = error, [], []
                tree.trunk.tokens = tree.trunk.tokens[:0]

    def merge_prefix_trees(self, tree: KVTree) -> None:
        """Move into `tree` the unleased trees that are prefixes of its trunk, freeing their KV."""
        for other in self.get_trees(tree.namespace):
            checkpoints = other.checkpoints
            if (
                not other.is_leased
                and other.find_prefix_checkpoints(tree.trunk.tokens) == checkpoints
            ):
                existing_positions = {
                    len(checkpoint.tokens)
                    for checkpoint in tree.find_prefix_checkpoints(tree.trunk.tokens)
                }
                tree.checkpoints += [
                    checkpoint
                    for checkpoint in checkpoints
                    if len(checkpoint.tokens) not in existing_positions
                ]
                self.remove_tree(other)

    def list_entries(self) -> dict[Entry, tuple[KVTree, Checkpoint]]:
        timestamps = {
            checkpoint: checkpoint.used_at for tree in self.trees for checkpoint in tree.checkpoints
        }
        for checkpoint, timestamp in fix_future_timestamps(timestamps).items():
            checkpoint.used_at = timestamp
        return {
            checkpoint.create_entry(): (tree, checkpoint)
            for tree in self.trees
            for checkpoint in tree.checkpoints
        }
