"""What a warm turn costs besides the model, at 131,072 tokens on the 122B shape. Needs 6 GB.

Set QMLX_RAPID_PYTHON to the Python of Rapid-MLX's environment to include it.
"""

import os
import sys
import time

import pytest

from benchmarks import cache_shape_model
from benchmarks.conftest import ManualTimer
from tests.support.helpers import ScriptedChat
from tests.support.servers import MLX_LM, RAPID_MLX, Server, build_patched_command

CONTEXT_TOKENS = 131_072
MESSAGE_COUNT = 400
ROUNDS = 12
PAUSE_SECONDS = 3
PARSERS = "--enable-auto-tool-choice --tool-call-parser qwen3_coder_xml --reasoning-parser qwen3"
HOSTS = {
    "mlx-lm": ([*MLX_LM, "--trust-remote-code"], sys.executable),
    "rapid-mlx": ([*RAPID_MLX, *PARSERS.split()], os.environ.get("QMLX_RAPID_PYTHON")),
}


@pytest.fixture(scope="module", params=HOSTS)
def chat(request, tmp_path_factory):
    command, python = HOSTS[request.param]
    if not python:
        pytest.skip("QMLX_RAPID_PYTHON is not set")
    config = tmp_path_factory.mktemp("config") / "qmlx.toml"
    # The store is full from the start, so that no turn is timed on pages that are new to it.
    config.write_text('[store]\nmemory_limit = "4.2GB"\nrestore = false')
    command = build_patched_command([*command, "--prefill-step-size", "32768"], config)
    model = cache_shape_model.build_model(tmp_path_factory.mktemp("shape"))
    env = {"RAPID_MLX_TRUST_REMOTE_CODE": "1"}
    with Server(command, model, python=python, env=env) as server:
        chat = ScriptedChat(server, system=2000)
        for role in ["user", "assistant"] * (MESSAGE_COUNT // 2):
            chat.messages.append(
                {"role": role, "content": chat.generate_text(CONTEXT_TOKENS // MESSAGE_COUNT)}
            )
        assert chat.ask_question(max_tokens=1).prompt_tokens > 0.97 * CONTEXT_TOKENS
        yield chat


@pytest.mark.parametrize("tokens", [24, 433])
@pytest.mark.benchmark(group="to the first token at 131,072 tokens", timer=ManualTimer.get_seconds)
def test_warm_turn(benchmark, chat, tokens):
    def run_turn():
        chat.messages[-1] = {"role": "assistant", "content": "index"}
        time.sleep(PAUSE_SECONDS)
        reply = chat.ask_question(tokens, max_tokens=1)
        assert reply.prefilled_tokens < tokens + 64
        ManualTimer.now += reply.ttft

    benchmark.pedantic(run_turn, rounds=ROUNDS, warmup_rounds=2)
