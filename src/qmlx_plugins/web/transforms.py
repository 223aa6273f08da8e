"""The learned transforms, for `status`."""

from typing import TYPE_CHECKING, Any

from qmlx_plugins.builtin import prefill_ahead
from qmlx_plugins.support.text import escape_unprintable

if TYPE_CHECKING:
    from qmlx_plugins.engine.engine import Engine


def list_transforms(engine: "Engine") -> list[dict[str, Any]]:
    """Join the plugin's statistics with the idle tokens that `engine` has spent on each."""
    token_counts = engine.count_transform_tokens()
    return [
        row | {"client": escape_unprintable(row["client"]), "idle_tokens": token_counts[row["id"]]}
        for plugin in engine.runtime.plugins.active
        if isinstance(plugin.code, prefill_ahead.Plugin)
        for row in plugin.code.list_transforms()
    ]
