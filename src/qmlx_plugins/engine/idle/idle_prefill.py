"""Prefills one prediction in short chunks, so that a new request waits for at most one."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from qmlx_plugins.engine.model import Model, Ranks
from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.policy import Policy
from qmlx_plugins.engine.prompt_layout import Rendering, compute_layout, encode_prediction
from qmlx_plugins.engine.restore import find_best_hit, restore_checkpoint
from qmlx_plugins.engine.run import Run
from qmlx_plugins.engine.scheduler.power import is_on_battery
from qmlx_plugins.engine.scheduler.scheduler import Scheduler
from qmlx_plugins.engine.turns import has_reply
from qmlx_plugins.store.layers import Caches
from qmlx_plugins.store.store import Hit, Store
from qmlx_plugins.support.errors import log
from qmlx_plugins.support.tokens import Tokens
from qmlx_plugins.types import NEAR, Guess, Mark, Turn

CHUNK_SECONDS = 0.15  # a request waits for one chunk at most, and speed falls as a prompt grows
FIRST_CHUNK_TOKENS, MIN_CHUNK_TOKENS = 32, 4
MIN_METAL_CHUNK_TOKENS = 128  # the batched expert kernel needs four rows for each expert
MAX_BATTERY_TOKENS = 2048  # that a job may prefill without mains power
LONG_TOKENS = 65_536  # in a longer prompt, checkpoints that serve only edits leave memory
LOAD_BYTES = 256 << 20  # read from disk between two checks for waiting requests


class IdleProgress(NamedTuple):
    uid: int  # of the turn that the work follows
    description: str
    cached_tokens: int
    processed_tokens: int
    prompt_tokens: int
    seconds: float = 0.0  # spent prefilling
    pause_reason: str = ""  # shown in the status report


@dataclass(eq=False)
class IdleJob:
    turn: Turn
    prediction: Guess
    rendering: Rendering | None
    is_date_rollover: bool = False  # it prefills a whole conversation with a new date
    progress: IdleProgress | None = None

    @property
    def description(self) -> str:
        if self.is_date_rollover:
            return "the conversation with today's date"
        return "the next turn" if self.prediction.first else "a cancelled prompt"

    @property
    def may_evict_active(self) -> bool:
        """Whether it is its conversation's most likely next prompt, and so replaces the last."""
        return not (self.prediction.delay and self.turn.reply_tool_calls)

    @cached_property
    def tokens(self) -> Tokens | None:
        """The tokens to prefill. Computing them replaces `rendering` with their rendering."""
        if not self.prediction.first:
            return self.turn.tokens[:-1] if self.turn.tokens is not None else None
        if (encoded := encode_prediction(self.rendering, self.prediction)) is None:
            return None
        self.rendering, tokens = encoded
        return tokens


