"""Conversation matching, its stored keys, and reminder detection."""

import itertools
import random
import re

import pytest

from qmlx_plugins.chat.conversations.index import ConversationIndex
from qmlx_plugins.chat.conversations.matching import Relation
from qmlx_plugins.chat.messages import compute_prefix_keys
from qmlx_plugins.chat.reminders import Reminder
from qmlx_plugins.engine.turns import MAX_CONVERSATIONS, TurnTracker
from qmlx_plugins.plugins.runtime import Runtime
from qmlx_plugins.types import Request, Turn
from tests.support.request_builders import (
    build_assistant_message,
    build_request,
    build_system_message,
    build_tool_call,
    build_tool_result,
    build_turn,
    build_user_message,
)


@pytest.fixture
def tracker(tmp_path):
    (config := tmp_path / "qmlx.toml").write_text("[store]")
    return TurnTracker(Runtime(config).plugins)


@pytest.fixture
def send_request(tracker):
    def send_request(body):
        turn = tracker.begin_turn(Request(**body))
        assert "chat" in vars(turn)  # it is parsed before the generation thread sees it
        tracker.link_previous_turn(turn)
        return turn

    return send_request


def build_dialog(*texts, system="You maintain a parser."):
    builders = itertools.cycle([build_user_message, build_assistant_message])
    messages = [build(text) for build, text in zip(builders, texts, strict=False)]
    return build_request(build_system_message(system), *messages)


DIALOG = ("Fix it.", "Fixed.", "Test it.", "Tested.", "Commit it.")
SUMMARY = "Summary of the conversation so far: the parser was fixed and tested."


@pytest.mark.parametrize(
    ("body", "relation", "shared_count"),
    [
        (build_dialog(*DIALOG, "Done.", "Push it."), Relation.CONTINUATION, 5),
        (build_dialog(*DIALOG), Relation.RETRY, 5),
        (build_dialog(*DIALOG, system="You maintain a parser.\nid: 2"), Relation.EDIT, 5),
        (build_dialog("Fix that.", *DIALOG[1:], "Done.", "Push it."), Relation.EDIT, 0),
        (build_dialog(*DIALOG[:2], "Revert it."), Relation.BRANCH, 2),
        (build_dialog(SUMMARY), Relation.SUMMARY, 0),
    ],
)
def test_a_match_has_the_relation_and_the_shared_length(body, relation, shared_count):
    index, first = ConversationIndex(), Turn(1, Request(**build_dialog(*DIALOG)))
    index.add_turn(first, None)
    match = index.match_request(Turn(2, Request(**body)))
    assert (match.previous, match.relation) == (first, relation)
    assert match.shared_message_count == shared_count


@pytest.mark.parametrize(
    ("texts", "is_superseded"),
    [
        (["Test it.\n<r>a</r>", "Regenerated.", "Next."], True),
        (["Test it.", "Tested.", "Next."], True),
        (["Test it.", "Regenerated.", "Next."], False),
        (["Revert it.", "Tested.", "Next."], False),
        (["Test it."], False),
    ],
)
def test_only_a_removed_reminder_may_differ_in_a_superseded_turn(
    tracker, send_request, texts, is_superseded
):
    first = send_request(build_dialog(*DIALOG[:2], "Test it.\n<r>a</r>"))
    first.reply_text = "Tested."
    second = send_request(build_dialog(*DIALOG[:2], *texts))
    assert second.previous is first
    assert tracker.get_superseded_turn(second) is (first if is_superseded else None)
    second.model = "another model"
    assert tracker.get_superseded_turn(second) is None


def test_the_keys_of_stored_pins_and_turn_records_are_unchanged():
    parts = [{"type": "text", "text": " a"}, {"type": "image_url"}, {"text": "b\ud800"}]
    messages = [
        build_system_message(),
        build_user_message(parts),
        build_tool_call("{}"),
        build_tool_result("x"),
        build_assistant_message("<think>.</think> c"),
    ]
    assert compute_prefix_keys(messages)[::-1] == [
        "12801807e5b4054f02efc989ea912613",
        "151a2bf2e5280c6acf2f6899ed97a547",
        "40a65a074d2a2df398bc97a7cf9ae717",
    ]
    assert (
        compute_prefix_keys(messages, "agent", ["assistant"])[-1]
        == "3d3bfbb56bc59a8a5caa0770324e2522"
    )


