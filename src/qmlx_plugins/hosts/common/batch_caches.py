"""Patches mlx-lm's cache classes so that a batch copies its KV less often."""

import copy
import functools
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import BatchKVCache, KVCache

from qmlx_plugins.hosts.common import workarounds
from qmlx_plugins.hosts.patching import patch_points
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.patching.workarounds import enable_workarounds, list_required_classes
from qmlx_plugins.store.layers import GROWTH_DIVISOR

CACHE = "mlx_lm.models.cache"


@functools.cache
def patch_batch_caches() -> None:
    """Apply these patches and the mlx-lm library's workarounds, whose probes run MLX.

    Call this on the generation thread.
    """
    patch_points.apply_patches(SingleRowFastPath())
    KVCache.step = BatchKVCache.step = BufferGrowthStep(KVCache.step)
    enable_workarounds(workarounds)


class SingleRowFastPath:
    """Aliases the KV buffers of a batch with one row, where the host would copy them."""

    REQUIRED_SYMBOLS = (
        PatchPoint(f"{CACHE}:BatchKVCache", has="keys values offset left_padding _idx"),
    )

    @patches(f"{CACHE}:BatchKVCache.merge", "caches")
    def _wrap_merge(self, merge: HostCall, _: Any, caches: Any) -> Any:
        if len(caches) != 1 or type(caches[0]) is not KVCache or not caches[0].offset:
            return merge()
        layer, batch = caches[0], BatchKVCache([0])
        batch.keys, batch.values = copy.copy(layer.keys), copy.copy(layer.values)
        batch.offset, batch._idx = mx.array([layer.offset]), layer.offset
        return batch

    @patches(f"{CACHE}:BatchKVCache.filter", "self, batch_indices")
    def _wrap_filter(self, filter_rows: HostCall, cache: Any, batch_indices: Any) -> None:
        if not (isinstance(batch_indices, list) and batch_indices == [0] and _is_single_row(cache)):
            filter_rows()

    @patches(f"{CACHE}:BatchKVCache.extract", "self, idx")
    def _wrap_extract(self, extract: HostCall, cache: Any) -> Any:
        return alias_kv_cache(cache, cache._idx) if _is_single_row(cache) else extract()


class BufferGrowthStep:
    """A descriptor for `step`, the tokens by which a full KV buffer grows.

    The host copies the whole buffer each time, so the step is proportional to its size.
    """

    REQUIRED_SYMBOLS = tuple(
        PatchPoint(f"{CACHE}:{class_name}.update_and_fetch", uses="step")
        for class_name in ("KVCache", "BatchKVCache")
    )

    def __init__(self, min_step: int) -> None:
        self._min_step = min_step

    def __get__(self, cache: Any, _: type) -> int:
        size = 0 if cache is None or cache.keys is None else int(cache.keys.shape[2])
        return self._min_step * max(1, size // GROWTH_DIVISOR // self._min_step)


PATCH_CLASSES = (SingleRowFastPath, BufferGrowthStep, *list_required_classes(workarounds))


def alias_kv_cache(layer: Any, offset: int) -> Any:
    """Return a `KVCache` on the buffers of `layer`. While both exist, a write copies first."""
    alias = KVCache()
    alias.keys, alias.values, alias.offset = copy.copy(layer.keys), copy.copy(layer.values), offset
    return alias


def _is_single_row(cache: Any) -> bool:
    return cache.keys is not None and cache.left_padding.tolist() == [0]
