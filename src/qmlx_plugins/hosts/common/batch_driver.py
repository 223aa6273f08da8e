"""Drives the engine's runs through mlx-lm's `BatchGenerator`, which both hosts use."""

import functools
import traceback
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import mlx.core as mx

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.request_context import ContextCaches
from qmlx_plugins.engine.run import Run
from qmlx_plugins.engine.scheduler.queue import Job, count_remaining_tokens
from qmlx_plugins.engine.scheduler.scheduler import QueuedJob, Scheduler
from qmlx_plugins.hosts.common.batch_queue import (
    BatchQueue,
    QueuedPrefill,
    allocate_uid,
    generate,
)
from qmlx_plugins.hosts.common.deferred_eval import defer_async_eval
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.store.layers import BatchSlot, Caches
from qmlx_plugins.support.errors import report_error

GENERATOR = "mlx_lm.generate:BatchGenerator"


class BatchDriver:
    """Splits a run's prefill at its checkpoints, and finishes the run on every exit path.

    Owned by the generation thread.
    """

    REQUIRED_SYMBOLS = (
        PatchPoint(GENERATOR, has="_unprocessed_sequences _prompt_batch _generation_batch"),
        PatchPoint(f"{GENERATOR}._next", "self", uses="prefill_batch_size prefill_step_size"),
        PatchPoint(GENERATOR, has="_uid_count"),
        PatchPoint(f"{GENERATOR}._find_uids", "self, uids"),
        PatchPoint("mlx_lm.generate:GenerationBatch", has="uids prompt_cache _num_tokens"),
        PatchPoint("mlx_lm.generate:GenerationBatch", has="_next_tokens _next_logprobs"),
        PatchPoint("mlx_lm.generate:GenerationBatch._step", "self", uses="mx async_eval"),
        PatchPoint(
            "mlx_lm.generate:PromptProcessingBatch.Response", has="uid progress end_of_prompt"
        ),
        PatchPoint(
            "mlx_lm.generate:GenerationBatch.Response", has="token finish_reason prompt_cache"
        ),
    )

    def __init__(self, engine: Engine, serves: Callable[[Any], bool] = lambda _: True) -> None:
        self._engine = engine
        self.serves_generator = serves  # a generator may belong to another engine
        # By uid, weakly. A run that has ended stays while referenced, to count its reply's tokens.
        self._runs: WeakKeyDictionary[Any, MutableMapping[int, Run]] = WeakKeyDictionary()
        self._queues: WeakKeyDictionary[Any, BatchQueue] = WeakKeyDictionary()
        # Runs that another driver prefills between the generator's steps, with their caches.
        self.unbatched_runs: dict[Run, Caches] = {}

    @property
    def _scheduler(self) -> Scheduler:
        assert self._engine.scheduler
        return self._engine.scheduler

    def get_run(self, generator: Any, uid: int) -> Run | None:
        return self._runs.get(generator, {}).get(uid)

    def get_active_runs(self) -> list[Run]:
        return [run for runs in self._runs.values() for run in runs.values() if not run.has_ended]

    def suspend_prefills(self) -> None:
        """Take every run out of its generator, until the scheduler selects it again."""
        for generator, runs in self._runs.items():
            for uid, run in list(runs.items()):
                if run.can_suspend and not run.is_suspended:
                    self._suspend_run(generator, uid)

    def select_unbatched(self, run: Run, generator: Any, waiting_count: int) -> bool:
        """Return whether the next chunk is of `run`, a key of `unbatched_runs`.

        `waiting_count` requests have yet to enter `generator`. Each counts as a short prefill.
        """
        batched = [other for other in self.get_active_runs() if count_remaining_tokens(other)]
        runs, decoding = [*self.unbatched_runs, *batched], self._list_decoding_runs(generator)
        jobs: list[Job] = [*runs, *(QueuedJob() for _ in range(waiting_count))]
        selected = self._scheduler.select_jobs(jobs, decoding)
        self._suspend_unbatched([other for other in runs if other in selected], decoding)
        if run in selected:
            self.suspend_prefills()
        return run in selected

    def save_progress(self) -> None:
        """Save a checkpoint at the current position of each prefill."""
        for run in [*self.get_active_runs(), *self.unbatched_runs]:
            run.share_progress(run.tokens)

    def finish_runs(self, generator: Any, outcome: RunOutcome) -> None:
        """Finish every run of a generator that will take no further step."""
        self._queues.pop(generator, None)
        for run in self._runs.pop(generator, {}).values():
            run.finish(
                outcome if _is_cache_consistent(generator, run) else RunOutcome.STATE_INVALID
            )

    def fail_runs(self, generator: Any, error: BaseException | None) -> None:
        """Finish the runs of a step that raised `error`. Keep only the KV that is still valid."""
        if generator is None or error is None:
            return
        report_error(error)
        batch, method = _find_failed_batch(error)
        for uid, run in self._runs.get(generator, {}).items():
            is_in_batch = batch is not None and uid in batch.uids  # it may be between two stages
            if is_in_batch:
                run.bind_cache(
                    functools.partial(BatchSlot, batch.prompt_cache, batch.uids.index(uid))
                )
            if method in ("extend", "filter") or not (is_in_batch or generator._find_uids([uid])):
                run.finish(RunOutcome.KV_INVALID)  # its batch slot cannot be located
            run.fail(error)
        self.finish_runs(generator, RunOutcome.STATE_INVALID)

    @patches(f"{GENERATOR}.insert_segments", "self, segments, max_tokens, caches, ...")
    def _wrap_insert_segments(
        self, insert: HostCall, generator: Any, segments: Any, caches: Any
    ) -> Any:
        has_context = caches and isinstance(caches[0], ContextCaches)
        if not (has_context and self.serves_generator(generator)):
            return insert()
        run: Run = caches[0].context.run
        (parts,) = segments
        if run.is_suspended:
            uid = allocate_uid(generator)
        else:
            tokens = parts[0] if len(parts) == 1 else [token for part in parts for token in part]
            positions = run.get_split_positions(len(run.tokens))
            offsets = [0, *(position - run.position for position in positions), len(tokens)]
            (uid,) = insert(segments=[[tokens[start:end] for start, end in pairwise(offsets)]])
        options = insert.get_arguments() | dict.fromkeys(["segments", "caches", "all_tokens"])
        queue = self._queues.setdefault(generator, BatchQueue())
        is_new = uid not in queue.prefills
        queue.prefills[uid] = QueuedPrefill(run, options, run.position)
        if self._engine.model and self._engine.model.is_padding_sensitive:
            generator.prefill_batch_size = 1
        self._runs.setdefault(generator, WeakValueDictionary())[uid] = run
        run.bind_cache(functools.partial(_find_batch_slot, ref(generator), uid))
        is_long = not run.position and len(run.tokens) > self._scheduler.slice_tokens
        if is_new and is_long and not run.is_suspended and _has_continuous_mtp(generator):
            self._suspend_run(generator, uid)  # or MTP would prefill it without interruption
        return [uid]

    def _list_decoding_runs(self, generator: Any) -> list[Run]:
        """Return the runs in the generator's batch, and in continuous MTP's."""
        if not (runs := generator and self._runs.get(generator)):
            return []
        mtp_driver = getattr(generator, "_continuous_mtp_driver", None)
        uids = [*generator._generation_batch.uids, *(mtp_driver.lane_uids if mtp_driver else ())]
        return [runs[uid] for uid in uids if uid in runs]

    def _schedule_step(self, generator: Any, queue: BatchQueue) -> AbstractContextManager[None]:
        decoding, runs = self._list_decoding_runs(generator), queue.collect_runs(generator)
        selected = self._scheduler.select_jobs([*runs.values(), *self.unbatched_runs], decoding)
        self._suspend_unbatched(selected, decoding)
        for uid, run in runs.items():
            if run not in selected:
                run.record_wait([*selected, *decoding])
                if not run.is_suspended:
                    self._suspend_run(generator, uid)
        batched = [run for run in selected if run not in self.unbatched_runs]
        return queue.prepare_step(self._scheduler, generator, batched, decoding)

    def _suspend_unbatched(self, selected: Sequence[Run], decoding: Sequence[Run]) -> None:
        """Suspend each unbatched run that is not in `selected`."""
        for run, caches in self.unbatched_runs.items():
            if run not in selected:
                run.record_wait([*selected, *decoding])
                if run.can_suspend and not run.is_suspended:
                    run.suspend_prefill()
                    caches.clear()

    def _suspend_run(self, generator: Any, uid: int) -> None:
        runs = self._runs[generator]
        run = runs.pop(uid)  # so that its removal does not finish it
        run.suspend_prefill()
        type(generator).remove(generator, [uid])  # not a speculative mode's override
        runs[uid] = run

    @patches(f"{GENERATOR}.next", "self")
    def _wrap_next(self, step: HostCall, generator: Any) -> Any:
        runs = self._runs.get(generator)
        if runs is None:  # it may be another model's, on another thread
            return step()
        self._engine.run_maintenance()
        decoding = generator._generation_batch
        single_caches = list(decoding.prompt_cache) if len(decoding) == 1 else []
        # The first token of a request that decodes alone is sent early: see `defer_async_eval`.
        can_defer = single_caches and not _is_speculative(decoding)
        token_counts = decoding._num_tokens if can_defer else None
        queue = self._queues[generator]
        try:
            if token_counts == [1]:
                mx.async_eval(decoding._next_tokens, decoding._next_logprobs)
            with (
                self._schedule_step(generator, queue) if queue.prefills else nullcontext(),
                defer_async_eval(generate, is_first=token_counts == [0])
                if can_defer
                else nullcontext(),
            ):
                prompt_responses, token_responses = step()
            for active_run in runs.values():
                active_run.raise_if_invalid()
            queue.record_progress(prompt_responses)
        except Exception as error:
            self.fail_runs(generator, error)
            raise
        for token in token_responses:
            if run := runs.get(token.uid):
                run.record_token(token.token)
                if token.finish_reason is not None and not run.has_ended:
                    self._finish_reply(run, token, single_caches)
        return prompt_responses + queue.report_disconnected(), token_responses

    def _finish_reply(self, run: Run, token: Any, single_caches: Caches) -> None:
        """Finish `run` with the caches in its last response, `token`.

        MTP returns no caches for a single request, because they may contain draft tokens. The
        prompt's KV in `single_caches` is still valid then.
        """
        caches, token.prompt_cache = token.prompt_cache, None  # a second reference forces a copy
        run.bind_cache(functools.partial(BatchSlot, caches or single_caches))
        outcome = RunOutcome.COMPLETED if caches else RunOutcome.STATE_INVALID
        self._engine.defer_call(functools.partial(run.finish, outcome))

    @patches(f"{GENERATOR}.extract_cache", "self, uids")
    def _wrap_extract_cache(self, extract: HostCall, generator: Any, uids: list[int]) -> Any:
        """The host would copy a prefill's whole cache, for snapshots that it no longer needs."""
        runs = self._runs.get(generator, {})
        return extract(uids=[uid for uid in uids if uid not in runs])

    @patches(f"{GENERATOR}.remove", "self, uids, return_prompt_caches")
    def _wrap_remove(
        self, remove: HostCall, generator: Any, uids: list[int], return_prompt_caches: bool
    ) -> Any:
        """A host sets `return_prompt_caches` for a complete reply, such as at a stop string."""
        runs = self._runs.get(generator, {})
        for run in filter(None, map(runs.get, uids)):
            if return_prompt_caches:
                run.finish(RunOutcome.COMPLETED)
            elif _is_cache_consistent(generator, run):
                run.finish(RunOutcome.INTERRUPTED)
            else:
                run.finish(RunOutcome.STATE_INVALID)
        return remove()


