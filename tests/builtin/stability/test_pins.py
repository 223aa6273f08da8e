"""Conversation matching for `pin_lines`."""

import pytest

from qmlx_plugins.builtin.stability.patterns import PatternSetting
from qmlx_plugins.builtin.stability.pins import LinePinner
from qmlx_plugins.chat.conversations.identity import extract_identity
from qmlx_plugins.store.record_files import get_record_files
from qmlx_plugins.types import Request, Turn

PIN_PATTERNS = PatternSetting("pin_lines", ["^Day "])


@pytest.fixture(params=["disk", "memory", "unwritable"])
def send_request(request, tmp_path):
    """Return a function that sends alternating messages and returns the day in the prompt."""
    (tmp_path / "unwritable").touch()
    pins = LinePinner(None if request.param == "memory" else tmp_path / request.param)

    def send_request(day, *texts, reply="", agent="Be brief.", user=None):
        roles = ("user", "assistant")
        history = [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]
        system = {"role": "system", "content": [{"text": f"{agent}\nDay {day}"}, {"text": "Go."}]}
        chat_request = Request([system, *history], identity=extract_identity([], {"user": user}))
        pins.rewrite_request(chat_request, PIN_PATTERNS.create_matcher())
        assert chat_request.messages[1:] == history
        parts = [part["text"] for part in chat_request.messages[0]["content"]]
        chat_request.messages[0]["content"] = "".join(parts)  # as mlx-lm does
        pins.turns.end_turn(Turn(1, chat_request, reply_text=reply))
        return int(parts[0].split()[-1])

    yield send_request
    (tmp_path / "unwritable").unlink()  # or its writer would keep reporting errors in later tests
    get_record_files(tmp_path / request.param).flush()


def test_conversations_with_equal_openings_have_separate_pins(send_request):
    assert (send_request(1, "hi", reply="Hello"), send_request(2, "hi", reply="Hey")) == (1, 2)
    assert send_request(3, "hi", "Hello", "go on") == 1
    assert send_request(3, "hi", "Hey", "go on") == 2


def test_conversations_with_equal_histories_are_rendered_as_sent(send_request):
    assert (send_request(1, "hi", reply="Hello"), send_request(2, "hi", reply="Hello")) == (1, 2)
    assert send_request(3, "hi", "Hello", "go on") == 3


def test_each_user_has_separate_pins(send_request):
    send_request(1, "hi", reply="Hello", user="alice")
    assert send_request(2, "hi", "Hello", "go on", user="bob") == 2
    assert send_request(2, "hi", "Hello", "go on") == 2
    assert send_request(2, "hi", "Hello", "go on", user="alice") == 1


def test_a_removed_reminder_keeps_the_pin(send_request):
    first, second = (
        f"This reply to question {number} identifies its conversation." for number in "12"
    )
    send_request(1, "one <reminder>", reply=first)
    assert send_request(2, "one", first, "two <reminder>", reply=second) == 1
    assert send_request(3, "one", first, "two", second, "three <reminder>") == 1


def test_a_short_reply_to_another_question_does_not_match(send_request):
    send_request(1, "Is it done?", reply="Ok.")
    assert send_request(2, "Here are the files.", "Ok.", "Fix them.") == 2


def test_a_branch_and_a_truncated_reply_keep_the_pin(send_request):
    send_request(1, "one", reply="A")
    assert send_request(2, "one", "A", "two", reply="B and more") == 1
    assert send_request(3, "one", "A", "two", "B", "three") == 1
    assert send_request(3, "one", "A", "another two") == 1


def test_a_reply_that_the_server_did_not_generate_does_not_match(send_request):
    send_request(1, "one", reply="A")
    assert send_request(2, "one", "Z", "two") == 2


def test_shared_examples_are_not_a_conversation(send_request):
    send_request(1, "example", "answer", "one", reply="A")
    send_request(1, "example", "answer", "one", "A", "more")
    assert send_request(2, "example", "answer", "two") == 2
    assert send_request(2, "example", "answer", "one") == 2


def test_each_agent_has_separate_pins(send_request):
    send_request(1, "hi \ud800", reply="Hello")
    assert send_request(2, "hi \ud800", "Hello", "Give it a title", agent="You write titles.") == 2
