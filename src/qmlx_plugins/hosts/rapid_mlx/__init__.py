"""The adapter for Rapid-MLX. This module must not import mlx-lm: the host does that first."""

import importlib
import sys
from typing import Any

import wrapt

from qmlx_plugins.hosts import startup
from qmlx_plugins.hosts.common.workarounds import logits_processors
from qmlx_plugins.hosts.interface import ConfigPath, Host
from qmlx_plugins.hosts.patching import patch_points
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.patching.workarounds import (
    enable_workaround,
    enable_workarounds,
    list_required_classes,
)
from qmlx_plugins.support.errors import log


class EntryPoint(startup.HostEntryPoint):
    """Patches the host when it starts to serve: after its imports, and before a model loads."""

    REQUIRED_SYMBOLS = (PatchPoint("rapid_mlx.disk_caches:disabled", ""),)

    @patches("uvicorn.server:Server.run", "self, ...")
    def _wrap_run(self, run: HostCall, server: Any) -> Any:
        if not _is_main_app(server.config.app):
            self.disable_adapter("this mode has a server of its own")
        elif self.is_compatible():
            from qmlx_plugins.hosts.rapid_mlx import workarounds
            from qmlx_plugins.hosts.rapid_mlx.adapter import Adapter
            from qmlx_plugins.hosts.rapid_mlx.shutdown import ShutdownHandler
            from qmlx_plugins.hosts.rapid_mlx.tool_call_filter import ToolCallFilter

            Adapter(self.start_runtime(disk=_allows_disk())).install_patches(server)
            ShutdownHandler().install_patches(server)
            enable_workaround(logits_processors)  # a mode that bypasses the store needs it too
            patch_points.apply_patches(ToolCallFilter())
            enable_workarounds(workarounds)  # last, so that they wrap the adapter's patches
        return run()

    def list_patch_classes(self) -> tuple[type, ...]:
        importlib.import_module("rapid_mlx._mlx_compat").install()
        from qmlx_plugins.hosts.rapid_mlx import adapter, routes, shutdown, workarounds
        from qmlx_plugins.hosts.rapid_mlx.tool_call_filter import ToolCallFilter
        from qmlx_plugins.hosts.rapid_mlx.workarounds.request_validation import ValidationMiddleware

        return (
            EntryPoint,
            routes.Routes,
            shutdown.ShutdownHandler,
            ValidationMiddleware,
            ToolCallFilter,
            *adapter.PATCH_CLASSES,
            *list_required_classes(workarounds),
        )


def _attach_adapter(_: Any, config: ConfigPath) -> None:
    wrapt.register_post_import_hook(
        lambda _: EntryPoint(HOST.name, config).install_patch(), "uvicorn.server"
    )


def _allows_disk() -> bool:
    if importlib.import_module("rapid_mlx.disk_caches").disabled():
        log.info("qmlx-plugins writes nothing to disk: the host's disk caches are disabled")
        return False
    return True


def _is_main_app(app: object) -> bool:
    modules = (sys.modules.get(name) for name in ("rapid_mlx.server", "__main__"))
    return any(getattr(module, "app", None) is app for module in modules)


HOST = Host(
    name="rapid-mlx",
    programs=("rapid-mlx", "rmlx"),
    module="rapid_mlx",
    attach=_attach_adapter,
    serve_command=("rapid-mlx", "serve", "{model}", "--host", "127.0.0.1", "--port", "{port}"),
    offline_environment={
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "RAPID_MLX_DEPENDENCY_REPAIR_RETRIED": "1",
        "RAPID_MLX_DISABLE_MODEL_DOWNLOADS": "1",
        "RAPID_MLX_DISABLE_VERSION_CHECK": "1",
        "RAPID_MLX_MODEL_MIRROR": "",
        "RAPID_MLX_TELEMETRY": "0",
    },
    service_command=("service", "install"),
    vision_package="mlx-vlm",
    key_variable="RAPID_MLX_API_KEY",
)
