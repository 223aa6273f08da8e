"""The workaround registry agrees with the installed hosts and with the manual.

To update the manual's tables, run `python -m tests.hosts.test_workarounds` in Rapid-MLX's
environment.
"""

import importlib
import importlib.util
import multiprocessing
import re
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest

from qmlx_plugins.hosts.patching import workarounds
from qmlx_plugins.hosts.patching.patch_points import patches

pytestmark = [pytest.mark.every_host, pytest.mark.every_version]
PAGE = Path(__file__).parents[2] / "docs" / "reference" / "workarounds.md"
HEADINGS = {"common": "mlx-lm library", "mlx_lm": "mlx-lm server", "rapid_mlx": "Rapid-MLX"}


def import_packages():
    """Return the `workarounds` packages whose host is installed, by the manual's heading."""
    return {
        heading: importlib.import_module(f"qmlx_plugins.hosts.{name}.workarounds")
        for name, heading in HEADINGS.items()
        if name == "common" or importlib.util.find_spec(name)
    }


def render_page():
    text = PAGE.read_text()
    for heading, package in import_packages().items():
        section = re.search(rf"(?m)^## {heading}\n(?:[^|\n].*\n|\n)*((?:\|.*\n)+)", text)
        text = text[: section.start(1)] + workarounds.render_table(package) + text[section.end(1) :]
    return text


def get_defect_probe(name, workaround):
    """Return `workaround.is_needed`, or else the reproduction in its host's `*_defects` module."""
    module = importlib.import_module(f"tests.hosts.{workaround.host.replace('-', '_')}_defects")
    return workaround.is_needed or getattr(module, f"reproduce_{name}")


def find_wrong_declarations():
    errors = []
    for package in import_packages().values():
        for name, workaround in workarounds.load_workarounds(package).items():
            has_defect = get_defect_probe(name, workaround)()
            if has_defect != (is_listed := workaround.lists_installed_version()):
                state = "no longer has the defect" if is_listed else "has the defect too"
                errors.append(f"{name}: {workaround.host} {version(workaround.host)} {state}")
    return errors


def test_exactly_the_listed_versions_have_each_defect():
    """The probes need a new process, because other tests patch the host in this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(find_wrong_declarations).result() == []


def test_the_manual_lists_the_registry():
    assert PAGE.read_text() == render_page(), (
        f"to update {PAGE.name}, see the docstring of {__file__}"
    )


def raise_error():
    raise AttributeError("the host has changed")


@pytest.mark.parametrize(
    ("is_needed", "is_listed", "signature", "is_patched"),
    [
        (None, False, "", True),
        (lambda: True, False, "", True),
        (lambda: False, True, "", False),
        (raise_error, True, "", True),
        (raise_error, False, "", False),
        (lambda: True, False, "removed_parameter", False),
    ],
)
def test_a_workaround_is_applied_once_if_it_is_needed_and_matches(
    monkeypatch, is_needed, is_listed, signature, is_patched
):
    host = types.ModuleType("example_host")
    host.get_count = lambda: 0
    monkeypatch.setitem(sys.modules, host.__name__, host)

    class CountFix:
        @patches("example_host:get_count", signature)
        def _wrap_get_count(self, get_count, _):
            return get_count() + 1

    module = types.ModuleType("example_workaround")
    versions = (version("mlx-lm") if is_listed else "0.3",)
    module.WORKAROUND = workarounds.Workaround("mlx-lm", versions, "", (CountFix,), is_needed)
    for _ in range(2):
        workarounds.enable_workaround(module)
    assert host.get_count() == int(is_patched)


if __name__ == "__main__":
    PAGE.write_text(render_page())
