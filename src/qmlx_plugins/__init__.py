"""Keep a local model warm. Plugins mark their `qmlx_*` functions with `hookimpl`."""

import pluggy

hookimpl = pluggy.HookimplMarker("qmlx_plugins")

__all__ = ["hookimpl"]
