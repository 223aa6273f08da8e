"""Skips the search for lone surrogates in text that encodes as UTF-8."""

from typing import Any

from qmlx_plugins.hosts.patching.patch_points import HostCall, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround


class SurrogateScanFix:
    @patches("rapid_mlx.service.helpers:_find_lone_surrogate", "s")
    def _find_surrogate(self, find: HostCall, _: Any, s: Any) -> Any:
        """The host iterates over the characters in Python: 30 ms at 128,000 tokens."""
        try:
            s.encode()
        except UnicodeEncodeError:
            return find()
        return None


WORKAROUND = Workaround(
    host="rapid-mlx",
    affected_versions=("0.16",),
    defect="The search for invalid Unicode delays the first token in proportion to the "
    "conversation's length.",
    patch_classes=(SurrogateScanFix,),
)
