"""Patches the loop of the generation thread: idle work, error recovery and shutdown."""

import logging
import time
from http import HTTPStatus
from queue import Queue
from typing import Any

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.hosts.common import batch_caches, ranks, signals
from qmlx_plugins.hosts.common.batch_driver import BatchDriver
from qmlx_plugins.hosts.common.device import EvaluationErrorReporter
from qmlx_plugins.hosts.mlx_lm import workarounds
from qmlx_plugins.hosts.mlx_lm.cache_lookup import CacheLookup
from qmlx_plugins.hosts.mlx_lm.errors import RequestError
from qmlx_plugins.hosts.mlx_lm.model_loading import ModelLoader
from qmlx_plugins.hosts.mlx_lm.preemption import PrefillPreemptor
from qmlx_plugins.hosts.mlx_lm.prefill_coalescing import PrefillCoalescer
from qmlx_plugins.hosts.mlx_lm.request_context import get_request_context
from qmlx_plugins.hosts.mlx_lm.requests import RequestHandler
from qmlx_plugins.hosts.mlx_lm.routes import Routes
from qmlx_plugins.hosts.mlx_lm.workarounds.request_validation import RequestValidator
from qmlx_plugins.hosts.patching import patch_points
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.patching.workarounds import enable_workarounds, list_required_classes
from qmlx_plugins.plugins.runtime import Runtime
from qmlx_plugins.support import problems
from qmlx_plugins.support.errors import log, report_error
from qmlx_plugins.web.routes import Router

GENERATOR = "mlx_lm.server:ResponseGenerator"
DEFAULT_CACHE_SIZE = 10  # the host's --prompt-cache-size; only another value limits the store
POLL_SECONDS = 0.02  # between checks for disconnected clients
SHUTDOWN_MESSAGE = "the server is shutting down"
THREAD_DIED_MESSAGE = "The generation thread died ({}). The cache is saved. Restart the server."
THREAD_RESTARTED_MESSAGE = (
    "The generation thread failed at {} ({}), and was restarted with the cache saved. "
    "If memory ran out, close other apps that use the GPU."
)


