"""Every module loads on this Python, which may be older than the one used for development."""

import importlib
import pkgutil

import pytest

import qmlx_plugins

pytestmark = pytest.mark.every_python
# These import a host that may be absent, run a command, or patch the engine when imported.
EXCLUDED_PARTS = {"rapid_mlx", "__main__", "recorder"}


def test_every_module_imports():
    modules = pkgutil.walk_packages(qmlx_plugins.__path__, "qmlx_plugins.", lambda _: None)
    names = [module.name for module in modules if EXCLUDED_PARTS.isdisjoint(module.name.split("."))]
    assert "qmlx_plugins.web.routes" in names
    assert all(importlib.import_module(name) for name in names)
