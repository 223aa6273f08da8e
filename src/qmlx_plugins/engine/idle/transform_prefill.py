"""Keeps transformed prompts of the live conversation prefilled on disk."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from qmlx_plugins.engine.idle.idle_prefill import LOAD_BYTES, IdleJob, IdlePrefiller, IdleProgress
from qmlx_plugins.engine.idle.prediction_budget import PredictionBudget
from qmlx_plugins.engine.model import Model, Ranks
from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.prompt_layout import Rendering, encode_prediction, find_message_boundary
from qmlx_plugins.engine.restore import find_best_hit, restore_checkpoint
from qmlx_plugins.engine.run import Run
from qmlx_plugins.engine.scheduler.power import is_on_battery
from qmlx_plugins.store.layers import CacheLayout, Caches
from qmlx_plugins.store.lease import Lease
from qmlx_plugins.store.memory import Checkpoint
from qmlx_plugins.store.store import Hit, Store
from qmlx_plugins.support.errors import log
from qmlx_plugins.support.tokens import Tokens, align_to_image_start
from qmlx_plugins.support.worker_pool import WorkerPool
from qmlx_plugins.types import NEAR, Guess, Turn

MAX_JOBS = 8
MIN_SPACING = 512  # tokens between regular checkpoints, however small a state is
STATELESS_SPACING = 8192
SHORT_EXTENSION_DIVISOR = 4  # KV below this fraction of a state's size is rarely worth a state
MIN_EXTENSION_TOKENS = 32
POLL_SECONDS = 0.005  # between checks for a request while a prompt is being tokenized
MAX_POLL_COUNT = 2000

Interrupted = Callable[[], bool]


class EncodedPrompt(NamedTuple):
    tokens: Tokens
    split_positions: list[int]  # ascending


@dataclass(eq=False)
class TransformJob(IdleJob):
    encoding: Future[EncodedPrompt | None] | None = None

    @property
    def description(self) -> str:
        return f"the predicted prompt {self.prediction.transform}"

    @property
    def may_evict_active(self) -> bool:
        return False


class TransformPrefiller:
    """Owned by the generation thread. Any thread may read `idle_token_counts`."""

    def __init__(self, store: Store, prefiller: IdlePrefiller) -> None:
        self.budget = PredictionBudget()
        self._charged_tokens = 0  # of `prefiller.prefilled_tokens`
        self.idle_token_counts: Counter[str] = Counter()  # by transform; replaced whole
        self._store, self._prefiller = store, prefiller
        self._jobs: list[TransformJob] = []
        self._workers = WorkerPool("qmlx-prediction-encoder")

    def clear_jobs(self) -> None:
        self._jobs = []

    def record_turn(self, turn: Turn) -> None:
        self._charge_idle_prefill()
        self.budget.record_foreground_prefill(turn.read_tokens - turn.cached_tokens)

    def replace_jobs(
        self, turn: Turn, predictions: list[Guess], rendering: Rendering | None
    ) -> None:
        """A side request, for which no transform is predicted, leaves the others' jobs."""
        jobs = [
            TransformJob(turn, prediction, rendering)
            for prediction in predictions
            if prediction.transform
        ]
        replaced_client = turn.request.client if jobs else None
        others = [
            job
            for job in self._jobs
            if job.turn is not turn.previous and job.turn.request.client != replaced_client
        ]
        self._jobs = [*jobs, *others][:MAX_JOBS]

    def run_due_job(
        self,
        model: Model,
        idle_seconds: float,
        is_interrupted: Interrupted,
        run_maintenance: Callable[[], None],
    ) -> None:
        """Work on the first job whose delay has passed, until it ends or a request arrives."""
        job = next((job for job in self._jobs if job.prediction.delay <= idle_seconds), None)
        if job is None or is_on_battery():
            return
        encoding = self._wait_for_encoding(job, is_interrupted)
        if encoding is None:
            return
        index = self._jobs.index(job)
        del self._jobs[index]  # first, so that a job that raises is not repeated
        prompt = encoding.result()
        if prompt and not self._run_job(model, job, prompt, is_interrupted, run_maintenance):
            self._jobs.insert(index, job)

    def _charge_idle_prefill(self) -> None:
        self.budget.record_idle_prefill(self._prefiller.prefilled_tokens - self._charged_tokens)
        self._charged_tokens = self._prefiller.prefilled_tokens

    def _wait_for_encoding(
        self, job: TransformJob, is_interrupted: Interrupted
    ) -> Future[EncodedPrompt | None] | None:
        """A transformed prompt is tokenized whole, which takes longer than an idle chunk."""
        if job.encoding is None:
            rendering = job.rendering
            private = rendering and replace(rendering, encoder=rendering.encoder.clone())
            job.encoding = self._workers.submit(lambda: _encode_prompt(private, job.prediction))
        for _ in range(MAX_POLL_COUNT):
            if is_interrupted():
                break
            if wait([job.encoding], POLL_SECONDS).done:
                return job.encoding
        return None

    def _run_job(
        self,
        model: Model,
        job: TransformJob,
        prompt: EncodedPrompt,
        is_interrupted: Interrupted,
        run_maintenance: Callable[[], None],
    ) -> bool:
        """Return False if the job was interrupted."""
        tokens = prompt.tokens
        hit = find_best_hit(self._store, model, tokens, len(tokens))
        if len(tokens) - hit.position < MIN_EXTENSION_TOKENS:
            return True
        self._charge_idle_prefill()
        positions, reason = self._limit_to_resources(model, job, hit, prompt)
        if not positions:
            self._prefiller.record_refusal(job, reason)
            return True
        tokens = tokens[: positions[-1]]
        job.progress = IdleProgress(
            job.turn.uid, job.description, hit.position, hit.position, len(tokens)
        )
        self._prefiller.evict_for_job(job, hit, tokens)
        del hit
        with self._isolate_from_active_conversation() as existing:
            if not self._load_in_steps(model, tokens, existing, is_interrupted):
                return False
            return self._prefill_job(
                model,
                job,
                tokens,
                positions,
                lambda: is_interrupted() or is_on_battery(),
                run_maintenance,
            )

    def _limit_to_resources(
        self, model: Model, job: IdleJob, hit: Hit, prompt: EncodedPrompt
    ) -> tuple[list[int], str]:
        """Return the leading checkpoint positions that are affordable, and why the next is not."""
        scheduler, store, layout = self._prefiller.scheduler, self._store, hit.namespace.layout
        assert scheduler
        if not model.can_prefill(prompt.tokens):
            return [], "its images are no longer loaded"
        if len(prompt.tokens) < layout.min_checkpoint_tokens:
            return [], "too short to be worth a checkpoint"
        positions = _plan_checkpoints(prompt, hit)
        written_bytes = store.disk.written_bytes if store.disk else 0
        byte_budget = self.budget.get_available_bytes(written_bytes, layout.state_bytes)
        if positions[-1] - hit.position < _get_short_extension(layout):
            byte_budget -= layout.count_bytes(positions[-1]) // 2  # reserved for longer extensions
        disk_bytes = store.disk_capacity - layout.count_bytes(job.turn.prompt_tokens)
        memory_bytes = store.memory_limit - store.memory.active_bytes
        for index, position in enumerate(positions):
            token_count, earlier_bytes = position - hit.position, index * layout.state_bytes
            is_over_limit = (
                not store.protects_active and layout.count_bytes(position) > memory_bytes
            )
            is_over_budget = (
                token_count > self.budget.available_tokens
                or layout.count_bytes(token_count) + earlier_bytes > byte_budget
            )
            obstacles = {
                "not enough disk space": layout.count_bytes(position) + earlier_bytes > disk_bytes,
                "over the budget for predictions": is_over_budget,
                "over store.memory_limit": is_over_limit,
                "not enough free memory": not scheduler.memory_planner.can_predict(hit, position),
            }
            if reason := next(filter(obstacles.get, obstacles), None):
                return positions[:index], reason
        return positions, ""

    @contextmanager
    def _isolate_from_active_conversation(self) -> Iterator[set[Checkpoint]]:
        """Yield the existing checkpoints, and leave them as they were.

        New checkpoints get the role `boundary`, so the store frees them once they are on disk.
        """
        memory = self._store.memory
        used_at = {
            checkpoint: checkpoint.used_at
            for tree in memory.trees
            for checkpoint in tree.checkpoints
        }
        try:
            yield set(used_at)
        finally:
            for checkpoint in (
                checkpoint for tree in memory.trees for checkpoint in tree.checkpoints
            ):
                if checkpoint in used_at:
                    checkpoint.used_at = used_at[checkpoint]
                else:
                    checkpoint.role = "boundary"

    def _acquire_lease(self, model: Model, tokens: Tokens, limit: int) -> tuple[Lease, Caches]:
        memory = self._store.memory
        active_trees = memory.get_active_trees()
        lease, caches, _ = restore_checkpoint(self._store, model, Ranks(), tokens, limit)
        for tree in memory.trees:
            tree.is_prediction |= tree.is_leased and tree not in active_trees
        return lease, caches

    def _load_in_steps(
        self, model: Model, tokens: Tokens, existing: set[Checkpoint], is_interrupted: Interrupted
    ) -> bool:
        """Read the stored part of `tokens` from disk. Return False if a request arrived."""
        store = self._store
        last = find_best_hit(store, model, tokens, len(tokens))
        step = LOAD_BYTES // max(1, last.namespace.layout.token_bytes)
        for limit in () if last.checkpoint else range(step, last.position, step):
            if is_interrupted():
                return False
            hit = find_best_hit(store, model, tokens, limit)
            if hit.checkpoint or not hit.position:
                continue
            lease, _ = self._acquire_lease(model, tokens, limit)
            try:
                if lease.cached_tokens:
                    lease.save_checkpoint(tokens[: lease.cached_tokens], "boundary")
                for tree in [tree for tree in store.memory.trees if tree.is_leased]:
                    earlier = tree.find_prefix_checkpoints(tokens[: lease.cached_tokens - 1])
                    store.memory.remove_checkpoints(
                        tree, [checkpoint for checkpoint in earlier if checkpoint not in existing]
                    )
            finally:
                lease.close()
        return not is_interrupted()

    def _prefill_job(
        self,
        model: Model,
        job: TransformJob,
        tokens: Tokens,
        positions: list[int],
        is_interrupted: Interrupted,
        run_maintenance: Callable[[], None],
    ) -> bool:
        prefiller = self._prefiller
        assert prefiller.scheduler
        lease, caches = self._acquire_lease(model, tokens, len(tokens))
        run, layout = Run(prefiller.scheduler, lease, tokens), lease.namespace.layout
        run.checkpoint_roles, run.keeps_interrupted = dict.fromkeys(positions, "boundary"), False
        prefiller.run_chunks(job, run, caches, len(tokens), is_interrupted, run_maintenance)
        saved = [
            run.cached_tokens,
            *(position for position in positions if run.cached_tokens < position <= run.position),
        ]
        # An interrupted run leaves a `progress` checkpoint only if that is worth a write.
        if run.position - saved[-1] >= _get_short_extension(layout):
            run.keeps_interrupted = True
            saved.append(run.position)
        run.finish(RunOutcome.INTERRUPTED)
        token_count, state_count = run.position - run.cached_tokens, len(saved) - 1
        kv_bytes = (saved[-1] - run.cached_tokens) * layout.token_bytes
        self.budget.record_write(kv_bytes + state_count * layout.state_bytes)
        self.idle_token_counts = self.idle_token_counts + Counter(
            {job.prediction.transform: token_count}
        )
        if run.position < len(tokens):
            return False
        message = "after uid=%d prefilled transform %s from %d to %d"
        log.info(message, job.turn.uid, job.prediction.transform, run.cached_tokens, run.position)
        return True


