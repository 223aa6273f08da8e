"""Rejects a request for a missing model before the host unloads the current one."""

from http import HTTPStatus
from pathlib import Path
from typing import Any

import mlx_lm.utils

from qmlx_plugins.hosts.mlx_lm.errors import RequestError
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround

PROVIDER = "mlx_lm.server:ModelProvider"
REQUEST_FIELDS = ("model", "adapters", "draft_model")  # in the order of `ModelProvider.model_key`


class ModelPathCheck:
    """Must be applied after `ModelLoader`, so that it runs before the engine is detached."""

    REQUIRED_SYMBOLS = (
        PatchPoint(PROVIDER, has="model model_key is_distributed"),
        PatchPoint("mlx_lm.utils:_download", "path_or_hf_repo, ..."),
    )

    @patches(f"{PROVIDER}._load", "self, model_path, adapter_path, draft_model_path")
    def _wrap_load(
        self,
        load: HostCall,
        provider: Any,
        model_path: str,
        adapter_path: str | None,
        draft_model_path: str | None,
    ) -> None:
        if provider.model is not None:
            paths = model_path, adapter_path, draft_model_path
            for field, loaded, path in zip(REQUEST_FIELDS, provider.model_key, paths, strict=True):
                if path != loaded and (path is not None or field == "model"):
                    _check_path(field, path, is_distributed=provider.is_distributed)
        load()


def _check_path(field: str, path: Any, *, is_distributed: bool) -> None:
    try:
        if field == "adapters":
            (Path(path) / "adapter_config.json").stat()
        elif not is_distributed:  # a rank downloads only its own shard
            (mlx_lm.utils._download(path) / "config.json").stat()
    except Exception as error:
        raise RequestError(HTTPStatus.NOT_FOUND, f"{field}: {error}") from error


WORKAROUND = Workaround(
    host="mlx-lm",
    affected_versions=("0.31", "0.32"),
    defect="A request that names a missing model or adapter unloads the current model, which can "
    "take minutes to load again.",
    patch_classes=(ModelPathCheck,),
)
