"""Rapid-MLX's text lane serves `json_schema` requests from the store."""

import json
from contextlib import closing

import numpy as np
import pytest

from qmlx_plugins.web.bypasses import HOOK_DISABLED
from tests.support.commands import fetch_report, run_command
from tests.support.guided import CPU_MASK, OPTIONS, SCHEMA, request_json
from tests.support.helpers import MAX_DRIFT, ScriptedChat, wait_until

pytestmark = pytest.mark.rapid_mlx

# While the file "pause" exists, this blocks the generation thread after a prefill chunk.
PREFILL_PAUSE = """
import pathlib, time
from qmlx_plugins.engine.run import Run

record_chunk, directory = Run.record_chunk, pathlib.Path(__file__).parent

def record_chunk_and_pause(run, position):
    record_chunk(run, position)
    while (directory / "pause").exists():
        (directory / "paused").touch()
        time.sleep(0.01)

Run.record_chunk = record_chunk_and_pause
"""
CONFIG = '[hooks]\npaths = ["cpu_mask.py"]\n'


def test_json_schema_requests_are_restored_correctly(start_server, tmp_path, config_file):
    (tmp_path / "cpu_mask.py").write_text(CPU_MASK)
    server = start_server(config=CONFIG)
    chat, turns = ScriptedChat(server, system=500), []
    for index in range(3):
        messages = list(chat.add_user_message(100))
        reply, logprobs = request_json(server, messages, tmp_path, stream=index % 2 == 1)
        assert json.loads(reply.text) in SCHEMA["enum"]
        assert reply.cached_tokens >= (turns[-1][1].prompt_tokens - 16 if turns else 0)
        chat.messages.append({"role": "assistant", "content": reply.text})
        turns.append((messages, reply, logprobs))
    status = fetch_report(server)
    assert status["turns"][0]["tier"] == "memory"
    assert status["bypasses"] == []

    # Without a hook that plans checkpoints, the host's own loop prefills the whole prompt.
    config_file.write_text(f'{CONFIG}disabled = ["hybrid_cache"]\n[store]\ndir = "store"\n')
    wait_until(lambda: fetch_report(server)["state"]["name"] == "Not caching")
    for messages, warm, logprobs in turns[1:]:
        cold, expected = request_json(server, messages, tmp_path, stream=False)
        assert (cold.cached_tokens, cold.text) == (0, warm.text)
        assert np.abs(logprobs - expected).max() < MAX_DRIFT
    assert np.abs(turns[1][2][0] - turns[2][2][0]).max() > 10 * MAX_DRIFT
    assert fetch_report(server, "why")["bypasses"] == [{"reason": HOOK_DISABLED, "count": 2}]
    for name in ("status", "why"):
        assert f"2 requests: {HOOK_DISABLED}" in run_command(server.home, name).stdout


def test_disconnect_stops_a_json_schema_prefill_and_retains_its_progress(start_server, tmp_path):
    (tmp_path / "cpu_mask.py").write_text(CPU_MASK + PREFILL_PAUSE)
    server = start_server("--prefill-step-size", 128, config=CONFIG)
    for stream in (False, True):
        server.post_json({}, "/v1/cache/clear")
        messages = ScriptedChat(server, system=20).add_user_message(600)
        body = server.build_body(messages, **OPTIONS, stream=stream, stream_options=None)
        (tmp_path / "pause").touch()
        with closing(server.send_request(body)):
            wait_until((tmp_path / "paused").exists)
        wait_until(
            lambda: (
                [turn["outcome"] for turn in fetch_report(server)["turns"][:1]] == ["interrupted"]
            )
        )
        (tmp_path / "pause").unlink()

        warm, logprobs = request_json(server, messages, tmp_path, stream=False)
        (tmp_path / "paused").unlink()
        assert 0 < warm.cached_tokens < warm.prompt_tokens // 2
        server.post_json({}, "/v1/cache/clear")
        cold, expected = request_json(server, messages, tmp_path, stream=False)
        assert (cold.cached_tokens, cold.text) == (0, warm.text)
        assert np.abs(logprobs - expected).max() < MAX_DRIFT
    assert "Traceback" not in server.log
