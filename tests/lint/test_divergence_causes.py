"""What the log linter says of each kind of change. The server shares its analysis."""

import random

import pytest

from qmlx_plugins.support.text import find_differing_lines
from tests.support.request_builders import (
    RULES,
    build_assistant_message,
    build_request,
    build_system_message,
    build_tool,
    build_tool_call,
    build_tool_result,
    build_user_message,
    format_json_lines,
)

TOOLS = [build_tool("read"), build_tool("edit")]
LONG_RULES = "\n".join(f"Rule {number}: keep part {number} tidy." for number in range(30))
LISTING = "# The folder holds:\n" + "\n".join(f"src/part_{number}.py" for number in range(12))


def build_history(turns, topic="the build"):
    """A history that ends with question number `turns`, from 0."""
    messages = []
    for number in range(turns + 1):
        question = "\n".join(f"Line {line} of question {number} on {topic}." for line in range(20))
        messages += [
            build_user_message(question),
            build_assistant_message(f"Answer {number} on {topic}."),
        ]
    return messages[:-1]


def size(messages):
    return sum(len(message["content"]) for message in messages)


@pytest.fixture
def findings(lint):
    return lambda *log: lint.get_findings(lint.write_file("log.jsonl", format_json_lines(*log)))


@pytest.mark.parametrize(
    "opening", [[build_assistant_message("Noted.")], []], ids=["answered", "unanswered"]
)
def test_a_change_in_the_first_message_does_not_hide_the_conversation(findings, opening):
    changed = LISTING.replace(":\n", ":\nsrc/new.py\n")
    (found,) = findings(
        build_request(
            build_system_message(LONG_RULES),
            build_user_message(LISTING),
            *opening,
            *build_history(2),
        ),
        build_request(
            build_system_message(LONG_RULES),
            build_user_message(changed),
            *opening,
            *build_history(0, "lunch"),
        ),
        build_request(
            build_system_message(LONG_RULES),
            build_user_message(changed),
            *opening,
            *build_history(3),
        ),
    )
    evidence = found["evidence"]
    assert (found["location"]["row"], found["setting"]) == (3, "append_only = true")
    assert (evidence["old_text"], evidence["new_text"], evidence["turns"]) == ("", "src/new.py", 1)
    assert size(build_history(2)) < found["append_only_saves"] < evidence["read_again"]


def test_a_change_in_the_only_question_of_a_tool_loop_is_found(findings):
    loop = [build_tool_call("{}"), build_tool_result("nine lines")]
    log = [
        build_request(build_user_message(f"Day {day}\n{LISTING}"), *loop * day) for day in range(3)
    ]
    (found,) = findings(*log)
    assert (found["code"], found["evidence"]["turns"]) == ("QL327", 2)


def test_a_sub_agent_with_a_task_of_its_own_is_no_finding(findings):
    opening, log = (
        [build_system_message(), build_user_message(LISTING), build_assistant_message("Noted.")],
        [],
    )
    for number in range(4):
        task = [*opening, build_user_message(f"Save what matters from turn {number}.")]
        log += [
            build_request(*opening, *build_history(number), tools=TOOLS),
            build_request(*task, tools=TOOLS[:1]),
        ]
        log += [
            build_request(*task, build_tool_call("{}"), build_tool_result("saved"), tools=TOOLS[:1])
        ]
    assert findings(*log) == []


def test_a_sub_agent_that_is_sent_the_history_costs_once(findings):
    log = []
    for number in range(5):
        task = [
            build_system_message(),
            *build_history(number + 1)[:-1],
            build_user_message("Save what matters."),
        ]
        log += [
            build_request(build_system_message(), *build_history(number), tools=TOOLS),
            build_request(*task, tools=TOOLS[:1]),
        ]
        log += [
            build_request(*task, build_tool_call("{}"), build_tool_result("saved"), tools=TOOLS[:1])
        ]
    (found,) = findings(*log)
    assert (found["code"], found["evidence"]["turns"]) == ("QL312", 1)


def test_a_switch_back_to_an_earlier_mode_counts_too(findings):
    log = [
        build_request(build_system_message(), *build_history(n), tools=TOOLS[: 1 + n % 2])
        for n in range(1, 5)
    ]
    (found,) = findings(*log)
    assert found["evidence"]["turns"] == 3


def test_a_summary_is_compared_with_the_history_that_it_replaces(findings):
    def log(day, opening):
        first = build_request(
            build_system_message(f"Today: 2031-01-05\n{LONG_RULES}"), *build_history(3)
        )
        return first, build_request(
            build_system_message(f"Today: 2031-01-0{day}\n{LONG_RULES}"),
            build_user_message("<env>"),
            opening,
        )

    summary = build_user_message("Summary of the work so far: the build is mended.")
    (found,) = findings(*log(6, summary))
    assert (found["code"], found["setting"]) == ("QL303", None)  # a pin would begin afresh
    assert "after a summary" in found["message"]
    assert found["evidence"]["read_again"] == pytest.approx(len(LONG_RULES), abs=32)
    assert (
        findings(*log(5, summary)) == findings(*log(6, build_user_message("Mend the tests."))) == []
    )


