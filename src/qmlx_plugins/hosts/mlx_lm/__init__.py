"""The adapter for `mlx_lm.server`."""

from typing import Any

from qmlx_plugins.hosts import startup
from qmlx_plugins.hosts.interface import ConfigPath, Host
from qmlx_plugins.hosts.patching.patch_points import HostCall, patches


class EntryPoint(startup.HostEntryPoint):
    """Patches the server when `run` is called, after its imports and its logging setup."""

    @patches("mlx_lm.server:run", "...")
    def _wrap_run(self, run: HostCall, _: Any) -> Any:
        if self.is_compatible():
            from qmlx_plugins.hosts.mlx_lm.generation import GenerationLoop

            GenerationLoop(self.start_runtime()).install_patches()
        return run()

    def list_patch_classes(self) -> tuple[type, ...]:
        from qmlx_plugins.hosts.mlx_lm.generation import PATCH_CLASSES

        return (EntryPoint, *PATCH_CLASSES)


def _attach_adapter(_: Any, config: ConfigPath) -> None:
    EntryPoint(HOST.name, config).install_patch()


HOST = Host(
    name="mlx-lm",
    programs=("mlx_lm.server", "mlx_lm"),
    module="mlx_lm.server",
    attach=_attach_adapter,
    serve_command=(
        "mlx_lm.server",
        "--model",
        "{model}",
        "--host",
        "127.0.0.1",
        "--port",
        "{port}",
    ),
    model_name="default_model",  # --adapter-path applies to no other name
)
