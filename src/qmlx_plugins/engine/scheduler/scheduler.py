"""Combines the queue order, the time slice and the memory plan for one loaded model."""

import time
from collections.abc import Sequence

from qmlx_plugins.engine.model import Model, Ranks
from qmlx_plugins.engine.scheduler.memory_planner import MemoryPlanner
from qmlx_plugins.engine.scheduler.prefill_timer import PrefillTimer
from qmlx_plugins.engine.scheduler.queue import (
    SLICE_SECONDS,
    Job,
    JobT,
    PrefillQueue,
    count_remaining_tokens,
)
from qmlx_plugins.store.memory import IDLE_SECONDS
from qmlx_plugins.store.store import Store
from qmlx_plugins.support.tokens import to_token_array
from qmlx_plugins.types import Turn

DEFAULT_TOKENS_PER_SECOND = 360.0  # the reference model's, until a chunk has been timed
MIN_SLICE_TOKENS = 128  # smaller chunks measure mostly the fixed cost of a forward pass
SLICE_ALIGNMENT = 64  # a partial matrix tile costs as much as a full one
MIN_CONVERSATION_TOKENS = 256  # a shorter prompt, such as a health check, is no conversation


class QueuedJob:
    """The job of a request that has no run yet. Its driver fills in the prompt."""

    def __init__(self) -> None:
        self.tokens, self.position = to_token_array([]), 0
        self.arrived_at = self.served_at = time.monotonic()


class Scheduler:
    """Owned by the generation thread. Each host's driver asks it, and carries out the answer."""

    def __init__(self, store: Store, model: Model, ranks: Ranks) -> None:
        self.store, self.model, self.ranks = store, model, ranks
        self.memory_planner = MemoryPlanner(store, model)
        self.prefill_timer = PrefillTimer()
        self._queue = PrefillQueue()
        self._tokens_per_second = DEFAULT_TOKENS_PER_SECOND
        self._turn_times: dict[int, float] = {}  # by the uid of each conversation's latest turn
        self._has_waiting_jobs = False
        self._planned_at = 0.0

    @property
    def is_preemptive(self) -> bool:
        """Ranks must agree on every step, and their clocks do not."""
        return self.ranks.size == 1

    @property
    def slice_tokens(self) -> int:
        token_count = int(self._tokens_per_second * SLICE_SECONDS)
        return max(MIN_SLICE_TOKENS, token_count // SLICE_ALIGNMENT * SLICE_ALIGNMENT)

    def record_turn(self, turn: Turn) -> None:
        """Count the conversation of `turn` as active for the next `IDLE_SECONDS`."""
        now, previous_uid = time.monotonic(), turn.previous and turn.previous.uid
        self._turn_times = {
            uid: started_at
            for uid, started_at in self._turn_times.items()
            if uid != previous_uid and now - started_at < IDLE_SECONDS
        }
        if turn.prompt_tokens >= MIN_CONVERSATION_TOKENS:
            self._turn_times[turn.uid] = now

    def record_chunk(self, token_count: int, started_at: float) -> None:
        """Update the prefill speed from a chunk that began at monotonic time `started_at`."""
        seconds = time.monotonic() - max(started_at, self._planned_at)
        if token_count >= MIN_SLICE_TOKENS and seconds > 0:
            self._tokens_per_second = token_count / seconds

    def select_jobs(self, jobs: Sequence[JobT], decoding: Sequence[Job]) -> list[JobT]:
        """Return the jobs to prefill in the next step: one, several short ones, or none."""
        self._has_waiting_jobs = len(jobs) + len(decoding) > 1
        if not (self._has_waiting_jobs and self.is_preemptive):
            return list(jobs)
        slice_tokens, eligible = self.slice_tokens, self._filter_eligible(jobs, decoding)
        first = self._queue.select_job(eligible, decoding, time.monotonic(), slice_tokens)
        if first is None:
            return []
        selected = [first]
        for job in sorted(eligible, key=count_remaining_tokens):
            batch = [*selected, job]
            is_short = sum(map(count_remaining_tokens, batch)) <= slice_tokens
            if job is not first and is_short and self._can_batch([*batch, *decoding]):
                selected = batch
        return selected

    def plan_chunk(self, jobs: Sequence[Job], max_tokens: int, *, is_idle: bool = False) -> int:
        """Return the size of the next chunk of `jobs`, which are prefilled as one batch.

        It is the smallest of `max_tokens`, the time slice and what memory allows. All ranks must
        call this in step. Idle work never evicts the active conversation.
        """
        if self.is_preemptive and self._is_contended():
            max_tokens = min(max_tokens, self.slice_tokens)
        max_tokens = max(1, min(max_tokens, max(map(count_remaining_tokens, jobs))))
        context_tokens = max(job.position for job in jobs) + max_tokens
        chunk_tokens = self.memory_planner.plan_chunk(
            context_tokens, max_tokens, row_count=len(jobs), evicts_active=not is_idle
        )
        self._planned_at = time.monotonic()
        return min(self.ranks.all_gather(chunk_tokens))

    def evict_for_batch(self, jobs: Sequence[Job]) -> None:
        """Call before a step that may merge the caches of `jobs`."""
        if len(jobs) > 1 and self._can_batch(jobs):
            self.memory_planner.evict_for_batch([len(job.tokens) for job in jobs])

    def _filter_eligible(self, jobs: Sequence[JobT], decoding: Sequence[Job]) -> list[JobT]:
        """The jobs whose next chunk fits in memory beside the replies being decoded."""
        decoding_lengths = [len(job.tokens) for job in decoding]
        lengths = [len(job.tokens) for job in jobs]
        if jobs and not (
            self.store.disk_capacity or self.memory_planner.can_hold(lengths + decoding_lengths)
        ):
            # Without a disk, switching between these jobs would discard their progress.
            jobs = [min(jobs, key=lambda job: job.arrived_at)]

        def is_eligible(job: Job) -> bool:
            joins_decoding = count_remaining_tokens(job) <= self.slice_tokens + 1
            if joins_decoding:
                return self._can_batch([job, *decoding])
            return self.memory_planner.can_hold([len(job.tokens), *decoding_lengths])

        return [job for job in jobs if not decoding or is_eligible(job)]

    def _can_batch(self, jobs: Sequence[Job]) -> bool:
        return self.memory_planner.can_batch([len(job.tokens) for job in jobs])

    def _is_contended(self) -> bool:
        """Whether a request waits, or a second conversation may send one at any time."""
        return self._has_waiting_jobs or len(self._turn_times) > 1
