"""Preserves the dtype of a batch's KV cache when an empty cache joins it."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import BatchKVCache

from qmlx_plugins.hosts.patching.patch_points import HostCall, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround


class KvDtypeFix:
    @patches("mlx_lm.models.cache:BatchKVCache.extend", "self, other")
    @patches("mlx_lm.models.cache:BatchRotatingKVCache.extend", "self, other")
    def _wrap_extend(self, extend: HostCall, cache: Any, other: Any) -> None:
        filled = next((layer for layer in (cache, other) if layer.keys is not None), None)
        dtypes = (filled.keys.dtype, filled.values.dtype) if filled else None
        extend()
        if dtypes:
            cache.keys = cache.keys.astype(dtypes[0])
            cache.values = cache.values.astype(dtypes[1])


def _promotes_dtype() -> bool:
    cache, array = BatchKVCache([0]), mx.zeros((1, 1, 1, 1), mx.float16)
    cache.update_and_fetch(array, array)
    cache.extend(BatchKVCache([0]))
    return bool(cache.keys.dtype != array.dtype)


WORKAROUND = Workaround(
    host="mlx-lm",
    affected_versions=("0.31",),
    defect="A request with an empty cache that joins a batch converts the batch's 16-bit KV cache "
    "to 32 bits.",
    patch_classes=(KvDtypeFix,),
    is_needed=_promotes_dtype,
    upstream_status="fixed in 0.32.2",
)
