"""The order in which waiting prompts are prefilled. It uses no clock, array or host."""

import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

from qmlx_plugins.support.tokens import Tokens, count_common_prefix
from qmlx_plugins.types import NEAR

SLICE_SECONDS = 2.0  # the longest chunk while another conversation is active
MAX_WAIT_SECONDS = 10.0  # after which the longest-waiting job gets one slice
MIN_SHARED_TOKENS = 256  # a shorter common prefix is not worth a wait or a checkpoint


class Job(Protocol):
    """A request that needs the generation thread. Times are monotonic seconds."""

    tokens: Tokens
    position: int  # tokens that are cached or prefilled
    arrived_at: float
    served_at: float  # the end of its latest chunk; `arrived_at` before the first


JobT = TypeVar("JobT", bound=Job)


def count_remaining_tokens(job: Job) -> int:
    return len(job.tokens) - job.position


def shares_pending_prefix(job: Job, leader: Job) -> bool:
    """Whether `job` should wait, because `leader` is about to prefill a prefix that they share."""
    common_tokens = count_common_prefix(job.tokens, leader.tokens)
    is_worth_waiting = common_tokens - job.position >= MIN_SHARED_TOKENS
    return is_worth_waiting and common_tokens - leader.position > NEAR


class PrefillQueue:
    """Decoding first, then the least remaining prefill, with aging against starvation.

    Owned by the generation thread.
    """

    def __init__(self) -> None:
        self._aged_at = -math.inf  # when a job last ran out of order
        self._aged_job_id: int | None = None  # of that job
        self._long_chunk_at = -math.inf  # when a job of over one slice last ran

    def select_job(
        self, jobs: Sequence[JobT], decoding: Sequence[Job], now: float, slice_tokens: int
    ) -> JobT | None:
        """Return the job whose chunk runs next, or None if the next step should only decode.

        `slice_tokens` is the number of tokens that are prefilled in `SLICE_SECONDS`.
        """
        if not jobs:
            return None
        shortest = min(jobs, key=count_remaining_tokens)
        slice_count = count_remaining_tokens(shortest) / slice_tokens
        is_long = slice_count > 1
        yields = is_long and any(_has_priority(job, shortest, slice_count, now) for job in decoding)
        selected = None if yields else shortest

        starved = min(jobs, key=lambda job: job.served_at)
        # A short turn waits for at most one long chunk in any MAX_WAIT_SECONDS.
        blocked_at = self._aged_at if is_long and not yields else self._long_chunk_at
        if now - max(starved.served_at, blocked_at) >= MAX_WAIT_SECONDS:
            self._aged_job_id, self._aged_at = id(starved), now
        # The driver that asks may not be the job's own, so the choice holds until it is served.
        if id(starved) == self._aged_job_id and starved.served_at < self._aged_at:
            selected = starved
        if selected is not None and count_remaining_tokens(selected) > slice_tokens:
            self._long_chunk_at = now
        return selected


def _has_priority(decoding: Job, prefill: Job, slice_count: float, now: float) -> bool:
    """A reply that has run for longer than a newer prefill needs does not delay that prefill."""
    decode_seconds = now - decoding.served_at
    return decoding.arrived_at > prefill.arrived_at or decode_seconds < slice_count * SLICE_SECONDS
