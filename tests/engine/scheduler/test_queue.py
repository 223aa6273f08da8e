"""The prefill order, on a simulated generation thread with seeded arrivals."""

from dataclasses import dataclass, field
from itertools import pairwise
from random import Random

import pytest

from qmlx_plugins.engine.scheduler.queue import MAX_WAIT_SECONDS, SLICE_SECONDS, PrefillQueue

TOKENS_PER_SECOND = 360
SLICE_TOKENS = int(TOKENS_PER_SECOND * SLICE_SECONDS)
DECODE_STEP_SECONDS = 0.02
SEEDS = range(20)


@dataclass(eq=False)
class SimulatedJob:
    arrived_at: float
    token_count: int
    reply_tokens: int = 1
    position: int = 0
    finished_at: float | None = None
    chunk_times: list[float] = field(default_factory=list)

    def __post_init__(self):
        self.tokens, self.served_at = range(self.token_count), self.arrived_at
        prefill_seconds = self.token_count / TOKENS_PER_SECOND
        self.own_seconds = prefill_seconds + self.reply_tokens * DECODE_STEP_SECONDS


def simulate(jobs):
    """Run `jobs` to completion. As in the host, each step decodes a token and prefills a chunk."""
    queue, now = PrefillQueue(), 0.0
    pending, prefilling, decoding = sorted(jobs, key=lambda job: -job.arrived_at), [], []
    while pending or prefilling or decoding:
        if not (prefilling or decoding):
            now = max(now, pending[-1].arrived_at)
        while pending and pending[-1].arrived_at <= now:
            prefilling.append(pending.pop())
        selected = queue.select_job(prefilling, decoding, now, SLICE_TOKENS)
        assert selected or decoding, "the thread is idle while a job waits"
        now += DECODE_STEP_SECONDS * bool(decoding)
        for job in list(decoding):
            job.reply_tokens -= 1
            if not job.reply_tokens:
                job.finished_at = now
                decoding.remove(job)
        if selected:
            chunk_tokens = min(SLICE_TOKENS, selected.token_count - selected.position)
            selected.chunk_times.append(now)
            selected.position += chunk_tokens
            selected.served_at = now = now + chunk_tokens / TOKENS_PER_SECOND
            if selected.position == selected.token_count:
                prefilling.remove(selected)
                decoding.append(selected)


def create_short_turn(random, arrived_at):
    return SimulatedJob(arrived_at, random.randint(20, 700), random.randint(5, 200))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_short_turn_waits_for_at_most_one_slice(seed):
    random = Random(seed)
    long_jobs = [SimulatedJob(0, random.randint(90_000, 130_000)) for _ in range(1 + seed % 3)]
    turns = [create_short_turn(random, 20 * index + random.uniform(0, 8)) for index in range(10)]
    simulate(long_jobs + turns)
    for turn in turns:
        assert turn.finished_at - turn.arrived_at <= turn.own_seconds + SLICE_SECONDS + 1e-6


@pytest.mark.parametrize("seed", SEEDS)
def test_a_long_job_loses_only_the_time_of_the_others(seed):
    random = Random(seed)
    long_job = SimulatedJob(0, 60_000)
    turns = [create_short_turn(random, random.uniform(0, 150)) for _ in range(12)]
    simulate([long_job, *turns])
    assert long_job.finished_at <= sum(job.own_seconds for job in [long_job, *turns]) + 1e-6


@pytest.mark.parametrize("seed", SEEDS)
def test_no_job_starves_under_a_steady_stream(seed):
    """Each client sends its next turn before the previous one has ended."""
    random, long_count = Random(seed), 1 + seed % 3
    long_jobs = [SimulatedJob(0, random.randint(4_000, 9_000)) for _ in range(long_count)]
    max_tokens = random.choice([700, 2_000])
    stream = [
        SimulatedJob(3.0 * index, random.randint(20, max_tokens), 300) for index in range(200)
    ]
    simulate(long_jobs + stream)
    for job in long_jobs:
        for start, end in pairwise([job.arrived_at, *job.chunk_times]):
            waiting_count = sum(
                other.arrived_at <= start <= other.chunk_times[-1] for other in long_jobs + stream
            )
            assert end - start <= max(1, waiting_count) * 2 * (MAX_WAIT_SECONDS + SLICE_SECONDS)


def test_a_long_reply_does_not_delay_a_later_tool_result():
    reply, tool_step = SimulatedJob(0, 100, 6_000), SimulatedJob(30, 2_500)
    simulate([reply, tool_step])
    assert tool_step.finished_at - tool_step.arrived_at < tool_step.own_seconds + 0.2


def test_a_starved_job_stays_selected_until_it_is_served():
    """Two drivers share the queue, and the one that asks first may not own the job."""
    queue, starved, short = PrefillQueue(), SimulatedJob(0, 9_000), SimulatedJob(9, 20)
    for now in (MAX_WAIT_SECONDS, MAX_WAIT_SECONDS + 0.02):
        assert queue.select_job([starved, short], [], now, SLICE_TOKENS) is starved
    starved.served_at = now = MAX_WAIT_SECONDS + SLICE_SECONDS
    assert queue.select_job([starved, short], [], now, SLICE_TOKENS) is short
