"""The startup steps that all adapters share: the compatibility check and the runtime."""

from abc import ABC, abstractmethod
from importlib.metadata import version
from typing import TYPE_CHECKING

from qmlx_plugins.hosts.interface import ConfigPath
from qmlx_plugins.hosts.patching import patch_points
from qmlx_plugins.support.errors import ConfigError, log

if TYPE_CHECKING:
    from qmlx_plugins.plugins.runtime import Runtime


class HostEntryPoint(ABC):
    """A subclass patches the one function in which its host begins to serve."""

    def __init__(self, host: str, config: ConfigPath) -> None:
        self._host, self._config = host, config

    @abstractmethod
    def list_patch_classes(self) -> tuple[type, ...]:
        """Import the adapter's classes that declare patch points."""

    def install_patch(self) -> None:
        """Patch the host's entry point, if it matches."""
        points = patch_points.list_patch_points(type(self))
        mismatches = [mismatch for point in points for mismatch in point.find_mismatches()]
        if self._check_mismatches(mismatches):
            patch_points.apply_patches(self)

    def is_compatible(self) -> bool:
        """Return whether the host matches every patch point. If not, disable the adapter."""
        try:
            mismatches = patch_points.find_mismatches(*self.list_patch_classes())
        except (ImportError, AttributeError) as error:
            mismatches = [f"name that the adapter imports ({error})"]
        return self._check_mismatches(mismatches)

    def disable_adapter(self, reason: str) -> None:
        from qmlx_plugins.web import server_state

        log.error("qmlx-plugins is NOT attached: %s. The server runs unpatched.", reason)
        server_state.announce_unpatched(self._host, reason)

    def start_runtime(self, *, disk: bool = True) -> "Runtime":
        """Load the config and the plugins. An invalid config exits the process."""
        from qmlx_plugins.plugins.runtime import Runtime  # only a server needs it

        try:
            runtime = Runtime(self._config(), disk=disk)
        except ConfigError as error:
            raise SystemExit(f"qmlx-plugins: {error}") from None
        runtime.start_watcher()
        log.info("qmlx-plugins attached to %s %s", self._host, version(self._host))
        return runtime

    def _check_mismatches(self, mismatches: list[str]) -> bool:
        if mismatches:
            missing = ", ".join(mismatches)
            self.disable_adapter(f"{self._host} {version(self._host)} has no {missing}")
        return not mismatches