class GenerationLoop:
    """Created on the main thread, and then owned by the generation thread."""

    REQUIRED_SYMBOLS = (PatchPoint(GENERATOR, has="requests cli_args model_provider _stop"),)

    def __init__(self, runtime: Runtime) -> None:
        self._engine = Engine(runtime, ranks.detect_ranks())
        self._requests = RequestHandler(self._engine)
        self._batch_driver = BatchDriver(self._engine)
        self._preemptor = PrefillPreemptor(self._engine, self._batch_driver)
        self._generator: Any = None  # the host's ResponseGenerator
        self._polled_at = 0.0
        self._should_yield = False

    def install_patches(self) -> None:
        engine, preemptor = self._engine, self._preemptor
        model_loader, coalescer = ModelLoader(engine), PrefillCoalescer(engine)
        lookup = CacheLookup(engine, model_loader, coalescer, preemptor, self._is_stop_requested)
        # Of two wrappers of one function, the one that is applied later is called first.
        patch_points.apply_patches(self._batch_driver, coalescer, model_loader, lookup, preemptor)
        patch_points.apply_patches(self, self._requests, Routes(Router(engine, "mlx-lm")))
        enable_workarounds(workarounds)
        # The host would log that its own cache is empty.
        logging.root.addFilter(
            lambda record: record.funcName != "_log_cache_stats" or not engine.is_caching
        )
        signals.save_before_exit(engine)

    @patches(
        f"{GENERATOR}._generate",
        "self, ...",
        uses="_next_request _tokenize fetch_nearest_cache insert_segments next _stop",
    )
    def _wrap_generate(self, loop: HostCall, generator: Any) -> None:
        self._generator = generator
        engine, flags = self._engine, generator.cli_args
        engine.memory_cap = flags.prompt_cache_bytes
        if flags.prompt_cache_size != DEFAULT_CACHE_SIZE:
            engine.limit_conversations(flags.prompt_cache_size)
        try:
            while not generator._stop:
                try:
                    loop()
                except Exception as error:
                    if not self._recover_from_error(error):
                        raise
            engine.shut_down()
        finally:
            engine.attach_model(None)
            engine.clear_memory()
            engine.stopped.set()

    def _recover_from_error(self, error: Exception) -> bool:
        """Send `error` to every client and save the store. Return whether the loop can restart."""
        report_error(error)
        generator, request_queue = self._generator, self._generator.requests
        cause = f"{type(error).__name__}: {error}".rstrip(".")
        failure = RequestError(HTTPStatus.INTERNAL_SERVER_ERROR, f"generation failed: {cause}")
        # A restart would desynchronize the ranks. An error that no request caused would recur.
        can_restart = (
            self._engine.ranks.size == 1
            and generator.model_provider.model is not None
            and any(context.reply_queue for context in list(self._requests.open_requests))
        )
        if can_restart:
            log.exception("the generation thread failed")
            ranks.reset_random_seed(self._engine.ranks)
            problems.report_problem(
                "restart",
                THREAD_RESTARTED_MESSAGE.format(time.strftime("%a %H:%M"), cause),
                until=problems.after_recovery(),
                private=cause,
            )
        else:
            self._requests.fatal_error = failure
            generator.requests = _ClosedQueue(failure)
            problems.report_problem(
                "generation",
                THREAD_DIED_MESSAGE.format(cause),
                until=problems.after_restart(),
                private=cause,
            )
        reply_queues = self._collect_reply_queues()
        self._engine.shut_down("error")
        while not request_queue.empty():
            reply_queues.append(request_queue.get()[0])
        for reply_queue in reply_queues:
            reply_queue.put(failure)
        return can_restart

    @patches(f"{GENERATOR}._next_request", "self, timeout, ...")
    def _wrap_next_request(
        self, get_request: HostCall, generator: Any, timeout: float | None
    ) -> Any:
        if self._stop_if_requested():
            return None
        self._should_yield = False
        self._engine.run_maintenance()
        item = get_request()
        if item:
            get_request_context(item[1]).reply_queue = item[0]
            if self._preemptor.preempt_batch(item):
                return None
        elif timeout is not None:
            self._engine.run_idle_work(lambda: not generator.requests.empty())
        return item

    @patches("mlx_lm.generate:BatchGenerator.next", "self, ...")
    def _wrap_next(self, step: HostCall, _: Any) -> Any:
        """Return an empty step to make the host leave its 0.5 s loop and poll its queue."""
        is_single_rank = self._engine.ranks.size == 1
        if self._should_yield or (
            self._stop_if_requested() if is_single_rank else self._generator._stop
        ):
            self._should_yield = False
            return [], []
        result = step()
        if time.monotonic() - self._polled_at > POLL_SECONDS:
            self._polled_at = time.monotonic()
            # Poll every client: `is_disconnected` also stops that client's generation.
            disconnects = [
                context.is_disconnected() for context in list(self._requests.open_requests)
            ]
            has_event = any(disconnects) or not self._generator.requests.empty()
            self._should_yield = is_single_rank and has_event
        return result

    def _stop_if_requested(self) -> bool:
        if not self._generator._stop and self._is_stop_requested():
            self._engine.shut_down()
            self._engine.ranks.all_gather(0)
            self._generator._stop = True
        return bool(self._generator._stop)

    def _is_stop_requested(self) -> bool:
        """Return whether any rank must stop, and if so send the clients an error.

        All ranks must stop at the same step, or the others would deadlock.
        """
        if is_requested := any(self._engine.ranks.all_gather(self._engine.stop_requested.is_set())):
            for reply_queue in self._collect_reply_queues():
                reply_queue.put(
                    RequestError(HTTPStatus.SERVICE_UNAVAILABLE, SHUTDOWN_MESSAGE, "shutdown")
                )
        return is_requested

    def _collect_reply_queues(self) -> list[Queue[Any]]:
        """Record the partial reply of each open request, and return their reply queues."""
        contexts = list(self._requests.open_requests)
        for context in contexts:
            context.record_partial_reply()
        return [context.reply_queue for context in contexts if context.reply_queue]


class _ClosedQueue(Queue[Any]):
    """Replaces the host's request queue after the generation thread dies. Fails each request."""

    def __init__(self, failure: RequestError) -> None:
        super().__init__()
        self._error = failure

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        item[0].put(self._error)


COMMON_PATCH_CLASSES = (BatchDriver, EvaluationErrorReporter, *batch_caches.PATCH_CLASSES)
PATCH_CLASSES = (
    GenerationLoop,
    ModelLoader,
    CacheLookup,
    PrefillPreemptor,
    RequestHandler,
    Routes,
    PrefillCoalescer,
    RequestValidator,
    *list_required_classes(workarounds),
    *COMMON_PATCH_CLASSES,
)
