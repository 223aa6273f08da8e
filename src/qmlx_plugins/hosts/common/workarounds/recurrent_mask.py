"""Makes the mask of a recurrent layer's cache exclude both left and right padding."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from qmlx_plugins.hosts.patching.patch_points import HostCall, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround


class RecurrentMaskFix:
    @patches("mlx_lm.models.cache:ArraysCache.make_mask", "self, N", uses="left_padding lengths")
    def _wrap_make_mask(self, _: HostCall, cache: Any, N: Any) -> Any:
        if cache.left_padding is None and cache.lengths is None:
            return None
        start = 0 if cache.left_padding is None else cache.left_padding[:, None]
        end = N if cache.lengths is None else cache.lengths[:, None]
        return (mx.arange(N) >= start) & (mx.arange(N) < end)


def _ignores_right_padding() -> bool:
    cache = ArraysCache(1, left_padding=[0])
    cache.prepare(lengths=[1])
    return bool(cache.make_mask(2).all())


WORKAROUND = Workaround(
    host="mlx-lm",
    affected_versions=("0.31",),
    defect="The mask of a recurrent layer ignores right padding, so a batch's padding enters the "
    "recurrent state.",
    patch_classes=(RecurrentMaskFix,),
    is_needed=_ignores_right_padding,
    upstream_status="fixed in 0.32.2",
)
