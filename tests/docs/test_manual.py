"""The manual's links resolve, and its type reference lists every field."""

import inspect
import re
from pathlib import Path

import pytest

from qmlx_plugins import types

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
TYPE_NAMES = [name for name in types.__all__ if inspect.isclass(getattr(types, name))]


def read_prose(path):
    return re.sub(r"(?ms)^```.*?^```", "", path.read_text())


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of the page at `path`."""
    headings = re.findall(r"(?m)^#+ (.*)$", read_prose(path))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def is_link_valid(page, link):
    relative_path, _, anchor = link.partition("#")
    target = page.parent / relative_path if relative_path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


def test_every_relative_link_resolves():
    broken_links = [
        f"{page.relative_to(ROOT)}: {link}"
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page))
        if not is_link_valid(page, link)
    ]
    assert broken_links == []


@pytest.mark.parametrize("type_name", TYPE_NAMES)
def test_the_type_reference_lists_every_field(type_name):
    page = (ROOT / "docs/reference/types.md").read_text()
    section = page.partition(f"## `{type_name}`\n")[2].partition("\n## ")[0]
    first_cells = "".join(re.findall(r"(?m)^\| (`[^|]+) \|", section))
    documented_fields = set(re.findall(r"`(\w+)`", first_cells))
    hook_type = getattr(types, type_name)
    fields = set(inspect.signature(hook_type).parameters)
    assert fields <= documented_fields <= fields | set(dir(hook_type))
