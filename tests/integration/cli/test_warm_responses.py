"""`warm` on a log of Responses API requests, shaped like Codex's."""

import json
from random import Random

import pytest

from qmlx_plugins.chat.dialects import extract_usage
from qmlx_plugins.check.script import generate_filler
from tests.support.commands import fetch_report, run_command


def create_request(*history):
    def create_message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    function = {"type": "function", "name": "run", "parameters": {"type": "object"}}
    namespace = {"type": "namespace", "name": "goals", "tools": [function | {"name": "set_goal"}]}
    preamble = [create_message("developer", generate_filler(Random(seed), 300)) for seed in (1, 2)]
    return {
        "model": "default",
        "input": preamble + [create_message(*message) for message in history],
        "tools": [function, namespace, {"type": "web_search"}],
        "reasoning": {"summary": "auto"},
    }


@pytest.mark.rapid_mlx
def test_warm_pins_what_the_responses_route_renders(start_server, tmp_path):
    server, log = start_server(), tmp_path / "requests.jsonl"
    question = "user", generate_filler(Random(3), 300)
    requests = create_request(question), create_request(question, ("assistant", "No"), question)
    log.write_text("\n".join(map(json.dumps, requests)))
    for _ in range(2):
        result = run_command(server.home, "warm", log)
        assert result.returncode == 0, result.stderr
    body = create_request(("user", "Another task")) | {"max_output_tokens": 1}
    prompt_tokens, cached_tokens = extract_usage(server.post_json(body, "/v1/responses"))
    assert 600 < prompt_tokens < cached_tokens + 32
    assert fetch_report(server)["totals"]["cold_turns"] == 0
