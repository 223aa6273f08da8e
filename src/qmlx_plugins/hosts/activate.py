"""Registers the import hooks that patch a host when it is imported."""

import functools
import os
import sys
from pathlib import Path
from types import ModuleType

import wrapt

from qmlx_plugins.hosts.interface import Host
from qmlx_plugins.hosts.registry import HOSTS

DISABLE_VARIABLE = "QMLX_PLUGINS_DISABLE"

_config: list[Path | None] = []  # empty until the hooks are registered, and then the config path


def register_import_hooks(config: Path | None = None) -> None:
    """Call this before the host is imported. A later call only changes the `config` path."""
    if not _config:
        for host in HOSTS.values():
            wrapt.register_post_import_hook(functools.partial(_attach_host, host), host.module)
    _config[:] = [config]


def on_startup() -> None:
    """Activate the package in a starting interpreter.

    The files that `qmlx-plugins install` writes call this function by name. So does the package's
    .pth file, if QMLX_PLUGINS_CONFIG is set.
    """
    if os.environ.get(DISABLE_VARIABLE, "0") not in ("", "0"):
        return
    argv = sys.orig_argv
    for module in (host.module for host in HOSTS.values() if host.module in host.programs):
        if module not in argv[2:]:
            continue
        index = argv.index(module, 2)
        if argv[index - 1] == "-m":
            # A module that runs as __main__ triggers no import hook, so restart and import it.
            code = f"import sys, {module}; sys.exit({module}.main())"
            arguments = [*argv[1 : index - 1], "-c", code, *argv[index + 1 :]]
            os.execv(sys.executable, [sys.executable, *arguments])
    register_import_hooks(*_config)


def _attach_host(host: Host, module: ModuleType) -> None:
    host.attach(module, lambda: _config[0])
