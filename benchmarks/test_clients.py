"""Runs real agents through a day's steps, and counts the tokens that each server prefills again.

    QMLX_TEST_HOST=rapid-mlx pytest -s benchmarks/test_clients.py    # Claude Code and Codex
    pytest -s benchmarks/test_clients.py                             # the others

A client that is not on PATH is skipped. It runs live against a server with `append_only`, and its
requests are then sent again to a stock server and to one with our defaults.
"""

import json
from collections import defaultdict
from random import Random

import pytest

from benchmarks.agent_recording import RESTART, AgentRecording
from benchmarks.clients import CLIENTS
from qmlx_plugins.check import script

PASTED_TOKENS = 4000
APPEND_ONLY = "stability.append_only = true"


def run_day_steps(client):
    """Yield the name of each step, and then run it."""
    random = Random(0)
    yield "tool loop"
    assert script.ANSWER in client.start_conversation(
        f"Review src/app.py.\n{script.generate_filler(random, PASTED_TOKENS)}"
    )
    yield "follow-up"
    client.send_message("Does the parser handle empty lines?")
    yield "mode switch"
    client.mode_arguments = client.plan_arguments
    client.send_message("How would you change it?")
    yield "rules edit"
    (client.project / client.rules_file).write_text("# Rules\nUse tabs.\nRun the tests first.\n")
    client.send_message("What else?")
    yield "compaction"
    client.compact_history()
    client.send_message("Where were we?")
    yield "next morning"
    client.env["TZ"] = "Etc/GMT-12"
    client.send_message("Good morning. What is left?")


def add_stop_sequence(request, reply):
    """End the tool loop on a stock server, which has no hook. The Responses API has no `stop`."""
    field = "stop_sequences" if "/messages" in request.path else "stop"
    body = json.loads(request.body) | ({} if reply.calls else {field: [script.STOP]})
    return (
        request
        if "/responses" in request.path
        else request._replace(body=json.dumps(body).encode())
    )


def count_repeated_tokens(requests, replies, stock):
    """Return, by step, the prefilled tokens minus the growth of the longest prompt."""
    prefilled, longest = defaultdict(int), defaultdict(int)
    for request, reply, stock_reply in zip(requests, replies, stock, strict=True):
        prefilled[request.step] += reply.prompt_tokens - reply.cached_tokens
        longest[request.step] = max(longest[request.step], stock_reply.prompt_tokens)
    previous_longest = dict(zip(longest, [0, *longest.values()], strict=False))
    return {
        step: max(0, prefilled[step] - max(0, longest[step] - previous_longest[step]))
        for step in prefilled
    }


@pytest.mark.parametrize("name", CLIENTS)
def test_a_day(name, tmp_path):
    recording = AgentRecording(name, tmp_path)
    recording.record_steps(recording.create_server("live", APPEND_ONLY), run_day_steps)
    requests, live = recording.requests, recording.replies
    stock = recording.replay_requests(
        recording.create_server("stock"), map(add_stop_sequence, requests, live)
    )
    defaults = recording.replay_requests(recording.create_server("defaults", ""), requests)
    max_prompt_tokens = max(reply.prompt_tokens for reply in stock)
    print(f"\n{name}: {len(requests)} requests of up to {max_prompt_tokens:,} tokens")
    for label, replies in {"stock": stock, "defaults": defaults, "append-only": live}.items():
        steps = count_repeated_tokens(requests, replies, stock)
        print(f"{label}: {sum(steps.values()):,} read again, by step: {steps}")


def run_compaction_steps(client):
    """Compact a short conversation, and after a restart a longer one with edited rules."""
    random = Random(0)
    for prefix, question_count in (("first", 1), (RESTART, 4)):
        yield f"{prefix} tool loop"
        client.start_conversation(f"Review src/app.py.\n{script.generate_filler(random, 500)}")
        for index in range(question_count):
            yield f"question {index}"
            client.send_message(script.generate_filler(random, PASTED_TOKENS))
        yield "rules edit"
        with (client.project / client.rules_file).open("a") as rules_file:
            rules_file.write(f"Keep functions under {question_count}0 lines.\n")
        client.send_message("What else?")
        yield "compaction"
        client.compact_history()
        yield "next question"
        client.send_message("Where were we?")


@pytest.mark.parametrize("name", [name for name in CLIENTS if name != "aider"])
def test_a_second_compaction(name, tmp_path):
    """Print the tokens prefilled by each request, from the second compaction on."""
    recording = AgentRecording(name, tmp_path)
    recording.record_steps(recording.create_server("defaults", ""), run_compaction_steps)
    requests = recording.requests
    configs = {
        "unpredicted": 'hooks.enabled = ["hybrid_cache", "interrupt", "eviction", "stability"]',
        "append-only": APPEND_ONLY,
    }
    runs = {"defaults": recording.replies} | {
        label: recording.replay_requests(recording.create_server(label, config), requests)
        for label, config in configs.items()
    }
    start = 1 + max(index for index, request in enumerate(requests) if request.step == "rules edit")
    for index, request in enumerate(requests[start:], start):
        prefilled = {
            label: replies[index].prompt_tokens - replies[index].cached_tokens
            for label, replies in runs.items()
        }
        tool_count = len(json.loads(request.body).get("tools") or ())
        prompt_tokens = recording.replies[index].prompt_tokens
        print(f"\n{name}, {request.step}: {tool_count=} {prompt_tokens=} {prefilled=}", end="")
