"""Rapid-MLX's vision lane, stock and patched. Run it in an environment that has Rapid-MLX."""

import json

import pytest

from benchmarks.conftest import ManualTimer
from benchmarks.test_overhead import compare_servers, measure_decoding
from tests.support.helpers import ScriptedChat
from tests.support.model_factory import build_model
from tests.support.servers import Server, build_patched_command
from tests.support.vision import SERVE_COMMAND, add_image_message, create_screenshot

pytest.importorskip("rapid_mlx")
pytestmark = pytest.mark.benchmark(timer=ManualTimer.get_seconds)


@pytest.fixture(scope="module")
def server_pair(tmp_path_factory):
    model = build_model(tmp_path_factory.mktemp("model"), shape="heavy", vision=True, experts=True)
    with (
        Server(SERVE_COMMAND, model) as stock,
        Server(build_patched_command(SERVE_COMMAND), model) as patched,
    ):
        yield stock, patched


@pytest.fixture
def endless_server_pair(tmp_path):
    """This lane has no logit_bias, so the model gets an end token that it never generates."""
    model = build_model(tmp_path, shape="heavy", vision=True, experts=True)
    for name, change in (("config", {"eos_token_id": 0}), ("tokenizer_config", {"eos_token": "!"})):
        file = model / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with (
        Server(SERVE_COMMAND, model) as stock,
        Server(build_patched_command(SERVE_COMMAND), model) as patched,
    ):
        yield stock, patched


def test_decoding(benchmark, report, endless_server_pair):
    def measure_round(server, round_index):
        return measure_decoding(
            server, ScriptedChat(server, 300, seed=round_index).add_user_message(), max_tokens=120
        )

    compare_servers(benchmark, report, endless_server_pair, measure_round, rounds=9)


def test_one_more_screenshot(benchmark, report, server_pair):
    chats = {server: ScriptedChat(server, 2000) for server in server_pair}
    for chat in chats.values():
        chat.ask_question()

    def measure_round(server, round_index):
        add_image_message(chats[server], create_screenshot(round_index, 320, 224))
        return chats[server].request_reply().ttft

    compare_servers(benchmark, report, server_pair, measure_round, rounds=3)
