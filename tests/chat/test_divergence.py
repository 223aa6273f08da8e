"""Finding where and why a request differs from the previous one."""

import random
import re
import tomllib
import uuid
from datetime import datetime, timedelta

import pytest

from qmlx_plugins.chat import divergence
from qmlx_plugins.chat.conversations import matching
from qmlx_plugins.chat.conversations.matching import find_best_match
from qmlx_plugins.chat.messages import Chat
from qmlx_plugins.lint import Cadence
from tests.support.request_builders import (
    RULES,
    build_assistant_message,
    build_request,
    build_system_message,
    build_tool,
    build_tool_call,
    build_tool_result,
    build_turn,
    build_user_message,
)


def find_divergence_of(old, new):
    return divergence.find_divergence(Chat.from_request(old), Chat.from_request(new))


def is_same_conversation(old, new):
    return matching.is_same_conversation(Chat.from_request(old), Chat.from_request(new))


def find_line_change(old, new):
    pair = build_turn(0, f"{RULES}\n{old}\nBe kind."), build_turn(1, f"{RULES}\n{new}\nBe kind.")
    assert is_same_conversation(*pair)
    return find_divergence_of(*pair)


def list_matched_lines(setting, lines):
    (patterns,) = tomllib.loads(setting).values()
    return [line for line in lines if any(re.search(pattern, line) for pattern in patterns)]


def test_a_growing_conversation_and_a_retry_have_no_divergence():
    assert find_divergence_of(build_turn(1), build_turn(2)) is None
    assert find_divergence_of(build_turn(2), build_turn(2)) is None
    assert find_divergence_of(build_turn(2), build_turn(1)) is None


def test_spelling_that_a_template_does_not_see_is_no_divergence():
    parts = [{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}]
    old = build_request(
        build_user_message(parts), build_tool_call('{"b": 1,  "a": 2}'), build_tool_result("x")
    )
    new = build_request(
        build_user_message("hi"),
        build_tool_call({"b": 1, "a": 2}),
        build_tool_result("x"),
        build_assistant_message("done"),
        build_user_message("ok"),
    )
    assert find_divergence_of(old, new) is None


def test_a_message_id_is_named_and_dropped():
    change = find_line_change("message_id: 7", "message_id: 8")
    assert (change.code, change.message, change.role) == ("QL301", 0, "system")
    assert (change.old_text, change.new_text) == ("message_id: 7", "message_id: 8")
    assert change.setting == "drop_lines = ['^message_id: .*$']"
    assert "message_id" not in change.summary


@pytest.mark.parametrize(
    ("old", "new", "future", "code", "key"),
    [
        ('  "message_id": "41",', '  "message_id": "42",', '  "message_id": "977",', "301", "drop"),
        ("Request id: kxqzw", "Request id: pmmtr", "Request id: 9", "301", "drop"),
        ("id: msg_a1", "id: msg_b2", "id: msg_zz", "301", "drop"),
        ("Cite ticket 1 always.", "Cite ticket 2 always.", "Cite ticket 30 always.", "301", "pin"),
        ("Now: 2031-01-05 10:00", "Now: 2031-01-05 10:01", "Now: 2032-11-06 09:00", "302", "pin"),
        ("Today's Mon, May 5", "Today's Tue, May 6", "Today's Sun, June 1", "303", "pin"),
        ("2031-01-05 is today", "2031-01-06 is today", "2040-12-31 is today", "303", "pin"),
        ("2031-01-05T10:00:01Z", "2031-01-05T10:00:09Z", "2040-12-31T00:00:00Z", "302", "pin"),
        ("今天是2031年1月5日", "今天是2031年1月6日", "今天是2032年12月1日", "303", "pin"),
        ("Answer by 10:00", "Answer by 10:05", "Answer by 9:00", "302", "pin"),
    ],
)
def test_the_setting_matches_future_values_and_no_other_line(old, new, future, code, key):
    change = find_line_change(old, new)
    assert change.code == f"QL{code}"
    assert change.setting.startswith(f"{key}_lines = ")
    lines = [*RULES.splitlines(), "Be kind.", "", old, new, future]
    assert list_matched_lines(change.setting, lines) == [old, new, future]


