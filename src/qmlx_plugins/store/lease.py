"""A running request's exclusive use of a tree's KV, through which it saves checkpoints."""

import time
from collections.abc import Callable
from typing import Literal

from qmlx_plugins.store.layers import BatchSlot, Caches, State
from qmlx_plugins.store.memory import Checkpoint, KVTree, MemoryTier, Span
from qmlx_plugins.store.pruning import (
    MIN_STEPS,
    RECENT_STATE_COUNT,
    STEP_TOKENS,
    count_fitting_steps,
)
from qmlx_plugins.support.tokens import Tokens
from qmlx_plugins.types import NEAR, Mark, Role
from qmlx_plugins.types.roles import get_role_properties

MAX_STEPS = 12  # besides those that a mark needs
MIN_STEP_GAP = 52  # a step within this many tokens after a retained checkpoint is removed


class Lease:
    """A request's exclusive handle on a tree's KV, which the host extends without a copy.

    Owned by the generation thread.
    """

    def __init__(self, memory: MemoryTier, tree: KVTree, tokens: Tokens, caches: Caches) -> None:
        self.cached_tokens = len(tokens)
        self.tier: Literal["memory", "disk", "none"] = "none"
        self.reused = False
        self.resumed_from: Role | None = None
        self.namespace = tree.namespace
        self.tokens = tokens  # the tokens that the cache is known to have processed
        # The host's driver replaces this function when the request moves into a batch.
        self.get_slot: Callable[[], BatchSlot] = lambda: BatchSlot(caches)
        self._memory, self._tree = memory, tree
        self._progress: Checkpoint | None = None
        tree.is_leased, tree.is_prediction = True, False
        tree.trunk = Span(
            tokens, 0, get_leased_kv=lambda end: self.namespace.layout.view_kv(self.get_slot(), end)
        )
        self._snapshot_kv()

    @property
    def device_error(self) -> BaseException | None:
        """The device error that invalidated this lease, if there was one."""
        return self._tree.device_error

    def adopt_progress(self) -> None:
        """Let the next `progress` checkpoint replace the one that this lease resumed from."""
        checkpoints = self._tree.find_prefix_checkpoints(self.tokens)
        resumed = (
            checkpoint
            for checkpoint in checkpoints
            if len(checkpoint.tokens) == self.cached_tokens and checkpoint.role == "progress"
        )
        self._progress = next(resumed, None)

    def save_checkpoint(self, tokens: Tokens, role: Role, *, urgent: bool = False) -> None:
        """Save the state of the request, which has processed exactly `tokens`.

        With `urgent`, the write policy is asked about it with the reason `periodic`.
        """
        if self.device_error:
            return
        layout, slot = self.namespace.layout, self.get_slot()
        layout.view_kv(slot, len(tokens), exact=not layout.is_stateless)
        if len(tokens) > len(self.tokens):
            self.tokens = self._tree.trunk.tokens = tokens
            self._snapshot_kv()
        checkpoint = self.get_or_create_checkpoint(tokens, role, lambda: layout.copy_state(slot))
        checkpoint.is_urgent |= urgent
        superseded = self._progress
        self._progress = checkpoint if checkpoint.role == "progress" else None
        if superseded and superseded is not checkpoint:
            self._memory.remove_checkpoints(self._tree, [superseded])

    def get_or_create_checkpoint(
        self, tokens: Tokens, role: Role, create_state: Callable[[], State]
    ) -> Checkpoint:
        """Return the tree's checkpoint at `tokens`, and mark its ancestors as used."""
        on_path = self._tree.find_prefix_checkpoints(tokens)
        now = time.time()
        checkpoint = next(
            (checkpoint for checkpoint in on_path if len(checkpoint.tokens) == len(tokens)), None
        )
        if checkpoint is None:
            checkpoint = Checkpoint(tokens, create_state(), role, now, self.reused)
            self._tree.checkpoints.append(checkpoint)
        elif role != "progress":
            _change_role(checkpoint, role)
        if len(tokens) == self.cached_tokens:
            self.resumed_from = checkpoint.role
        for ancestor in on_path:
            ancestor.used_at = now
            ancestor.reused = ancestor.reused or self.reused
            ancestor.considered_reasons -= {"idle", "leaving", "shutdown"}
        return checkpoint

    def prune_checkpoints(self, tokens: Tokens, marks: list[Mark]) -> None:
        """Retain the checkpoints along `tokens` that a mark needs, and the latest of the others.

        Where two marks need one checkpoint, the first sets its role.
        """
        if self.device_error:
            return
        self._memory.merge_prefix_trees(self._tree)
        on_path = sorted(
            self._tree.find_prefix_checkpoints(tokens),
            key=lambda checkpoint: len(checkpoint.tokens),
        )
        retained = {
            checkpoint
            for checkpoint in on_path
            if checkpoint.role == "fork" and len(checkpoint.tokens) == self.cached_tokens
        }
        for position, role in marks:
            preceding = (other for other in reversed(on_path) if len(other.tokens) <= position)
            checkpoint = next(preceding, None)
            is_near = checkpoint is not None and position - len(checkpoint.tokens) <= NEAR
            if checkpoint and role == "boundary" and checkpoint.role == "step":
                # The mark's state has moved to disk. Do not demote an older step to disk too.
                is_near &= len(checkpoint.tokens) >= min(position, self.cached_tokens)
            if (
                checkpoint
                and checkpoint not in retained
                and (is_near or not get_role_properties(role).is_edit_only)
            ):
                retained.add(checkpoint)
                if is_near:
                    _change_role(checkpoint, role)
        for checkpoint in on_path[:-1]:
            if checkpoint in retained:
                continue
            if demoted_role := get_role_properties(checkpoint.role).demoted_role:
                _change_role(checkpoint, demoted_role)
            else:
                self._memory.remove_checkpoints(self._tree, [checkpoint])
                on_path.remove(checkpoint)
        redundant = self._find_redundant(on_path, retained)
        self._memory.remove_checkpoints(self._tree, redundant, "its conversation has newer ones")

    def _find_redundant(
        self, on_path: list[Checkpoint], marked: set[Checkpoint]
    ) -> list[Checkpoint]:
        """Return the steps over the memory budget, and old boundaries that were not written."""
        steps, last_position = [], 0
        for checkpoint in on_path:
            if checkpoint.role == "step":
                if (
                    len(checkpoint.tokens) - last_position <= MIN_STEP_GAP
                    and checkpoint not in marked
                ):
                    continue
                steps.append(checkpoint)
            last_position = len(checkpoint.tokens)
        newest_first = steps[::-1]
        by_priority = [
            *newest_first[:MIN_STEPS],
            *filter(marked.__contains__, newest_first),
            *newest_first[:MAX_STEPS],
        ]
        max_step_count = count_fitting_steps(
            STEP_TOKENS - last_position, self.namespace.layout.state_tokens
        )
        retained = list(dict.fromkeys(by_priority))[:max_step_count]
        boundaries = [checkpoint for checkpoint in on_path if checkpoint.role == "boundary"]
        old_boundaries = boundaries[:-RECENT_STATE_COUNT]
        excess_steps = [
            checkpoint
            for checkpoint in on_path
            if checkpoint.role == "step" and checkpoint not in retained
        ]
        return excess_steps + old_boundaries

    def close(self, *, keep: bool = True) -> None:
        """Return the KV to the tree. With `keep=False`, free it and remove its checkpoints."""
        tree, trunk = self._tree, self._tree.trunk
        if not tree.is_leased:
            return
        try:
            if self.device_error or not keep:
                trunk.kv = None
            elif trunk.kv is None and tree.checkpoints:
                trunk.kv = self.namespace.layout.take_kv(self.get_slot(), len(trunk.tokens))
        finally:
            tree.is_leased, trunk.get_leased_kv = False, None
            self.get_slot, self._progress = lambda: BatchSlot([]), None
            self._memory.remove_checkpoints(tree, [] if trunk.kv else tree.checkpoints)

    def _snapshot_kv(self) -> None:
        # The host replaces plain KV when it quantizes it, so the tree needs its own handle.
        if self.namespace.max_position is not None and len(self.tokens):
            self._tree.trunk.kv = self.namespace.layout.take_kv(self.get_slot(), len(self.tokens))


def _change_role(checkpoint: Checkpoint, role: Role) -> None:
    """Set the role. A shared checkpoint can only become `pinned`."""
    if checkpoint.role != role and (
        not get_role_properties(checkpoint.role).is_shared or role == "pinned"
    ):
        checkpoint.role = role
        checkpoint.considered_reasons.clear()
