"""Request logs: formats, pairing of turns, costs and limits."""

import json
import random

import pytest

from qmlx_plugins.lint.requests import log as request_log
from qmlx_plugins.lint.requests import records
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
    format_json_lines,
)


def build_turn_with_id(number, topic="the build"):
    return build_turn(number, f"{RULES}\nmessage_id: {number}", topic)


def test_a_role_is_read_in_any_letter_case(lint):
    first, second = map(build_turn_with_id, range(2))
    first["messages"] = [m | {"role": f" {m['role'].title()}"} for m in first["messages"]]
    (finding,) = lint.get_findings(lint.write_file("log.jsonl", format_json_lines(first, second)))
    assert finding["code"] == "QL301"


def test_a_finding_has_a_location_evidence_a_cost_and_a_setting(lint):
    log = format_json_lines(*map(build_turn_with_id, range(3)))
    (finding,) = lint.get_findings(lint.write_file("log.jsonl", log))
    column = log.splitlines()[1].index("message_id") + 1
    assert (finding["code"], finding["location"]) == ("QL301", {"row": 2, "column": column})
    assert finding["setting"] == "drop_lines = ['^message_id: .*$']"
    history = sum(len(m["content"]) for n in (0, 1) for m in build_turn_with_id(n)["messages"][1:])
    assert finding["evidence"] == {
        "old_text": "message_id: 0",
        "new_text": "message_id: 1",
        "turns": 2,
        "read_again": history + len("0") + len("1"),
        "unit": "characters",
    }


@pytest.mark.parametrize("seed", range(5))
def test_interleaved_conversations_are_separated(lint, seed):
    queues = [
        [build_turn(n, f"{RULES}\ncwd: /{i}", f"job {i}") for n in range(4)] for i in range(70)
    ]
    queues += [
        [build_turn_with_id(n) for n in range(4)],
        [build_turn(n, "Write a title.") for n in range(1)],
    ]
    order = [queue for queue in queues for _ in queue]
    random.Random(seed).shuffle(order)
    (finding,) = lint.get_findings(
        lint.write_file("log.jsonl", format_json_lines(*(q.pop(0) for q in order)))
    )
    assert (finding["code"], finding["evidence"]["turns"]) == ("QL301", 3)


def test_a_log_directory_is_read_in_numeric_order_without_placeholder_checks(lint):
    for number in range(12):
        lint.write_file(
            f"log/request-{number}.json", json.dumps(build_turn(number, "Write {now} as is."))
        )
    assert lint.run("log") == 0
    assert lint.out == "Found nothing in 12 files (12 requests, 11 pairs of consecutive turns).\n"


def test_two_logs_are_not_compared_with_each_other(lint):
    for name in "ab":
        lint.write_file(
            f"{name}.jsonl",
            format_json_lines(*(build_turn(n, f"{RULES}\n{name}") for n in range(3))),
        )
    assert lint.get_findings(".") == []


def test_few_shot_requests_are_not_reported(lint):
    shots = [build_system_message(), build_user_message("2+2"), build_assistant_message("4")]
    log = format_json_lines(
        *(build_request(*shots, build_user_message(f"{n}+1")) for n in range(3))
    )
    assert lint.get_codes("log.jsonl", log) == []


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("log.json", lambda log: json.dumps(log, indent=2)),
        ("log.json", lambda log: format_json_lines(*log)),
        ("log.jsonl", lambda log: json.dumps(log, indent=2)),
        ("LOG.JSONL", lambda log: "\ufeff\r\n" + format_json_lines(*log).replace("\n", "\r\n\r\n")),
        (
            "proxy.log",
            lambda log: format_json_lines(*({"request": {"body": json.dumps(r)}} for r in log)),
        ),
        (
            "log.jsonl",
            lambda log: format_json_lines({"event": "start", "load": float("nan")}, *log),
        ),
    ],
)
def test_supported_log_layouts(lint, name, write):
    assert lint.get_codes(name, write([build_turn_with_id(0), build_turn_with_id(1)])) == ["QL301"]


def build_anthropic_request(header, *outputs):
    messages = [build_user_message("Read it")]
    for output in outputs:
        use = {"type": "tool_use", "id": "t", "name": "read", "input": {"path": "a"}}
        messages.append(build_assistant_message([{"type": "thinking", "thinking": "Hm."}, use]))
        messages.append(
            build_user_message([{"type": "tool_result", "tool_use_id": "t", "content": output}])
        )
    blocks = [{"type": "text", "text": text} for text in (header, RULES)]
    return {"system": blocks, "messages": messages, "tools": [{"name": "read", "input_schema": {}}]}


