"""Keeps the checkpoints and the partial reply of an interrupted request."""

from qmlx_plugins import hookimpl


class Plugin:
    @hookimpl
    def qmlx_keep_interrupted(self) -> bool:
        return True