def test_settings_hold_for_random_clocks_and_ids():
    rng = random.Random(1)
    formats = ["%Y-%m-%d %H:%M:%S", "%A, %B %d, %Y", "%a %b %d %Y", "%d/%m/%Y %I:%M %p", "%c", None]
    labels = ["Current time: {}", "[stamp={}]", "It's (about) {} here.", "\t<now>{}</now>"]
    for _ in range(300):
        form, label = rng.choice(formats), rng.choice(labels)
        start = datetime(2031, 1, 1) + timedelta(seconds=rng.randrange(10**8))
        times = [start, start + timedelta(days=1), start + timedelta(seconds=rng.randrange(10**9))]
        values = [t.strftime(form) if form else uuid.UUID(int=rng.getrandbits(128)) for t in times]
        lines = [label.format(value) for value in values]
        setting = find_line_change(*lines[:2]).setting
        assert list_matched_lines(setting, RULES.splitlines() + lines) == lines


def test_one_setting_covers_every_volatile_line():
    change = find_line_change("turn: 1\nDate: 2031-01-05", "turn: 2\nDate: 2031-01-06")
    assert change.setting == "pin_lines = ['^turn: .*$', '^Date: .*$']"


def test_a_value_deep_in_a_one_line_prompt_is_pinned_not_dropped():
    prose = "Be brief and exact. " * 50
    change = find_divergence_of(
        build_turn(0, f"{prose}id: 1. {prose}"), build_turn(1, f"{prose}id: 2. {prose}")
    )
    assert change.setting.startswith("pin_lines")
    assert "id: 2" in change.new_text
    assert len(change.new_text) <= 160


@pytest.mark.parametrize(
    ("old", "new", "cadence"),
    [
        ("At 10:00:01", "At 10:00:02", Cadence.SECOND),
        ("At 10:00", "At 10:01", Cadence.MINUTE),
        ("On 2031-01-05", "On 2031-01-06", Cadence.DAY),
    ],
)
def test_a_clock_is_graded_by_how_often_it_changes(old, new, cadence):
    assert find_line_change(old, new).cadence is cadence


def test_the_billing_header():
    header = "x-anthropic-billing-header: cc_version=2.1; cch={};\n" + RULES
    change = find_divergence_of(
        build_turn(0, header.format("0a1b2")), build_turn(1, header.format("ffe31"))
    )
    assert change.setting == "drop_lines = ['^x-anthropic-billing-header:']"
    assert "CLAUDE_CODE_ATTRIBUTION_HEADER=0" in change.fix


@pytest.mark.parametrize(
    ("heading", "old", "new"),
    [("<memories>", "- likes tea", "- owns a cat"), ("## Files", "a1.py", "a2.py\nb.py")],
)
def test_a_changed_block_is_named(heading, old, new):
    change = find_line_change(f"{heading}\n{old}", f"{heading}\n{new}")
    assert (change.code, change.subject, change.setting) == ("QL305", heading, None)


def test_reworded_instructions_get_no_setting():
    change = find_line_change("You may edit.", "You must only plan.")
    assert (change.code, change.setting) == ("QL306", None)


@pytest.mark.parametrize(
    ("tools", "code", "words", "setting"),
    [
        ([build_tool("b"), build_tool("a")], "QL311", "another order", "sort_tools = true"),
        ([build_tool("a"), build_tool("b"), build_tool("c")], "QL312", "added", None),
        (None, "QL312", "removed", None),
        ([build_tool("a"), build_tool("b", "Plan only.")], "QL313", "described anew", None),
        ([build_tool("a"), dict(reversed(build_tool("b").items()))], "QL313", "keys", None),
    ],
)
def test_tool_changes_are_distinguished(tools, code, words, setting):
    change = find_divergence_of(
        build_turn(0, tools=[build_tool("a"), build_tool("b")]), build_turn(1, tools=tools)
    )
    assert (change.code, change.message, change.setting) == (code, None, setting)
    assert words in change.summary