@pytest.mark.parametrize("seed", range(3))
def test_interleaved_conversations_are_linked_to_their_own_turns(tracker, send_request, seed):
    order = [number for number in range(MAX_CONVERSATIONS) for _ in range(6)]
    random.Random(seed).shuffle(order)
    turns = {number: [] for number in order}
    for number in order:
        previous_turns = turns[number]
        latest = send_request(build_turn(len(previous_turns), topic=f"job {number}"))
        assert latest.previous is (previous_turns[-1] if previous_turns else None)
        assert tracker.get_superseded_turn(latest) is latest.previous
        previous_turns.append(latest)


@pytest.mark.parametrize("retained", [slice(0, 5), slice(30, None)], ids=["branch", "trimmed"])
def test_a_changed_history_is_found_among_many(send_request, retained):
    first = send_request(build_turn(20))
    for number in range(MAX_CONVERSATIONS - 1):
        send_request(build_turn(2, topic=f"job {number}"))
    assert (
        send_request(
            build_request(build_system_message(), *build_turn(21)["messages"][1:][retained])
        ).previous
        is first
    )


@pytest.mark.parametrize("index", [0, 1], ids=["system prompt", "first message"])
def test_a_client_with_a_changing_prefix_evicts_no_other_conversation(send_request, index):
    first, turns = send_request(build_turn(1, topic="lunch")), []
    for number in range(1, 2 * MAX_CONVERSATIONS):
        body = build_turn(number)
        body["messages"][index]["content"] += f"\nid: {number}"
        turns.append(send_request(body))
    assert turns[-1].previous is turns[-2]
    assert send_request(build_turn(2, topic="lunch")).previous is first


def build_nested_list(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "invalid_body",
    [
        build_turn(0, tools=["x"]),
        build_turn(0, tools="x"),
        build_turn(0, tools=[{"function": {"name": build_nested_list(5000)}}]),
        build_request(
            build_system_message(), build_user_message("Hi"), build_assistant_message(tool_calls=7)
        ),
        build_request(
            build_system_message(),
            build_user_message("Hi"),
            build_assistant_message(tool_calls=[{"function": 7, "id": {}}]),
        ),
        build_request(
            {"role": [], "content": {"a": 2**70}}, {}, build_user_message([None, {"text": 7}])
        ),
    ],
)
def test_a_malformed_request_affects_no_later_one(send_request, invalid_body):
    first = send_request(build_turn(1))
    send_request(invalid_body)
    send_request(invalid_body)
    assert send_request(build_turn(2)).previous is first


@pytest.mark.parametrize(
    ("before", "text", "expected"),
    [
        ("Hi\n<r>a</r>", "Bye\n<r>b</r>\n<r>c</r>", "Bye"),
        ("<r>a</r>\nHi", "<r>b</r>\n<r>c</r>\nBye", "Bye"),
        ("<r>a</r>Hi<r>b</r>", "<r>c</r>Bye<r>d</r>", "Bye"),
        ("Ask: Hi\n\nBe brief.", "Ask: Bye\n\nBe brief.", "Bye"),
        ("Hi\n\nBe brief.", "Bye\n\nBe kind.", None),
        ("Hi\n<r>a</r>", "Bye</r>", None),
        ("<r>a</r>Hi<r>b</r>", "<r>c</r>", None),
        pytest.param("<r>a</r>Hi<r>b</r>", "<r>c</r> " * 100_000, None, id="many tags"),
    ],
)
def test_a_reminder_is_learned_from_one_message_and_removed_from_another(before, text, expected):
    assert Reminder.from_difference(before, "Hi").remove_from(text) == expected


def test_removal_undoes_any_wrapping():
    rng = random.Random(0)
    for _ in range(300):
        affixes = [
            rng.choice(["", "Note: ", "\n", "<r>#</r>\n", " <s k=1>#</s>"]) for _ in range(2)
        ]
        before, text = (
            re.sub("#", lambda _: str(rng.random()), core.join(affixes)) for core in ("Hi", "Bye")
        )
        reminder = Reminder.from_difference(before, "Hi")
        assert reminder.remove_from(text) == "Bye" if any(affixes) else reminder is None
