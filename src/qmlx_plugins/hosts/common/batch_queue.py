"""Applies the scheduler's decisions to the prefills of one mlx-lm BatchGenerator."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from qmlx_plugins.engine.request_context import ContextCaches, RequestContext
from qmlx_plugins.engine.run import Run
from qmlx_plugins.engine.scheduler.scheduler import Scheduler
from qmlx_plugins.hosts.patching.patch_points import Kwargs

generate = importlib.import_module("mlx_lm.generate")  # the package has a function of this name


@dataclass
class QueuedPrefill:
    run: Run
    options: Kwargs  # of `insert_segments`, without the tokens and caches
    start: int  # the position from which the generator counts its progress


def insert_with_uid(
    generator: Any, uid: int, prompt: list[int], position: int, options: Kwargs
) -> None:
    """Insert `prompt[position:]` under the `uid` that the host already knows it by."""
    options = options | {"segments": [[prompt[position:]]], "all_tokens": [prompt[:position]]}
    next_uid, generator._uid_count = generator._uid_count, uid
    try:
        generator.insert_segments(**options)
    finally:
        generator._uid_count = next_uid


def allocate_uid(generator: Any) -> int:
    uid: int = generator._uid_count
    generator._uid_count = uid + 1
    return uid


class BatchQueue:
    """A prefill that is not selected leaves the generator, and the store keeps its progress.

    To the host, the request is still in the batch. Owned by the generation thread.
    """

    def __init__(self) -> None:
        self.prefills: dict[int, QueuedPrefill] = {}  # by the generator's uid

    def collect_runs(self, generator: Any) -> dict[int, Run]:
        """Drop the runs that have ended, and return the others that `generator` must prefill."""
        self.prefills = {
            uid: prefill for uid, prefill in self.prefills.items() if not prefill.run.has_ended
        }
        queued_uids = generator._find_uids(self.prefills)
        # Continuous MTP takes some requests out of the generator's queue, and prefills them itself.
        return {
            uid: prefill.run
            for uid, prefill in self.prefills.items()
            if prefill.run.is_suspended or uid in queued_uids
        }

    @contextmanager
    def prepare_step(
        self, scheduler: Scheduler, generator: Any, selected: Sequence[Run], decoding: Sequence[Run]
    ) -> Iterator[None]:
        """Resume the `selected` runs, and set the chunk size of the generator's next step."""
        for uid, prefill in list(self.prefills.items()):
            if (run := prefill.run) in selected and run.is_suspended:
                caches = ContextCaches(run.resume_prefill(), RequestContext(run=run))
                options = prefill.options | {"caches": [caches]}
                insert_with_uid(generator, uid, run.tokens.tolist(), run.position, options)
        step_tokens = generator.prefill_step_size
        if selected:
            scheduler.evict_for_batch([*selected, *decoding])
            batch_runs = selected[: generator.prefill_batch_size]
            generator.prefill_step_size = scheduler.plan_chunk(batch_runs, step_tokens)
        try:
            yield
        finally:
            generator.prefill_step_size = step_tokens

    def record_progress(self, responses: list[Any]) -> None:
        """Pass a step's prompt responses to their runs."""
        for response in responses:
            if (prefill := self.prefills.get(response.uid)) and not prefill.run.has_ended:
                if response.end_of_prompt:
                    self.prefills.pop(response.uid).run.position = len(prefill.run.tokens)
                else:
                    prefill.run.record_chunk(prefill.start + response.progress[0])

    def report_disconnected(self) -> list[Any]:
        """Return prompt responses for suspended requests whose clients have disconnected.

        mlx-lm removes a canceled request only when a step reports on it.
        """
        return [
            generate.PromptProcessingBatch.Response(uid, (0, 1), False, False)
            for uid, prefill in self.prefills.items()
            if prefill.run.is_suspended and prefill.run.turn and prefill.run.turn.outcome
        ]
