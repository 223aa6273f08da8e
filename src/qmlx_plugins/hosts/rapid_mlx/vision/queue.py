"""Applies the scheduler's decisions to the vision lane, which runs one request at a time."""

from typing import Any

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.engine.scheduler.queue import Job, shares_pending_prefix
from qmlx_plugins.engine.scheduler.scheduler import QueuedJob
from qmlx_plugins.hosts.rapid_mlx.vision.lane import VisionLane, VisionPrompt
from qmlx_plugins.types import Turn


class VisionQueue:
    """Moves the selected request to the front of the host's queue. Generation thread only."""

    def __init__(self, engine: Engine, lane: VisionLane) -> None:
        self._engine, self._lane = engine, lane
        self._queued: dict[str, QueuedJob] = {}  # by request id

    def schedule_step(self, turns: dict[str, Turn]) -> None:
        """Call before the host admits requests. `turns` is keyed by request id."""
        lane, host, scheduler = self._lane, self._lane.scheduler, self._engine.scheduler
        requests = [*host.running.values(), *list(host.waiting)]
        self._discard_all_except({request.request_id for request in requests})
        if not (scheduler and self._engine.is_caching and host.cooperative_prefill and requests):
            return
        current = requests[0] if host.running else None
        if current is None or self._can_suspend(current):
            jobs = {self._get_job(request, len(requests)): request for request in requests}
            eligible = [
                job for job in jobs if not any(_waits_for_leader(job, other) for other in jobs)
            ]
            selected = jobs[scheduler.select_jobs(eligible or list(jobs), [])[0]]
            if selected is not current:
                if current is not None:
                    lane.suspend_request(current)
                _move_to_front(host.waiting, selected)
            current = selected
        blocking_turn = turns.get(current.request_id)
        for request_id, turn in turns.items():
            if turn is blocking_turn:
                turn.set_waiting_for(None)
            elif blocking_turn and request_id in host.requests:
                turn.set_waiting_for(blocking_turn.uid)

    def _can_suspend(self, request: Any) -> bool:
        prompt = self._lane.prompts.get(request.request_id)
        is_decoding = self._lane.scheduler.batch_generator.active_batch is not None
        return bool(prompt and prompt.run and prompt.run.can_suspend and not is_decoding)

    def _get_job(self, request: Any, request_count: int) -> Job:
        prompt: VisionPrompt | None = self._lane.prompts.get(request.request_id)
        if prompt and prompt.run:
            self._queued.pop(request.request_id, None)
            return prompt.run
        job = self._queued.setdefault(request.request_id, QueuedJob())
        if request_count > 1:
            try:
                job.tokens = self._lane.get_prompt(request).encoded.tokens
            except Exception:  # the host reports the error, and a job of no tokens is admitted next
                return job
            job.position = self._engine.reserve_prefix(job, job.tokens).cached_tokens
        return job

    def _discard_all_except(self, request_ids: set[str]) -> None:
        for request_id in self._queued.keys() - request_ids:
            del self._queued[request_id]
        self._lane.discard_prompts(self._lane.prompts.keys() - request_ids)


def _waits_for_leader(job: Job, leader: Job) -> bool:
    """Whether `job` has not started, and `leader` is about to prefill a prefix that they share."""
    is_started = not isinstance(leader, QueuedJob)
    return isinstance(job, QueuedJob) and is_started and shares_pending_prefix(job, leader)


def _move_to_front(waiting: Any, request: Any) -> None:
    """The event loop may append to `waiting` meanwhile, so only its left end is used."""
    skipped = []
    while (first := waiting.popleft()) is not request:
        skipped.append(first)
    waiting.extendleft([*reversed(skipped), request])
