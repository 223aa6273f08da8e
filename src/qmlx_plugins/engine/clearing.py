"""Applies `cache clear` to a running server, so that cleared text is not written again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from qmlx_plugins.engine.run import Run
from qmlx_plugins.engine.turns import TurnTracker
from qmlx_plugins.store.clear_log import ClearEvent, compute_conversation_tag
from qmlx_plugins.store.memory import Checkpoint
from qmlx_plugins.store.store import Store
from qmlx_plugins.support.tokens import Tokens, is_on_path


class ClearHandler:
    """Removes cleared conversations from memory. Owned by the generation thread.

    After a clear event, the store writes nothing until `apply_clears` has run.
    """

    def __init__(
        self, store: Store, turns: TurnTracker, reset_idle_work: Callable[[], None]
    ) -> None:
        self._store, self._turns, self._reset_idle_work = store, turns, reset_idle_work
        self._is_suspended = False

    @property
    def is_pending(self) -> bool:
        return bool(self._store.writer and self._store.writer.get_unapplied_clears())

    def poll_clear_log(self) -> None:
        """Poll for clear events now. Each request and each disk usage refresh also polls."""
        if self._store.disk:
            self._store.disk.records.clear_log.poll_events()

    @contextmanager
    def defer_clears(self) -> Iterator[None]:
        """Disable `apply_clears` during idle work, which cannot be reset while it runs."""
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def apply_clears(self, runs: Sequence[Run]) -> None:
        """Drop cleared checkpoints from memory. Those of `runs` stay until their run ends."""
        writer = self._store.writer
        if writer is None or self._is_suspended:
            return
        events = writer.get_unapplied_clears()
        cleared_runs = [run for run in runs if run.turn and self._turns.is_cleared(run.turn)]
        writer.blocked_prompts = [run.tokens for run in cleared_runs]
        active_prompts = [run.tokens for run in runs if not run.has_ended]
        if events:
            self._remove_checkpoints(
                lambda checkpoint: _is_cleared(checkpoint, events), active_prompts
            )
            self._turns.clear_conversations()
            self._reset_idle_work()
            writer.applied_clear_count += len(events)
        if ended_prompts := [run.tokens for run in cleared_runs if run.has_ended]:
            active_prompts = [run.tokens for run in cleared_runs if not run.has_ended]
            self._remove_checkpoints(
                lambda checkpoint: is_on_path(checkpoint.tokens, ended_prompts), active_prompts
            )

    def _remove_checkpoints(
        self, is_cleared: Callable[[Checkpoint], bool], active_prompts: list[Tokens]
    ) -> None:
        memory = self._store.memory
        for tree in list(memory.trees):
            cleared = list(filter(is_cleared, tree.checkpoints))
            for checkpoint in cleared:
                checkpoint.label = checkpoint.label.strip_questions()
            memory.remove_checkpoints(
                tree,
                [
                    checkpoint
                    for checkpoint in cleared
                    if not is_on_path(checkpoint.tokens, active_prompts)
                ],
            )


def _is_cleared(checkpoint: Checkpoint, events: list[ClearEvent]) -> bool:
    """Idle work leaves no label, so a checkpoint without one may belong to any conversation."""
    tag = compute_conversation_tag(checkpoint.label)
    return not any(checkpoint.label) or any(
        event.matches_prompt(checkpoint.tokens, tag) for event in events
    )