def _encode_prompt(rendering: Rendering | None, prediction: Guess) -> EncodedPrompt | None:
    if (result := encode_prediction(rendering, prediction)) is None:
        return None
    encoder, encoded, tokens = result[0].encoder, result[0].encoded, result[1]
    positions, offset = [], 0
    for text in prediction.split_before if encoded.offsets is not None else ():
        if (offset := encoded.text.find(text, offset + 1)) < 0:
            break
        positions.append(
            find_message_boundary(encoded.anchors, encoder.get_token_position(encoded, offset))
        )
    return EncodedPrompt(tokens, [position for position in positions if position < len(tokens)])


def _plan_checkpoints(prompt: EncodedPrompt, hit: Hit) -> list[int]:
    """Return ascending positions after `hit`, since a summary may cover only older messages."""
    layout, end, splits = hit.namespace.layout, len(prompt.tokens), prompt.split_positions
    spacing = STATELESS_SPACING if layout.is_stateless else max(MIN_SPACING, layout.state_tokens)
    min_gap = spacing if layout.is_stateless else _get_short_extension(layout)
    positions = [hit.position]
    while positions[-1] < end:
        last = positions[-1]
        split = next(iter(splits[bisect_right(splits, last + min_gap) :]), end)
        regular = align_to_image_start(prompt.tokens, last + spacing)
        positions.append(regular if last < regular < split - min_gap else split)
    return positions[1:]


def _get_short_extension(layout: CacheLayout) -> int:
    return max(NEAR, layout.state_tokens // SHORT_EXTENSION_DIVISOR)
