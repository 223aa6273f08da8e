"""The registry of workarounds for defects in the hosts.

Each module in a `workarounds` package fixes one defect and declares it as `WORKAROUND`.
The package is the registry: adding a module to it adds the workaround.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from types import ModuleType

from qmlx_plugins.hosts.patching import patch_points
from qmlx_plugins.support.errors import log


@dataclass(frozen=True)
class Workaround:
    """One defect of a host, and the classes whose patches fix it."""

    host: str  # the distribution that has the defect: "mlx-lm" or "rapid-mlx"
    affected_versions: tuple[str, ...]  # the series that are known to have it, such as "0.31"
    defect: str  # one sentence for the reference table: what a user sees without the workaround
    # Instantiated without arguments. Empty if the adapter calls the module's functions itself.
    patch_classes: tuple[type, ...] = ()
    # A quick probe of the unpatched host, which decides for every version, listed or not.
    # None if no quick probe can detect the defect: the workaround is then always enabled, and
    # `tests/hosts` must have a function that reproduces the defect.
    is_needed: Callable[[], bool] | None = None
    upstream_status: str = "not checked"

    def lists_installed_version(self) -> bool:
        installed = f"{version(self.host)}."
        return any(installed.startswith(f"{series}.") for series in self.affected_versions)


def load_workarounds(package: ModuleType) -> dict[str, Workaround]:
    """Import the modules of `package`, and return their workarounds by module name."""
    return {name: module.WORKAROUND for name, module in _import_modules(package).items()}


def list_required_classes(package: ModuleType) -> tuple[type, ...]:
    """Return the patch classes that must match the installed host for an adapter to attach."""
    return tuple(
        patch_class
        for workaround in load_workarounds(package).values()
        if workaround.is_needed is None or workaround.lists_installed_version()
        for patch_class in workaround.patch_classes
    )


def enable_workarounds(package: ModuleType) -> None:
    """Apply the needed workarounds. If a probe runs MLX, call this on the generation thread."""
    for module in _import_modules(package).values():
        enable_workaround(module)


@functools.cache
def enable_workaround(module: ModuleType) -> None:
    """Apply the workaround that `module` declares, at most once, if the host needs it."""
    name = module.__name__.rpartition(".")[2]
    workaround: Workaround = module.WORKAROUND
    if not (workaround.patch_classes and _run_probe(name, workaround)):
        return
    if mismatches := patch_points.find_mismatches(*workaround.patch_classes):
        missing = ", ".join(mismatches)
        log.warning("workaround %s is disabled: %s has no %s", name, workaround.host, missing)
        return
    log.debug("workaround %s is enabled", name)
    patch_points.apply_patches(*(patch_class() for patch_class in workaround.patch_classes))


def render_table(package: ModuleType) -> str:
    """Return the workarounds of `package` as a Markdown table."""
    rows = [("Workaround", "Defect", "Affects", "Enabled", "Upstream"), ("---",) * 5]
    for name, workaround in load_workarounds(package).items():
        is_probed = workaround.is_needed and workaround.patch_classes
        rows.append(
            (
                f"`{name}`",
                workaround.defect,
                f"{workaround.host} {', '.join(workaround.affected_versions)}",
                "by probe" if is_probed else "always",
                workaround.upstream_status,
            )
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _import_modules(package: ModuleType) -> dict[str, ModuleType]:
    names = (module.name for module in pkgutil.iter_modules(package.__path__))
    return {name: importlib.import_module(f"{package.__name__}.{name}") for name in names}


def _run_probe(name: str, workaround: Workaround) -> bool:
    try:
        return workaround.is_needed is None or workaround.is_needed()
    except Exception:  # an unknown version of the host may raise anything
        log.debug("the probe of workaround %s failed", name, exc_info=True)
        return workaround.lists_installed_version()