ASK, REPLY, MORE = (
    build_user_message("Fix the build"),
    build_assistant_message("Fixed."),
    build_user_message("Thanks"),
)
NOTE = "\n<system-reminder>Plan only.</system-reminder>"
CALL, OUTPUT = build_tool_call('{"path": "a", "end": 9}'), build_tool_result("nine lines")
THOUGHT = build_tool_call("{}", reasoning_content="Look first.")


@pytest.mark.parametrize(
    ("old", "new", "code", "index"),
    [
        ([ASK], [ASK, REPLY, build_system_message("Plan only."), MORE], "QL307", 3),
        (
            [build_user_message("Fix the build" + NOTE)],
            [ASK, REPLY, build_user_message("Thanks" + NOTE)],
            "QL321",
            1,
        ),
        ([ASK, build_user_message(NOTE)], [ASK, REPLY, MORE, build_user_message(NOTE)], "QL321", 2),
        ([ASK, CALL], [ASK, build_tool_call('{"end": 9, "path": "a"}'), OUTPUT], "QL322", 2),
        ([ASK, CALL, OUTPUT], [ASK, CALL, build_tool_result("[cleared]"), REPLY, MORE], "QL323", 3),
        ([ASK, THOUGHT], [ASK, build_tool_call("{}"), OUTPUT], "QL324", 2),
        ([ASK, THOUGHT], [ASK, build_tool_call("{}", reasoning="Look first."), OUTPUT], "QL324", 2),
        (
            [ASK, build_assistant_message("<think>Hm.</think>Fixed.")],
            [ASK, REPLY, MORE],
            "QL324",
            2,
        ),
        ([ASK], [ASK, MORE], "QL325", 2),
        ([ASK, REPLY], [ASK, MORE], "QL325", 2),
        (
            [ASK, CALL, OUTPUT, REPLY, MORE],
            [build_user_message("Summary"), REPLY, MORE, CALL],
            "QL326",
            1,
        ),
        ([ASK, REPLY, MORE], [ASK, REPLY, build_user_message("Why?")], "QL327", 3),
    ],
)
def test_history_changes_are_distinguished(old, new, code, index):
    old, new = (
        build_request(build_system_message(), *old),
        build_request(build_system_message(), *new),
    )
    change = find_divergence_of(old, new)
    assert (change.code, change.message) == (code, index)
    assert change.old_text != change.new_text or "reasoning" in change.summary
    assert is_same_conversation(old, new) or code == "QL325"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (build_turn(2), build_turn(0, topic="the tests")),
        (build_turn(2), build_turn(3, topic="the tests")),
        (build_turn(0, f"{RULES}\n2031-01-05"), build_turn(0, f"{RULES}\n2031-01-06")),
        (build_turn(2), build_turn(0)),
        (build_turn(1), build_turn(2, "Write a title for this chat.")),
        (
            build_request(build_user_message("<env>"), ASK, REPLY, MORE),
            build_request(build_user_message("<env>"), build_user_message("Hi"), CALL),
        ),
        (
            build_request(build_assistant_message("Hello!"), ASK),
            build_request(build_assistant_message("Hello!"), MORE),
        ),
        (build_request(build_user_message("Fix the build now")), build_request(ASK, REPLY, MORE)),
    ],
)
def test_other_conversations_are_not_the_same(old, new):
    assert not is_same_conversation(old, new)


def test_closest_prefers_the_longest_history_then_the_same_system_prompt():
    other = f"{RULES}\ncwd: /b"
    requests = [build_turn(0), build_turn(1), build_turn(1, other), build_turn(5, topic="lunch")]
    recent = dict(enumerate(map(Chat.from_request, requests)))
    assert find_best_match(recent, Chat.from_request(build_turn(2))).previous == 1
    assert find_best_match(recent, Chat.from_request(build_turn(2, other))).previous == 2
    assert find_best_match(recent, Chat.from_request(build_turn(2, topic="tea"))) is None
