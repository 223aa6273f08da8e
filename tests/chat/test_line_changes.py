"""A change notice is an exact patch, and gives the context of each changed line."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qmlx_plugins.chat.change_notices import describe_changes
from qmlx_plugins.chat.preamble import Preamble
from tests.support.notice_reader import apply_notice

LINES = [
    "",
    " ",
    "Never:",
    "Always:",
    "- push",
    "- push ",
    "  state: off",
    "# Rules",
    "<a>",
    "</a>",
]
LINES += ["x\r", "a\u2028b", "Added to your instructions (line 1):", "End of changes."]
TEXTS = st.lists(st.sampled_from(LINES), max_size=12).map("\n".join)
ROOMS = ("Kitchen", "Hall", "Garage")
DEVICE_FORMATS = {
    "yaml": lambda states: "\n".join(f"- name: {r}\n  kind: lamp\n  state: {s}" for r, s in states),
    "flat": lambda states: "\n".join(f"name: {r}\nwatts: {len(r)}\nstate: {s}" for r, s in states),
    "name last": lambda states: "\n".join(f"state: {s}\nname: {r}" for r, s in states),
    "paragraphs": lambda states: "\n\n".join(f"state: {s}\nname: {r}" for r, s in states),
    "markdown": lambda states: "\n\n".join(f"## {r}\n\nstate: {s}" for r, s in states),
    "plain": lambda states: "\n".join(f"{r}\nstate: {s}" for r, s in states),
    "toml": lambda states: "\n".join(f"[{r}]\nstate = {s}" for r, s in states),
    "xml": lambda states: "\n".join(
        f"<lamp>\n<state>{s}</state>\n<id>{r}</id>\n</lamp>" for r, s in states
    ),
    "json object": lambda states: json.dumps({r: {"state": s} for r, s in states}, indent=2),
    "json array": lambda states: json.dumps([{"state": s, "name": r} for r, s in states], indent=2),
}


def create_notice(old_text, new_text):
    old, new = (Preamble([], [{"content": text}], [], []) for text in (old_text, new_text))
    return "".join(describe_changes(old, old, new))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(TEXTS, min_size=2, max_size=4))
def test_the_first_text_and_the_notices_determine_the_current_text(versions):
    texts = {"instructions": versions[0]}
    for old_text, new_text in pairwise(versions):
        texts, _ = apply_notice(texts, create_notice(old_text, new_text))
        assert texts == {"instructions": new_text}


def test_a_moved_line_is_reported_with_both_headings():
    never, always = (
        "Never:\n- push to main\nAlways:\n- test",
        "Never:\nAlways:\n- push to main\n- test",
    )
    assert create_notice(never, always) == (
        'Removed from your instructions, and no longer true (line 2, under "Never:"):\n'
        '- push to main\n\nAdded to your instructions (line 3, under "Always:"):\n- push to main'
    )
    assert 'Added to your instructions (line 2, under "Never:")' in create_notice(always, never)


@pytest.mark.parametrize("room", ROOMS)
@pytest.mark.parametrize("name", DEVICE_FORMATS)
def test_a_repeated_field_is_reported_with_its_record(name, room):
    old, new = (
        DEVICE_FORMATS[name]([(r, "on" if r == changed_room else "off") for r in ROOMS])
        for changed_room in ("", room)
    )
    notice = create_notice(old, new)
    assert [candidate for candidate in ROOMS if candidate in notice] == [room]


def test_an_edited_heading_does_not_repeat_its_section():
    section = "".join(f"\nRule {number}" for number in range(50))
    notice = create_notice(f"# Memory at 12:00{section}", f"# Memory at 12:05{section}")
    assert "Rule 1" not in notice


def test_a_new_heading_names_the_line_that_it_now_covers():
    assert 'above "- push"' in create_notice(
        "Never:\n- lie\n- push", "Never:\n- lie\nAlways:\n- push"
    )


def test_a_large_reordering_is_still_exact():
    lines = [f"Rule {number}" for number in range(5000)]
    old, new = "\n".join(lines), "\n".join(reversed(lines))
    assert apply_notice({"instructions": old}, create_notice(old, new))[0] == {"instructions": new}
