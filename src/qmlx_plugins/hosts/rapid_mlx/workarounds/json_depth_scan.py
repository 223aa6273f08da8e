"""Removes the strings from a request body before the host measures its nesting depth."""

import re
from typing import Any

from qmlx_plugins.hosts.patching.patch_points import HostCall, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround

# It also matches a string that the end of the body leaves unterminated.
JSON_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+(?:"|\\?\Z)', re.DOTALL)


class JsonDepthScanFix:
    @patches("rapid_mlx.middleware.body_depth:_quick_depth_might_exceed", "body, max_depth")
    def _count_brackets(self, count: HostCall, _: Any, body: Any) -> Any:
        """The host skips JSON strings too, but iterates over their bytes in Python."""
        return count(body=JSON_STRING.sub(b"", body))


WORKAROUND = Workaround(
    host="rapid-mlx",
    affected_versions=("0.16",),
    defect="The check of a body's nesting depth delays the first token in proportion to the "
    "body's size.",
    patch_classes=(JsonDepthScanFix,),
)
