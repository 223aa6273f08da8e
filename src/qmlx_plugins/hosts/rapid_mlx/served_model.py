"""Attaches an engine to one of the host's loaded models, and schedules its idle work."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.hosts.common import batch_caches
from qmlx_plugins.hosts.common.batch_driver import BatchDriver
from qmlx_plugins.hosts.common.model import LoadedModel, ModelOrigin
from qmlx_plugins.hosts.patching.patch_points import PatchPoint
from qmlx_plugins.hosts.rapid_mlx import modes
from qmlx_plugins.hosts.rapid_mlx.rendering import HostEncoder
from qmlx_plugins.hosts.rapid_mlx.vision.lane import VisionLane, get_headroom
from qmlx_plugins.hosts.rapid_mlx.vision.model import VisionModel
from qmlx_plugins.hosts.rapid_mlx.vision.queue import VisionQueue
from qmlx_plugins.support.errors import log_exceptions

IDLE_SECONDS = 0.1


class ServedModel:
    """One loaded model: a text scheduler, a vision lane, or both on one generation thread.

    The coroutines run on the event loop, and `save_cache` and `close` on the generation thread.
    """

    REQUIRED_SYMBOLS = (
        PatchPoint("rapid_mlx.memory_cache:MemoryAwarePrefixCache", has="_max_memory"),
        PatchPoint("rapid_mlx.mllm_scheduler:MLLMScheduler", has="_running has_requests"),
    )

    def __init__(self, engine: Engine) -> None:
        self.engine, self.batch_driver = engine, BatchDriver(engine, self._owns_generator)
        self.secondary_models: list[ServedModel] = []  # only the first model has any
        self.host: Any = None  # a BatchedEngine
        self.core: Any = None  # its EngineCore
        self.scheduler: Any = None  # the core's
        self.encoder: HostEncoder | None = None
        self.tokenizer: Any = None  # in mlx-lm's wrapper, which has the reasoning tags
        self.vision_lane: VisionLane | None = None
        self.vision_queue: VisionQueue | None = None
        self._schedulers: list[Any] = []  # including any that uses the host's cache
        self._cleanup = ExitStack()
        self._idle_task: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        has_requests = any(scheduler.has_requests() for scheduler in self._schedulers)
        return has_requests or bool(self.batch_driver.unbatched_runs)

    def serves_component(self, component: object) -> bool:
        """Return whether the store serves `component`: a host engine, core or scheduler."""
        components = (
            self.scheduler,
            self.core,
            self.host,
            self.vision_lane and self.vision_lane.scheduler,
        )
        return any(component is candidate for candidate in components) and self.engine.is_caching

    def find_served_model(self, component: object) -> "ServedModel | None":
        """Return the model, this or a secondary one, that serves `component`."""
        return next(
            (
                model
                for model in (self, *self.secondary_models)
                if model.serves_component(component)
            ),
            None,
        )

    async def attach_host(self, host: Any, origin: ModelOrigin) -> None:
        self.host, self.core = host, host._engine and host._engine.engine
        self.scheduler = self.core and self.core.scheduler
        self._schedulers = [
            scheduler for scheduler in (self.scheduler, host._mllm_scheduler) if scheduler
        ]
        await self.run_on_worker(lambda: self._attach_model(origin))
        self._idle_task = asyncio.create_task(self._run_idle_loop(self._schedulers))

    async def run_on_worker(self, work: Callable[[], None]) -> None:
        """Run `work` on the generation thread, if a model is loaded."""
        if host := self.host:
            await host.execute_on_model_worker(work)

    def save_cache(self) -> None:
        with log_exceptions("saving the cache"):
            if self.host:
                self.engine.run_maintenance()
                self.batch_driver.save_progress()
                if self.vision_lane:
                    self.vision_lane.save_progress()
                self.engine.flush_store()

    def close(self) -> None:
        """Detach the stopped text scheduler, and the model unless its vision lane still runs."""
        self.core = self.scheduler = self.encoder = None
        while self.batch_driver.unbatched_runs:
            self.batch_driver.unbatched_runs.popitem()[0].finish(RunOutcome.INTERRUPTED)
        if (lane := self.host._mllm_scheduler) and lane._running:
            return
        if self.vision_lane:
            self.vision_lane.finish_runs(RunOutcome.INTERRUPTED)
        self.save_cache()
        self.engine.attach_model(None)
        self.engine.clear_memory()
        self.host = self.vision_lane = self.vision_queue = self.tokenizer = None
        self._schedulers = []
        self._cleanup.close()

    def _owns_generator(self, generator: object) -> bool:
        return self.scheduler is not None and generator is self.scheduler.batch_generator

    def _attach_model(self, origin: ModelOrigin) -> None:
        with log_exceptions("attaching to the model, which stays on the host's own cache"):
            self.engine.memory_cap = None
            tokenizer = self.host.tokenizer
            self.tokenizer = TokenizerWrapper(tokenizer) if self.host.is_mllm else tokenizer
            serves_text = self.scheduler is not None and self._prepare_text()
            if lane := self.host._mllm_scheduler:
                if not serves_text:
                    self.core = self.scheduler = None
                self._attach_vision(lane, origin)
            elif serves_text:
                chunk_tokens, ranks = self.scheduler.config.prefill_step_size, self.engine.ranks
                self.engine.attach_model(
                    LoadedModel(self.scheduler.model, origin, ranks, chunk_tokens)
                )

    def _prepare_text(self) -> bool:
        """Set up the text lane. Return False if its mode cannot use the store."""
        scheduler, config = self.scheduler, self.scheduler.config
        if mode := modes.find_unsupported_mode(self.host, scheduler):
            modes.report_fallback(mode)
            return False
        batch_caches.patch_batch_caches()
        if config.cache_memory_mb or config.cache_memory_percent_explicit:
            self.engine.memory_cap = scheduler.memory_aware_cache._max_memory
        self.encoder = HostEncoder(self.tokenizer)
        self.engine.idle_scheduler.tokenizer = getattr(self.tokenizer, "_tokenizer", self.tokenizer)
        return True

    def _attach_vision(self, scheduler: Any, origin: ModelOrigin) -> None:
        model = VisionModel(scheduler, self.scheduler and self.scheduler.model, origin)
        self.vision_lane = VisionLane(self.engine, scheduler, model)
        self.vision_queue = VisionQueue(self.engine, self.vision_lane)
        self.engine.idle_scheduler.tokenizer = self.vision_lane.tokenizer
        if self.scheduler is None:
            self._cleanup.callback(
                setattr, self.engine, "get_host_headroom", self.engine.get_host_headroom
            )
            self.engine.get_host_headroom = get_headroom
        if scheduler.config.enable_prefix_cache:
            self.engine.attach_model(model)
        else:
            modes.report_fallback(modes.OTHER_CACHE)

    async def _run_idle_loop(self, schedulers: list[Any]) -> None:
        while self._schedulers is schedulers:
            if not self.is_busy:
                await self.run_on_worker(lambda: self._run_idle_work(schedulers))
            await asyncio.sleep(IDLE_SECONDS)

    def _run_idle_work(self, schedulers: list[Any]) -> None:
        if self._schedulers is schedulers and not self.is_busy:
            queue = self.host._model_load_executor._work_queue
            with log_exceptions("using idle time"):
                self.engine.run_idle_work(lambda: self.is_busy or not queue.empty())
