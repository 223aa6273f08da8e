"""Runs when a server's Python starts, and loads qmlx-plugins when the server is imported.

A bundle holds a copy of this file that ends with a call to `install_trigger`. Other programs use
the same Python, so this module imports only a few standard modules and does not affect them.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


def normalize_prefix(prefix: str) -> str:
    """Resolve `prefix`, and mask the version that Homebrew changes at each upgrade."""
    parts = os.path.realpath(prefix).split("/")
    if "Cellar" in parts[:-2]:
        parts[parts.index("Cellar") + 2] = "*"
    return "/".join(parts)


class ImportTrigger:
    """An import finder that loads the package on the first import of any of `modules`."""

    def __init__(
        self, packages_directory: str, modules: list[str], required_packages: list[str]
    ) -> None:
        self.qmlx_packages = packages_directory  # other releases detect the trigger by this name
        self._modules = modules
        self._required_packages = required_packages

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        from importlib.util import find_spec

        self.load_package()
        return find_spec(name)  # now resolved by the finder that patches the module

    def load_package(self) -> None:
        from importlib.metadata import distribution

        sys.meta_path.remove(self)
        sys.path.append(self.qmlx_packages)  # last, so that the server's packages take precedence
        try:
            for name in self._required_packages:
                distribution(name)
            from qmlx_plugins.hosts.activate import on_startup

            on_startup()
        except Exception as error:  # the server must still start
            sys.path.remove(self.qmlx_packages)
            resolution = "Run `qmlx-plugins install` again."
            print(f"qmlx-plugins is NOT attached: {error}. {resolution}", file=sys.stderr)


def install_trigger(
    environment: str, packages_directory: str, modules: list[str], required_packages: list[str]
) -> None:
    """Add an `ImportTrigger`, if this Python's normalized prefix is `environment`."""
    is_installed = any(hasattr(finder, "qmlx_packages") for finder in sys.meta_path)
    if (
        normalize_prefix(sys.prefix) == environment
        and not is_installed
        and packages_directory not in sys.path
    ):
        trigger = ImportTrigger(packages_directory, modules, required_packages)
        sys.meta_path.insert(0, trigger)
        if any(f" -m {module} " in f"{' '.join(sys.orig_argv)} " for module in modules):
            trigger.load_package()  # `python -m` may run the module without importing it


# `run` loads this file as sitecustomize, which shadows any other module of that name. Execute the
# shadowed module too, because Homebrew's Python depends on its own.
if __name__ == "sitecustomize":
    _boot_directory = os.path.dirname(__file__)  # noqa: PTH120
    _shadowed_spec = PathFinder.find_spec(
        __name__, [entry for entry in sys.path if entry != _boot_directory]
    )
    if _shadowed_spec and _shadowed_spec.loader:
        from importlib.util import module_from_spec

        _shadowed_spec.loader.exec_module(module_from_spec(_shadowed_spec))