@pytest.mark.parametrize("joiner", ["\n", " "])
def test_discarded_text_is_not_counted(findings, joiner):
    retrieved = joiner.join(f"Passage {number} of the manual." for number in range(80))
    *history, question = build_history(1)
    wrapped = build_user_message(f"<context>{retrieved}</context>{joiner}{question['content']}")
    (found,) = findings(build_request(*history, wrapped), build_request(*build_history(2)))
    assert found["code"] == "QL321"
    assert found["evidence"]["read_again"] == pytest.approx(size([question]), rel=0.1)


def test_a_template_argument_is_named(findings):
    low, high = ({"chat_template_kwargs": {"effort": level, "a": 1}} for level in ("low", "high"))
    (found,) = findings(
        build_request(*build_history(1)) | low, build_request(*build_history(2)) | high
    )
    assert (found["code"], found["evidence"]["new_text"]) == ("QL331", 'effort = "high"')
    assert "(effort)" in found["message"]


@pytest.mark.parametrize(
    "note", [build_user_message("[Keep it short.]"), build_system_message("[Keep it short.]")]
)
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_note_kept_near_the_end_has_moved(findings, note, depth):
    log = [
        build_request(
            build_system_message(), *build_history(n)[:-depth], note, *build_history(n)[-depth:]
        )
        for n in range(2, 5)
    ]
    (found,) = findings(*log)
    assert (found["code"], found["evidence"]["turns"]) == ("QL328", 2)
    assert found["evidence"]["old_text"] == note["content"]


@pytest.mark.parametrize("role", [build_system_message, build_user_message])
@pytest.mark.parametrize(
    ("old", "new", "code", "shown"),
    [
        ("- a1\n- b2", "- b2\n- a1", "QL308", ("- a1", "- b2")),
        ("Use a, b, c.", "Use c, a, b.", "QL308", ("Use a, b, c.", "Use c, a, b.")),
        ("One.\nTwo.", "One.\n\nTwo.", "QL309", (r"'One.\nTwo.'", r"'One.\n\nTwo.'")),
        ("One.\nTwo.", "One.\r\nTwo.", "QL309", (r"'One.\nTwo.'", r"'One.\r\nTwo.'")),
        ("One.\nTwo.", "One. \nTwo.", "QL309", (r"'One.\nTwo.'", r"'One. \nTwo.'")),
        ("One.\nTwo.", "One.\n\nNew.\nTwo.", None, ("", "New.")),
        ("One.\nOld.\nTwo.", "One.\nTwo.", None, ("Old.", "")),
    ],
)
def test_the_line_that_changed_is_shown(findings, role, old, new, code, shown):
    (found,) = findings(
        build_request(role(f"{RULES}\n{old}\nBe kind."), *build_history(1)),
        build_request(role(f"{RULES}\n{new}\nBe kind."), *build_history(2)),
    )
    assert found["code"] == (code or ("QL306" if role is build_system_message else "QL327"))
    assert (found["evidence"]["old_text"], found["evidence"]["new_text"]) == shown


def test_different_texts_never_look_the_same():
    rng = random.Random(0)
    for _ in range(3000):
        old = "".join(rng.choices(["a", "b", " ", "\n", "\r\n", "\t"], k=rng.randrange(12)))
        at = rng.randint(0, len(old))
        new = (
            old[:at] + rng.choice(["", "a", " ", "\n", "\r", "\xa0"]) + old[at + rng.randrange(2) :]
        )
        before, after = find_differing_lines(old, new)
        quoted = before.startswith("'")
        assert old == new or (before != after if quoted else before.split() != after.split())


def test_a_late_system_message_is_named_in_each_api(findings):
    late = {"role": "developer", "content": "Plan only."}
    for field, key in ("system", "messages"), ("instructions", "input"):
        log = [
            {field: RULES, key: history}
            for history in (build_history(1), [*build_history(2), late])
        ]
        assert [found["code"] for found in findings(*log)] == ["QL307"]


def test_causes_come_costliest_first_with_what_append_only_would_save(findings, lint):
    def body(number, mode, tools):
        return build_request(
            build_system_message(f"{LONG_RULES}\n{mode}"), *build_history(number), tools=tools
        )

    log = [body(0, "Edit.", TOOLS), body(1, "Edit.", TOOLS[::-1])]
    log += [body(n, ("Plan.", "Edit.")[n % 2], TOOLS[::-1]) for n in range(2, 5)]
    mode, order = findings(*log)
    assert (mode["code"], mode["evidence"]["turns"], order["code"]) == ("QL306", 3, "QL311")
    assert 0.9 < mode["append_only_saves"] / mode["evidence"]["read_again"] < 1
    assert (order["setting"], order["append_only_saves"]) == ("sort_tools = true", 0)  # too short
    lint.run("log.jsonl")
    assert lint.out.index("append_only = true") < lint.out.index(mode["fix"])
