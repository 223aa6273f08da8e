"""Ignores a `stream_options` object that has no `include_usage` key."""

from typing import Any

from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround

HANDLER = "mlx_lm.server:APIHandler"


class StreamOptionsFix:
    REQUIRED_SYMBOLS = (PatchPoint(HANDLER, has="stream stream_options"),)

    @patches(f"{HANDLER}.handle_completion", "self, ...")
    def _wrap_handle_completion(self, handle_completion: HostCall, handler: Any) -> None:
        options = handler.stream_options
        if not (handler.stream and isinstance(options, dict) and "include_usage" in options):
            handler.stream_options = None
        handle_completion()


WORKAROUND = Workaround(
    host="mlx-lm",
    affected_versions=("0.31", "0.32"),
    defect="With `stream_options` but no `include_usage`, a stream ends without `[DONE]`.",
    patch_classes=(StreamOptionsFix,),
)