def _find_failed_batch(error: BaseException) -> tuple[Any, str]:
    """Return the innermost batch whose method raised `error`, and that method's name."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        batch = frame.f_locals.get("self")
        if hasattr(batch, "uids") and hasattr(batch, "prompt_cache"):
            return batch, frame.f_code.co_name
    return None, ""


def _is_speculative(batch: Any) -> bool:
    """Each speculative mode of Rapid-MLX overrides the batch's `next` method."""
    return "next" in vars(batch)


def _has_continuous_mtp(generator: Any) -> bool:
    """That mode of Rapid-MLX takes cold requests from the generator's queue before each step."""
    return hasattr(generator, "_continuous_mtp_runtime")


def _is_cache_consistent(generator: Any, run: Run) -> bool:
    """Return whether the cache holds exactly the run's tokens, and no draft tokens."""
    return not (run.reply and _is_speculative(generator._generation_batch))


def _find_batch_slot(generator_ref: Callable[[], Any], uid: int) -> BatchSlot:
    generator = generator_ref()
    stage, index = generator._find_uids([uid])[uid]
    if stage == 0:
        return BatchSlot(generator._unprocessed_sequences[index][3])
    batch = generator._prompt_batch if stage == 1 else generator._generation_batch
    return BatchSlot(batch.prompt_cache, index)