def build_responses_request(header, *outputs):
    items = [build_user_message([{"type": "input_text", "text": "Read it"}])]
    for output in outputs:
        items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]})
        items.append({"type": "function_call", "call_id": "t", "name": "read", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": "t", "output": output})
    return {"instructions": f"{header}\n{RULES}", "input": items}


@pytest.mark.parametrize("shape", [build_anthropic_request, build_responses_request])
def test_anthropic_and_responses_requests(lint, shape):
    def codes(*log):
        return lint.get_codes("log.jsonl", format_json_lines(*log))

    header = "x-anthropic-billing-header: cch={};".format
    assert codes(shape("Hi"), shape("Hi", "long"), shape("Hi", "long", "more")) == []
    assert codes(shape(header(1)), shape(header(2), "long")) == ["QL304"]
    assert codes(shape("Hi", "long"), shape("Hi", "[cleared]", "more")) == ["QL323"]


@pytest.mark.parametrize(
    ("replayed", "codes"),
    [
        (build_tool_call('{"path":"a","end":9}', reasoning_content="Hm."), []),
        (build_tool_call('{"end": 9, "path": "a"}', reasoning="Hm."), ["QL322"]),
        (build_tool_call('{"path": "a", "end": 9}'), ["QL324"]),
    ],
)
def test_a_recorded_reply_is_compared_with_the_clients_copy(lint, replayed, codes):
    reply = {"choices": [{"message": build_tool_call('{"path": "a", "end": 9}', reasoning="Hm.")}]}
    first = {"request": build_request(build_user_message("Read it")), "response": reply}
    log = format_json_lines(
        first, build_request(build_user_message("Read it"), replayed, build_tool_result("ok"))
    )
    assert lint.get_codes("log.jsonl", log) == codes


def test_a_changed_tool_is_named(lint):
    log = format_json_lines(
        build_turn(0, tools=[build_tool("edit")]),
        build_turn(1, tools=[build_tool("edit", "Plan only.")]),
    )
    assert lint.run(lint.write_file("log.jsonl", log)) == 1
    assert "A tool was described anew (edit)" in lint.out


def test_invalid_lines_are_reported_and_other_lines_are_read(lint):
    log = (
        format_json_lines(build_turn_with_id(0))
        + '{"messages": [\n'
        + format_json_lines(build_turn(0, tools=7), build_turn_with_id(1))
    )
    assert lint.run(lint.write_file("log.jsonl", log)) == 2
    assert "log.jsonl: line 2 is not valid JSON" in lint.err
    assert "log.jsonl: line 3: `tools` must be a list of objects" in lint.err
    assert "QL301" in lint.out


def test_records_with_values_of_any_type_never_crash(lint):
    rng = random.Random(0)
    invalid_values = [None, 7, 2**70, "x\ud800", "", [], [7], [{}], {}, {"type": []}, True]

    def corrupt_value(value):
        if rng.random() < 0.04:
            return rng.choice(invalid_values)
        if isinstance(value, dict):
            return {key: corrupt_value(item) for key, item in value.items()}
        return [corrupt_value(item) for item in value] if isinstance(value, list) else value

    chat = build_request(
        build_system_message(),
        build_user_message("Go"),
        build_tool_call("{}"),
        build_tool_result("a"),
        tools=[build_tool("read")],
    )
    replies = [
        {"choices": [{"message": build_tool_call("{}")}]},
        build_assistant_message([]),
        {"output": [build_assistant_message()]},
    ]
    for _ in range(60):
        shape = rng.choice(
            [chat, build_anthropic_request("Hi", "a"), build_responses_request("Hi", "a")]
        )
        log = [corrupt_value({**shape, "response": rng.choice(replies)}) for _ in range(8)]
        status = lint.run(lint.write_file("log.jsonl", format_json_lines(*log)))
        assert (status == 2) == ("error: log.jsonl: " in lint.err)


def test_conversation_and_line_limits(lint, monkeypatch):
    log = format_json_lines(
        build_turn_with_id(0),
        build_turn(0, topic="a"),
        build_turn(0, topic="b"),
        build_turn_with_id(1),
    )
    assert lint.get_codes("log.jsonl", log) == ["QL301"]
    monkeypatch.setattr(request_log, "MAX_CONVERSATIONS", 2)
    assert lint.get_codes("log.jsonl", log) == []
    monkeypatch.setattr(records, "MAX_RECORD_LENGTH", 100)
    assert lint.run("log.jsonl") == 2
    assert "line 1 is longer than" in lint.err
