"""Schedules the hooks' predictions for idle prefill, and evaluates them at the next turn."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from qmlx_plugins.engine.idle.date_rollover import DateRolloverTracker, load_last_conversation
from qmlx_plugins.engine.idle.idle_prefill import IdleJob, IdlePrefiller, IdleProgress
from qmlx_plugins.engine.idle.transform_prefill import TransformPrefiller
from qmlx_plugins.engine.model import Model
from qmlx_plugins.engine.policy import Policy
from qmlx_plugins.engine.prompt_layout import Rendering, compute_layout
from qmlx_plugins.engine.restore import find_best_hit
from qmlx_plugins.engine.scheduler.scheduler import Scheduler
from qmlx_plugins.engine.turns import TurnTracker, has_reply
from qmlx_plugins.store.store import Store
from qmlx_plugins.support.tokens import Tokens, count_common_prefix, has_prefix
from qmlx_plugins.types import Turn

IDLE_DELAY_SECONDS = 0.25
SAVE_DELAY_SECONDS = 1.0  # of idleness after an answer, before its conversation is saved
MAX_JOBS = 8


@dataclass
class PendingPrediction:
    """The predictions after a turn, held until the next turn of its conversation arrives."""

    rendering: Rendering | None
    predicted_prompts: list[Tokens] = field(default_factory=list)
    rollover_prompts: list[Tokens] = field(default_factory=list)  # predicted for a later date
    is_superseded: bool = False


class IdleScheduler:
    """Owned by the generation thread. Its work stops as soon as a request is waiting."""

    def __init__(self, store: Store, policy: Policy, turns: TurnTracker) -> None:
        self.tokenizer: Any = None  # Hugging Face's, to decode a conversation stored before startup
        self._store, self._policy, self._turns = store, policy, turns
        self._prefiller = IdlePrefiller(store, policy)
        self.transforms = TransformPrefiller(store, self._prefiller)
        self._pending_predictions: WeakKeyDictionary[Turn, PendingPrediction] = WeakKeyDictionary()
        self._active_at = time.monotonic()
        self.attach_scheduler(None)

    @property
    def prefilled_tokens(self) -> int:
        """Tokens prefilled while idle, since startup. Any thread may read it."""
        return self._prefiller.prefilled_tokens

    @property
    def progress(self) -> IdleProgress | None:
        """The job that is running or paused. Any thread may read it."""
        return self._prefiller.progress

    @property
    def refusal_counts(self) -> Counter[str]:
        """Refused predictions by reason, since startup. Any thread may read it."""
        return self._prefiller.refusal_counts

    def attach_scheduler(self, scheduler: Scheduler | None) -> None:
        self._prefiller.scheduler = scheduler
        self._model = scheduler.model if scheduler else None
        self._has_loaded_latest = False
        self._date_rollover = DateRolloverTracker()
        self._jobs: deque[IdleJob] = deque(maxlen=MAX_JOBS)
        self._rollover_jobs: list[IdleJob] = []
        self._unsaved_turns: list[Turn] = []
        self._stale_prompts: list[tuple[Tokens, int]] = []  # each with its divergence position
        self._restore_before, self._prefiller.progress = time.time(), None
        self._pending_predictions.clear()
        self.transforms.clear_jobs()

    def register_turn(self, turn: Turn, rendering: Rendering | None) -> None:
        self._pending_predictions[turn] = PendingPrediction(rendering)

    def evaluate_predictions(self, previous: Turn, turn: Turn) -> None:
        """Compare the predictions made after `previous` with `turn`, and cancel their jobs."""
        pending, tokens = self._pending_predictions.get(previous), turn.tokens
        if pending is None or pending.is_superseded or tokens is None or previous.tokens is None:
            return
        has_more_messages = len(turn.request.messages) > len(previous.request.messages)
        if has_more_messages and (
            predictions := pending.predicted_prompts + pending.rollover_prompts
        ):
            if any(has_prefix(tokens, prediction) for prediction in predictions):
                turn.guessed = True
            elif _is_predictable(previous, pending.rendering, turn):
                turn.guessed = False
            mispredicted = [
                prediction
                for prediction in pending.rollover_prompts
                if not has_prefix(tokens, prediction)
            ]
            if len(mispredicted) < len(pending.rollover_prompts):
                mispredicted += [*pending.predicted_prompts, previous.tokens]
            self._stale_prompts += [
                (prompt, count_common_prefix(prompt, tokens)) for prompt in mispredicted
            ]
        if has_more_messages or turn.shared_tokens == previous.prompt_tokens:
            pending.rendering, pending.is_superseded = None, True
            self._date_rollover.discard_turn(previous)
            self._jobs = deque((job for job in self._jobs if job.turn is not previous), MAX_JOBS)
            self._rollover_jobs = [job for job in self._rollover_jobs if job.turn is not previous]
            if self.progress and self.progress.uid == previous.uid:
                self._prefiller.progress = None

    def pop_predictions(self, turn: Turn) -> list[Tokens]:
        """Remove and return the predicted prompt after `turn`, which its successor made stale."""
        pending = self._pending_predictions.get(turn)
        return [pending.predicted_prompts.pop(0)] if pending and pending.predicted_prompts else []

    def run_idle_work(
        self, has_waiting_request: Callable[[], bool], run_maintenance: Callable[[], None]
    ) -> None:
        def is_interrupted() -> bool:
            return bool(self._turns.open_turns) or has_waiting_request()

        if self._turns.ended_turns or is_interrupted():
            self._active_at = time.monotonic()
        while self._turns.ended_turns:
            self._enqueue_predictions(self._turns.ended_turns.popleft())
        model, idle_seconds = self._model, time.monotonic() - self._active_at
        if model is None or idle_seconds < IDLE_DELAY_SECONDS:
            return
        while self._stale_prompts:
            self._store.mark_stale(model.namespaces[-1], *self._stale_prompts.pop())
        is_enabled = self._policy.predicts_prompts
        while is_enabled and not is_interrupted() and self._store.grow_active_kv():
            model.release_memory()
        for job in [
            job for job in self._jobs if is_enabled and job.prediction.delay <= idle_seconds
        ]:
            if not is_interrupted():
                self._run_job(model, job, self._jobs, is_interrupted, run_maintenance)
        if is_enabled and not (self._has_loaded_latest or is_interrupted()):
            self._has_loaded_latest = True
            self._prefiller.load_latest_conversation(model, is_interrupted)
        if idle_seconds >= SAVE_DELAY_SECONDS and not is_interrupted():
            self._save_conversations(model, idle_seconds)
            if is_enabled and all(job.prediction.delay <= idle_seconds for job in self._jobs):
                self._run_date_rollover(model, is_interrupted, run_maintenance)
                if not (self._jobs or self._rollover_jobs or is_interrupted()):
                    self.transforms.run_due_job(
                        model, idle_seconds, is_interrupted, run_maintenance
                    )

    def _enqueue_predictions(self, turn: Turn) -> None:
        pending, request = self._pending_predictions.get(turn), turn.request
        if pending is None:
            return
        self.transforms.record_turn(turn)
        if pending.is_superseded:
            return
        predictions = self._policy.predict_prompts(turn)
        self.transforms.replace_jobs(turn, predictions, pending.rendering)
        predictions = [prediction for prediction in predictions if not prediction.transform]
        self._jobs.extendleft(
            IdleJob(turn, prediction, pending.rendering) for prediction in predictions[::-1]
        )
        if predictions:
            self._date_rollover.add_turn(turn)
        if (request.tools or has_reply(request)) and not turn.reply_tool_calls:
            self._unsaved_turns = [*self._unsaved_turns, turn][-MAX_JOBS:]

    def _run_job(
        self,
        model: Model,
        job: IdleJob,
        queue: deque[IdleJob] | list[IdleJob],
        is_interrupted: Callable[[], bool],
        run_maintenance: Callable[[], None],
    ) -> None:
        """Run `job`. It stays in `queue` only if it was interrupted."""
        index, pending = queue.index(job), self._pending_predictions.get(job.turn)
        del queue[index]
        if pending is None or job.tokens is None:
            return
        predictions = (
            pending.rollover_prompts if job.is_date_rollover else pending.predicted_prompts
        )
        if job.prediction.first and not any(prediction is job.tokens for prediction in predictions):
            predictions.append(job.tokens)
        if not self._prefiller.run_job(model, job, is_interrupted, run_maintenance):
            queue.insert(index, job)
        elif job.is_date_rollover:
            self._mark_for_save(model, job.tokens)

    def _save_conversations(self, model: Model, idle_seconds: float) -> None:
        """Schedule a write of the checkpoint that each answered conversation will resume from."""
        delayed_turns = {job.turn for job in self._jobs if job.prediction.delay > idle_seconds}
        for turn in self._unsaved_turns:
            pending = self._pending_predictions.get(turn)
            if (
                turn not in delayed_turns
                and pending
                and not pending.is_superseded
                and turn.tokens is not None
            ):
                self._mark_for_save(model, (pending.predicted_prompts or [turn.tokens[:-2]])[0])
        self._unsaved_turns = [turn for turn in self._unsaved_turns if turn in delayed_turns]

    def _mark_for_save(self, model: Model, tokens: Tokens) -> None:
        if checkpoint := find_best_hit(self._store, model, tokens, len(tokens)).checkpoint:
            checkpoint.is_urgent = True

    def _restore_last_conversation(self, model: Model) -> None:
        """Register the latest conversation from before startup for the date rollover."""
        disk, model_id = self._store.disk, model.namespaces[-1].model_id
        if disk is None or self.tokenizer is None:
            return
        if conversation := load_last_conversation(
            disk, model_id, self.tokenizer, self._restore_before
        ):
            turn, rendering = conversation
            self._pending_predictions[turn] = PendingPrediction(
                rendering, [rendering.encoded.tokens]
            )
            self._date_rollover.add_turn(turn)
            self._restore_before = 0.0

    def _run_date_rollover(
        self, model: Model, is_interrupted: Callable[[], bool], run_maintenance: Callable[[], None]
    ) -> None:
        """Predict recent conversations again, since a preamble or template may print the date."""
        if self._date_rollover.poll_date_change():
            self._restore_last_conversation(model)
            self._date_rollover.begin_rollover()
        while not is_interrupted() and (turn := self._date_rollover.pop_due_turn()):
            self._rollover_jobs = [job for job in self._rollover_jobs if job.turn is not turn]
            if job := self._create_rollover_job(turn):
                self._rollover_jobs.append(job)
                self._date_rollover.record_prediction()
        if self._rollover_jobs and not is_interrupted():
            self._run_job(
                model, self._rollover_jobs[0], self._rollover_jobs, is_interrupted, run_maintenance
            )

    def _create_rollover_job(self, turn: Turn) -> IdleJob | None:
        """Return a job if the date has changed the best prediction of the turn after `turn`."""
        predictions = [
            prediction
            for prediction in self._policy.predict_prompts(turn)
            if prediction.first and not prediction.transform
        ]
        if not (predictions and (pending := self._pending_predictions.get(turn))):
            return None
        prediction = next(
            (prediction for prediction in predictions if prediction.edits), predictions[0]
        )
        job = IdleJob(turn, prediction, pending.rendering, is_date_rollover=True)
        if job.tokens is None or any(
            has_prefix(old, job.tokens) for old in pending.predicted_prompts
        ):
            return None
        self._stale_prompts += [
            (old, count_common_prefix(old, job.tokens)) for old in pending.rollover_prompts
        ]
        pending.rollover_prompts.clear()
        return job


def _is_predictable(previous: Turn, rendering: Rendering | None, turn: Turn) -> bool:
    """Whether `turn` keeps everything before the latest question, as predictions assume."""
    assert previous.tokens is not None
    length = previous.prompt_tokens
    question = compute_layout(previous.request, previous.tokens, rendering, length, 0, 0).question
    pairs = zip(previous.chat.history, turn.chat.history, strict=False)
    is_pruned = any(old.role == "tool" and old.text != new.text for old, new in pairs)
    return not is_pruned and turn.shared_tokens >= (question[0] if question else 0)