class IdlePrefiller:
    """Owned by the generation thread. Any thread may read its counters and `progress`."""

    def __init__(self, store: Store, policy: Policy) -> None:
        self.prefilled_tokens = 0  # since startup
        self.progress: IdleProgress | None = None  # replaced whole, so any thread may read it
        self.refusal_counts: Counter[str] = Counter()  # by reason; replaced whole
        self.scheduler: Scheduler | None = None  # of the loaded model
        self._store, self._policy = store, policy
        self._chunk_tokens = FIRST_CHUNK_TOKENS

    def run_job(
        self,
        model: Model,
        job: IdleJob,
        is_interrupted: Callable[[], bool],
        run_maintenance: Callable[[], None],
    ) -> bool:
        """Run `job` until it ends or is interrupted. Return True if it needs no more work."""
        tokens = job.tokens
        if tokens is None or not len(tokens):
            return True
        if self._pause_on_battery(job):
            return False
        hit = find_best_hit(self._store, model, tokens, len(tokens))
        is_cached = hit.position >= len(tokens)
        reason = None if is_cached else self._find_refusal_reason(model, job, hit, tokens)
        if reason:
            self.record_refusal(job, reason)
        if is_cached or reason:
            self.progress = None
            return True
        start = IdleProgress(job.turn.uid, job.description, hit.position, hit.position, len(tokens))
        job.progress = (job.progress or start)._replace(processed_tokens=hit.position)
        if self._pause_on_battery(job):
            return False
        self.evict_for_job(job, hit, tokens)
        is_finished = self._prefill_job(
            model,
            job,
            tokens,
            lambda: is_interrupted() or _is_blocked_by_battery(job),
            run_maintenance,
        )
        self.progress = (
            None if is_finished else job.progress._replace(pause_reason="a request is running")
        )
        return is_finished

    def record_refusal(self, job: IdleJob, reason: str) -> None:
        self.refusal_counts = self.refusal_counts + Counter([reason])
        log.info("after uid=%d a prediction was refused: %s", job.turn.uid, reason)

    def load_latest_conversation(self, model: Model, is_interrupted: Callable[[], bool]) -> None:
        """Restore the most recently used conversation from disk, `LOAD_BYTES` at a time."""
        store, namespace = self._store, model.namespaces[-1]
        tokens = store.disk.get_latest_prompt(namespace.model_id) if store.disk else None
        if tokens is None or not store.has_capacity(
            find_best_hit(store, model, tokens, 0), len(tokens)
        ):
            return
        hit = find_best_hit(store, model, tokens, len(tokens))
        if hit.checkpoint or (hit.tree and namespace.layout.is_stateless):
            return
        step_tokens = LOAD_BYTES // max(1, namespace.layout.token_bytes)
        for limit in range(step_tokens, len(tokens) + step_tokens, step_tokens):
            if is_interrupted():
                return
            lease, _, _ = restore_checkpoint(store, model, Ranks(), tokens, min(limit, len(tokens)))
            if lease.cached_tokens:
                lease.save_checkpoint(tokens[: lease.cached_tokens], "progress")
                lease.prune_checkpoints(tokens, [])
            lease.close()

    def _pause_on_battery(self, job: IdleJob) -> bool:
        if job.progress and _is_blocked_by_battery(job):
            self.progress = job.progress._replace(pause_reason="on battery")
            return True
        return False

    def _find_refusal_reason(
        self, model: Model, job: IdleJob, hit: Hit, tokens: Tokens
    ) -> str | None:
        """Return why the result of `job` could not be stored, or None if it may run."""
        assert self.scheduler
        layout, store = hit.namespace.layout, self._store
        if not model.can_prefill(tokens):
            return "its images are no longer loaded"
        if job.progress is not None and hit.position + NEAR < job.progress.processed_tokens:
            return "its progress was evicted"
        is_next_turn = bool(job.prediction.first) and not job.is_date_rollover
        if is_next_turn and len(tokens) < layout.min_checkpoint_tokens:
            return "too short to be worth a checkpoint"
        fits_beside_active = self.scheduler.memory_planner.can_predict(hit, len(tokens))
        fits_limit = store.protects_active or store.has_capacity(hit, len(tokens))
        # The previous date's copy stays until the next request confirms the prediction.
        copy_count = 2 if job.is_date_rollover else 1
        fits_disk = copy_count * layout.count_bytes(len(tokens)) <= store.disk_capacity
        if not (fits_limit or (fits_disk and not is_next_turn)):
            return "over store.memory_limit"
        fits_alone = self.scheduler.memory_planner.can_hold([len(tokens)])
        if not (fits_beside_active or (job.may_evict_active and fits_alone and fits_disk)):
            return "not enough free memory"
        return None

    def evict_for_job(self, job: IdleJob, hit: Hit, tokens: Tokens) -> None:
        """Evict what a prediction displaces."""
        assert self.scheduler
        store = self._store
        if not (store.protects_active or store.has_capacity(hit, len(tokens))):
            store.evict_to_limit(
                max(0, store.memory_limit - hit.namespace.layout.count_bytes(len(tokens))),
                reason="the memory limit left no room for a prediction",
            )
        self.scheduler.memory_planner.evict_for_prompt(
            hit.namespace, tokens, len(tokens), evicts_active=job.may_evict_active
        )

    def _prefill_job(
        self,
        model: Model,
        job: IdleJob,
        tokens: Tokens,
        is_interrupted: Callable[[], bool],
        run_maintenance: Callable[[], None],
    ) -> bool:
        scheduler = self.scheduler
        assert scheduler
        lease, caches, stored_tokens = restore_checkpoint(
            self._store, model, Ranks(), tokens, len(tokens)
        )
        lease.reused = has_reply(job.turn.request)
        run = Run(scheduler, lease, tokens)
        try:
            end = self._plan_checkpoints(job, run, stored_tokens)
        except Exception as error:
            run.fail(error)
            raise
        self.run_chunks(job, run, caches, end, is_interrupted, run_maintenance)
        run.finish(RunOutcome.INTERRUPTED)
        self._finalize_job(job, run)
        if run.position >= end:
            log.info(
                "after uid=%d prefilled ahead from %d to %d", job.turn.uid, run.cached_tokens, end
            )
        return run.position >= end

    def run_chunks(
        self,
        job: IdleJob,
        run: Run,
        caches: Caches,
        end: int,
        is_interrupted: Callable[[], bool],
        run_maintenance: Callable[[], None],
    ) -> None:
        """Prefill up to `end`, or until `is_interrupted`. Only an error finishes `run`."""
        assert self.scheduler
        scheduler, model = self.scheduler, self.scheduler.model
        # This prompt may be much longer, and so slower, than the previous one.
        self._chunk_tokens = min(self._chunk_tokens, FIRST_CHUNK_TOKENS)

        def plan_chunk() -> int:
            self._chunk_tokens = max(
                self._chunk_tokens, MIN_METAL_CHUNK_TOKENS if model.uses_metal else MIN_CHUNK_TOKENS
            )
            return scheduler.plan_chunk([run], self._chunk_tokens, is_idle=not job.may_evict_active)

        try:
            with model.wire_memory():
                for start, stop in run.iterate_chunks(end, plan_chunk):
                    run_maintenance()
                    if is_interrupted():
                        break
                    self.progress, started_at = job.progress, time.perf_counter()
                    model.prefill_range(caches, run.tokens, start, stop)
                    self._record_chunk(
                        job, stop - start, time.perf_counter() - started_at, model.chunk_tokens
                    )
        except Exception as error:
            run.fail(error)
            raise
        finally:
            self.progress = None

    def _plan_checkpoints(self, job: IdleJob, run: Run, stored_tokens: int) -> int:
        """Plan the checkpoints of `run`, and return its end position. A next turn gets one."""
        last, turn = Mark(len(run.tokens), "ahead"), job.turn
        if job.prediction.first and not job.is_date_rollover:
            run.checkpoint_roles = dict([last])
            return last.position
        tokens = run.tokens if job.is_date_rollover or turn.tokens is None else turn.tokens
        state_tokens = run.lease.namespace.layout.state_tokens
        prompt = compute_layout(
            turn.request, tokens, job.rendering, run.cached_tokens, stored_tokens, state_tokens
        )
        marks = self._policy.collect_marks(turn, prompt)
        if job.is_date_rollover:
            marks = [last, *(mark for mark in marks if mark.role in ("system", "boundary"))]
        run.plan_checkpoints(marks or [last])
        return max(run.checkpoint_roles, default=run.cached_tokens)

    def _finalize_job(self, job: IdleJob, run: Run) -> None:
        store, namespace, turn = self._store, run.lease.namespace, job.turn
        if job.prediction.first:
            store.remove_superseded(
                namespace, run.tokens[: run.position], ("ahead", "progress", "reply")
            )
        if turn.outcome == "finished" and turn.tokens is not None:
            store.remove_superseded(namespace, turn.tokens, ("reply",))  # no quick retry came
        if run.position >= LONG_TOKENS:
            self._release_saved(run)
        store.evict_to_limit()

    def _release_saved(self, run: Run) -> None:
        """Free early checkpoints that are on disk, and those below the minimum length."""
        hit = self._store.find_hit(run.lease.namespace, run.tokens, run.position)
        if hit.tree and hit.checkpoint:
            saved_positions = {state.end for state in hit.disk_match.states}
            early = (
                checkpoint
                for checkpoint in hit.tree.find_prefix_checkpoints(run.tokens)
                if checkpoint.role in ("system", "question")
            )
            freed = [
                checkpoint
                for checkpoint in early
                if len(checkpoint.tokens) in saved_positions and checkpoint is not hit.checkpoint
            ]
            min_tokens = hit.namespace.layout.min_checkpoint_tokens
            too_short = [
                checkpoint
                for checkpoint in hit.tree.checkpoints
                if len(checkpoint.tokens) < min_tokens
            ]
            self._store.memory.remove_checkpoints(hit.tree, freed + too_short)

    def _record_chunk(self, job: IdleJob, tokens: int, seconds: float, max_tokens: int) -> None:
        """Record a chunk of `tokens` that took `seconds`, and size the next from its speed."""
        assert job.progress
        processed_tokens, total_seconds = (
            job.progress.processed_tokens + tokens,
            job.progress.seconds + seconds,
        )
        self.progress = job.progress = job.progress._replace(
            processed_tokens=processed_tokens, seconds=total_seconds
        )
        self.prefilled_tokens += tokens
        if tokens == self._chunk_tokens or seconds > CHUNK_SECONDS:
            fitting_tokens = int(tokens * CHUNK_SECONDS / seconds)
            self._chunk_tokens = min(fitting_tokens, 4 * self._chunk_tokens, max_tokens)


def _is_blocked_by_battery(job: IdleJob) -> bool:
    """Whether `job` is long and the machine is on battery power."""
    assert job.progress
    length = job.progress.prompt_tokens - job.progress.cached_tokens
    return (job.is_date_rollover or length > MAX_BATTERY_TOKENS) and is_on_battery()
