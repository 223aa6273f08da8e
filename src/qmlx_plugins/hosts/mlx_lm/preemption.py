"""Lets a short request preempt a long prefill when either one is outside the batch loop.

mlx-lm serves `seed`, `--kv-bits`, images and a draft model one request at a time, after its batch
has drained. The long prefill is suspended between two chunks while the short request is served.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm import server

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.engine.run import Run
from qmlx_plugins.engine.scheduler.queue import count_remaining_tokens, shares_pending_prefix
from qmlx_plugins.engine.scheduler.scheduler import QueuedJob
from qmlx_plugins.hosts.common.batch_driver import BatchDriver
from qmlx_plugins.hosts.mlx_lm.request_context import get_request_context
from qmlx_plugins.hosts.mlx_lm.unbatched import processors_receive_prompt
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches

GENERATOR = "mlx_lm.server:ResponseGenerator"

QueueItem = tuple[Any, Any, Any]  # the host's reply queue, request and generation arguments


class PrefillPreemptor:
    """Owned by the generation thread."""

    REQUIRED_SYMBOLS = (
        PatchPoint(f"{GENERATOR}._serve_single", "self, request | self, request, stream"),
        PatchPoint(f"{GENERATOR}._is_batchable", "self, args"),
        PatchPoint("mlx_lm.server:_make_logits_processors", "args"),
    )

    def __init__(self, engine: Engine, batch_driver: BatchDriver) -> None:
        self._engine, self._batch_driver = engine, batch_driver
        self._generator: Any = None  # the host's ResponseGenerator
        self._arguments: Any = None  # of the request that the host tokenized last

    @patches(f"{GENERATOR}._tokenize", "self, tokenizer, request, args")
    def _wrap_tokenize(self, tokenize: HostCall, generator: Any, request: Any, args: Any) -> Any:
        """Return what `_estimate_job` computed: tokenizing modifies the request's messages."""
        self._generator, self._arguments = generator, args
        context = get_request_context(request)
        result = context.tokenize_result or tokenize()
        context.tokenize_result = None
        if isinstance(result, Exception):
            raise result
        return result

    def preempt_batch(self, item: QueueItem) -> bool:
        """Serve `item` now if it would wait for the batch to drain. Returns whether it did."""
        runs = self._batch_driver.get_active_runs()
        if not self._may_preempt(item, runs) or self._is_batchable(item):
            return False
        self._batch_driver.suspend_prefills()
        self._serve_request(item, runs)
        return True

    def preempt_unbatched(self, run: Run, caches: list[Any]) -> None:
        """Between two chunks of the unbatched `run`, serve one shorter request from the queue.

        Afterwards `run` may be suspended, with `caches` emptied.
        """
        queue, arguments = self._generator.requests, self._arguments
        if queue.empty():
            return
        with queue.mutex:
            items = list(queue.queue)
        item = next((item for item in items if self._may_preempt(item, [run])), None)
        if item is None:
            for _, request, _ in items:
                get_request_context(request).turn.set_waiting_for(
                    run.turn.uid if run.turn else None
                )
            return
        with queue.mutex:
            del queue.queue[next(index for index, other in enumerate(items) if other is item)]
        run.suspend_prefill()
        caches.clear()
        self._serve_request(item, [run])
        self._arguments = arguments
        if arguments.seed is not None:  # the other request has advanced the random state
            mx.random.seed(arguments.seed)

    def _may_preempt(self, item: QueueItem, runs: Sequence[Run]) -> bool:
        scheduler, arguments = self._engine.scheduler, item[2]
        if not (runs and scheduler and scheduler.is_preemptive):
            return False
        remaining_tokens = min(map(count_remaining_tokens, runs))
        is_long = remaining_tokens > scheduler.slice_tokens and all(run.can_suspend for run in runs)
        if not is_long or arguments.model != self._arguments.model:
            return False
        job = self._estimate_job(item)
        # In mlx-lm 0.31, penalties count the prompt only in the batch loop.
        has_processors = bool(server._make_logits_processors(arguments))
        if has_processors and self._is_batchable(item) and not processors_receive_prompt():
            return False
        is_shorter = count_remaining_tokens(job) < remaining_tokens
        return is_shorter and not any(shares_pending_prefix(job, run) for run in runs)

    def _estimate_job(self, item: QueueItem) -> QueuedJob:
        """Tokenize a queued request, and look up its cached prefix.

        A request that cannot be tokenized gives a job of no tokens, so it is rejected at once.
        """
        _, request, arguments = item
        context, job = get_request_context(request), QueuedJob()
        running_arguments = self._arguments
        try:
            tokenizer = self._generator.model_provider.tokenizer
            context.tokenize_result = self._generator._tokenize(tokenizer, request, arguments)
        except Exception as error:
            context.tokenize_result = error
        else:
            assert context.tokens is not None
            job.tokens = context.tokens
            job.position = self._engine.reserve_prefix(job, job.tokens).cached_tokens
        self._arguments = running_arguments
        return job

    def _is_batchable(self, item: QueueItem) -> bool:
        tokenized = get_request_context(item[1]).tokenize_result
        has_images = isinstance(tokenized, tuple) and hasattr(tokenized[-1], "cache_key")
        return self._generator._is_batchable(item[2]) and not has_images

    def _serve_request(self, item: QueueItem, suspended_runs: Sequence[Run]) -> None:
        context = get_request_context(item[1])
        serve = self._generator._serve_single
        context.reply_queue = item[0]
        for run in suspended_runs:
            if run.turn:
                run.turn.set_waiting_for(context.turn.uid)
        takes_stream = "stream" in inspect.signature(serve).parameters  # since mlx-lm 0.32
        serve(item, *([mx.default_stream(mx.default_device())] if takes_stream else []))
        self._engine.run_maintenance()
