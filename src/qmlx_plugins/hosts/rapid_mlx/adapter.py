"""Installs the patches, and follows the startup and shutdown of the server and its models."""

import asyncio
import gc
from typing import Any
from weakref import WeakKeyDictionary

from rapid_mlx.service import helpers

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.hosts.common import batch_caches
from qmlx_plugins.hosts.common.batch_driver import BatchDriver
from qmlx_plugins.hosts.common.device import EvaluationErrorReporter
from qmlx_plugins.hosts.common.model import ModelOrigin
from qmlx_plugins.hosts.patching import patch_points
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.rapid_mlx import modes, routes
from qmlx_plugins.hosts.rapid_mlx.guided import GuidedGeneration
from qmlx_plugins.hosts.rapid_mlx.memory_pressure import MemoryPressureHandler
from qmlx_plugins.hosts.rapid_mlx.prefix_cache import PrefixCacheAdapter
from qmlx_plugins.hosts.rapid_mlx.request_tracking import RequestTracker
from qmlx_plugins.hosts.rapid_mlx.requests import ENGINE, RequestHandler
from qmlx_plugins.hosts.rapid_mlx.scheduling import TextLaneDriver
from qmlx_plugins.hosts.rapid_mlx.served_model import ServedModel
from qmlx_plugins.hosts.rapid_mlx.speculation import ContinuousMTP
from qmlx_plugins.hosts.rapid_mlx.vision_scheduling import VisionLaneDriver
from qmlx_plugins.plugins.runtime import Runtime
from qmlx_plugins.support.errors import log, log_exceptions
from qmlx_plugins.web import server_state
from qmlx_plugins.web.routes import Router


class Adapter:
    """Attaches a `ServedModel` to each model that the host loads. Owned by the event loop."""

    REQUIRED_SYMBOLS = (
        PatchPoint(ENGINE, has="_engine _loaded _mllm_scheduler _model_load_executor"),
        PatchPoint(f"{ENGINE}._start_llm", uses="pin_prefix_cache_identity"),
        PatchPoint("rapid_mlx.models.mllm:MLXMultimodalLM.load", uses="_resolve_checkpoint"),
        PatchPoint(f"{ENGINE}.execute_on_model_worker", "self, func, ..."),
        PatchPoint("rapid_mlx.service.helpers:get_model_max_context", "engine"),
    )

    def __init__(self, runtime: Runtime) -> None:
        self._engine = Engine(runtime)
        self._served_model = ServedModel(self._engine)
        self._request_tracker = RequestTracker(self._engine)
        self._router = Router(self._engine, "rapid-mlx")
        # By host engine, while its model loads.
        self._origins: WeakKeyDictionary[Any, ModelOrigin] = WeakKeyDictionary()
        self._model_directories: dict[str, str] = {}  # by model name, for the vision lane

    def install_patches(self, server: Any) -> None:
        patch_points.apply_patches(self, RequestHandler(self._served_model))
        patch_points.apply_patches(GuidedGeneration(self._served_model))
        self._patch_served_model(self._served_model)
        server.config.app = routes.Routes(
            self._request_tracker.wrap_app(server.config.app), self._router
        )

    @property
    def _models(self) -> list[ServedModel]:
        return [self._served_model, *self._served_model.secondary_models]

    def _get_free_slot(self) -> ServedModel:
        """Return a `ServedModel` without a host, and create one if there is none.

        Each loaded model has its own thread, so it needs its own engine and patches.
        """
        served_model = next((model for model in self._models if model.host is None), None)
        if served_model is None:
            served_model = ServedModel(self._engine.create_secondary_engine())
            self._served_model.secondary_models.append(served_model)
            self._patch_served_model(served_model)
        return served_model

    def _patch_served_model(self, served_model: ServedModel) -> None:
        patch_points.apply_patches(
            served_model.batch_driver,
            PrefixCacheAdapter(served_model),
            MemoryPressureHandler(served_model),
            ContinuousMTP(served_model),
        )
        patch_points.apply_patches(
            TextLaneDriver(served_model),
            VisionLaneDriver(served_model),
        )

    @patches(
        "rapid_mlx.runtime.cache:pin_prefix_cache_identity",
        "engine, raw_model_name, checkpoint_source, kv_dtype, numerical_law, ...",
    )
    def _wrap_pin_prefix_cache_identity(
        self, pin: HostCall, _: Any, engine: Any, checkpoint_source: str, numerical_law: str | None
    ) -> Any:
        self._origins[engine] = modes.create_origin(checkpoint_source, numerical_law)
        return pin()

    @patches("rapid_mlx.models.mllm:_resolve_checkpoint", "model_name")
    def _wrap_resolve_checkpoint(self, resolve: HostCall, _: Any, model_name: Any) -> Any:
        self._model_directories[model_name] = directory = resolve()
        return directory

    @patches(f"{ENGINE}.start", "self", uses="_start_llm _start_mllm")
    async def _wrap_start(self, start: HostCall, host: Any) -> None:
        if host._loaded:
            return
        server_state.record_model_loading(host.model_name)
        try:
            await start()
        except Exception as error:
            server_state.record_model_error(host.model_name, error)
            raise
        if host.is_mllm:
            self._origins[host] = modes.create_origin(
                self._model_directories[host.model_name], None
            )
        await self._get_free_slot().attach_host(host, self._origins.pop(host))
        if host is self._served_model.host:
            with log_exceptions("reading the model's context window"):
                server_state.set_default_model("default", helpers.get_model_max_context(host))
        server_state.record_model_loaded(host.model_name)
        gc.collect()
        gc.freeze()  # shortens the host's collection after each reply, which delays the next one

    @patches("rapid_mlx.mllm_scheduler:MLLMScheduler.stop", "self")
    async def _stop_lane(self, stop: HostCall, lane: Any) -> None:
        await stop()
        for served_model in self._models:
            if served_model.host and lane is served_model.host._mllm_scheduler:
                await served_model.run_on_worker(served_model.close)

    @patches(f"{ENGINE}.stop", "self, ...")
    def _wrap_stop(self, stop: HostCall, _: Any) -> Any:
        gc.unfreeze()
        return stop()

    @patches("uvicorn.server:Server.startup", "self, ...")
    async def _wrap_startup(self, start: HostCall, server: Any) -> None:
        await start()
        listeners = getattr(server, "servers", ())
        addresses = (socket.getsockname() for listener in listeners for socket in listener.sockets)
        if isinstance(address := next(addresses, None), tuple):
            self._router.announce_server(*address[:2])

    @patches("uvicorn.server:Server.shutdown", "self, ...")
    async def _wrap_shutdown(self, drain: HostCall, _: Any) -> None:
        """Save the cache at once: the host may be killed while its running requests finish."""
        log.info("qmlx-plugins is saving the cache")
        self._engine.stop_requested.set()
        saves = (
            served_model.run_on_worker(served_model.save_cache) for served_model in self._models
        )
        try:
            await asyncio.gather(*saves, drain())
        finally:
            self._request_tracker.close()


PATCH_CLASSES = (
    Adapter,
    ServedModel,
    RequestHandler,
    TextLaneDriver,
    VisionLaneDriver,
    PrefixCacheAdapter,
    BatchDriver,
    EvaluationErrorReporter,
    MemoryPressureHandler,
    ContinuousMTP,
    GuidedGeneration,
    *batch_caches.PATCH_CLASSES,
)
