"""The patches to mlx-lm's cache classes, without a server."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import BatchKVCache, KVCache

from qmlx_plugins.hosts.common.batch_caches import BufferGrowthStep

pytestmark = pytest.mark.every_version


@pytest.mark.parametrize("cache_class", [KVCache, BatchKVCache])
def test_a_long_kv_buffer_is_rarely_reallocated_and_has_little_unused_space(cache_class):
    patched_class = type("Patched", (cache_class,), {"step": BufferGrowthStep(cache_class.step)})
    cache = patched_class([0]) if cache_class is BatchKVCache else patched_class()
    sizes = set()
    tokens = mx.arange(150_000.0).reshape(1, 1, -1, 1)
    for start in [0, *range(131_000, 150_000, 433)]:
        chunk = tokens[:, :, start : start + 433 if start else 131_000]
        keys, _ = cache.update_and_fetch(chunk, chunk)
        sizes.add(cache.keys.shape[2])
        assert cache.keys.shape[2] <= 1.04 * keys.shape[2]
    assert mx.array_equal(keys, tokens)
    assert len(sizes) <= 6  # 44 with the host's step
