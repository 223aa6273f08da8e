"""A model distributed over two ranks, on loopback."""

import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import pytest

from tests.support import model_factory
from tests.support.helpers import (
    MAX_DRIFT,
    SLOW_DECODE_DROP_IN,
    ScriptedChat,
    assert_matches_cold,
    slow_down_replies,
    wait_until,
)
from tests.support.servers import MLX_LM, Server, ServerError, build_patched_command

pytestmark = pytest.mark.mlx_lm


class Cluster:
    """Rank 0 answers HTTP. Each rank has a store of its own, as on separate machines."""

    def __init__(self, directory, model, flags):
        self.directory, self.model, self.flags = directory, model, flags
        (directory / "slow_decode.py").write_text(SLOW_DECODE_DROP_IN)
        self.server = Server(self.build_command(0), model, env=self.build_environment(0))

    def build_command(self, rank):
        config = self.directory / f"rank{rank}.toml"
        config.write_text(f'hooks.paths = ["slow_decode.py"]\n[store]\ndir = "store{rank}"')
        return build_patched_command([*MLX_LM, *self.flags], config)

    def build_environment(self, rank):
        return {"MLX_HOSTFILE": str(self.directory / "hosts.json"), "MLX_RANK": str(rank)}

    def start(self):
        with ExitStack() as stack:
            sockets = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)
            ]
            hosts = [[f"127.0.0.1:{sock.getsockname()[1]}"] for sock in sockets]
        (self.directory / "hosts.json").write_text(json.dumps(hosts))
        program, *arguments = (
            argument.format(model=self.model, port=0) for argument in self.build_command(1)
        )
        with (self.directory / "worker.log").open("a") as log:
            self.worker = subprocess.Popen(
                [Path(sys.executable).with_name(program), *arguments],
                env=os.environ | self.build_environment(1) | {"HOME": str(self.directory)},
                stdout=log,
                stderr=log,
            )
        self.server.start()

    def stop(self, signal_number=signal.SIGTERM):
        self.server.stop(signal_number)
        self.worker.send_signal(signal_number)
        self.worker.wait(60)


class ModelClient:
    """Sends requests for `model` to a server that was started with another model."""

    def __init__(self, server, model):
        self.complete_chat = functools.partial(server.complete_chat, model=str(model))


def assert_a_shared_prefix_is_prefilled_once(server, cold):
    chat = ScriptedChat(server, system=400, seed=1)
    prompts = [
        [*chat.messages, {"role": "user", "content": chat.generate_text(24)}] for _ in range(3)
    ]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: server.complete_chat(prompt, tools=None), prompts))
    assert sum(reply.prefilled_tokens for reply in replies) < replies[0].prompt_tokens + 2 * 64
    assert replies[-1].measure_drift(cold.complete_chat(prompts[-1], tools=None)) < MAX_DRIFT


@pytest.mark.parametrize("flags", [[], ["--pipeline"]], ids=["tensor", "pipeline"])
@pytest.mark.long
def test_two_ranks_agree(flags, tmp_path, cold_server, request):
    if flags and version("mlx-lm").startswith("0.31"):
        pytest.skip("this mlx-lm has no pipeline for Qwen3.5")
    two_heads = {"num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_key_head_dim": 32}
    model = model_factory.build_quick_model(
        tmp_path / "model", model_factory.create_alternating_config(4 if flags else 2) | two_heads
    )
    index = dict.fromkeys(mx.load(str(model / "model.safetensors")), "model.safetensors")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    cluster, cold_server = Cluster(tmp_path, model, flags), ModelClient(cold_server, model)
    request.addfinalizer(lambda: cluster.stop(signal.SIGKILL))
    cluster.start()
    server = cluster.server
    chat = ScriptedChat(server, system=120)
    chat.ask_question(120)
    assert (
        assert_matches_cold(
            server, cold_server, chat.add_user_message(120), seed=1
        ).prefilled_tokens
        < 170
    )
    with slow_down_replies(tmp_path):
        server.stream_chat(chat.messages, disconnect_after=2)
        wait_until(lambda: " interrupted" in server.log)
    with pytest.raises(ServerError, match="top_k"):
        server.stream_chat(chat.messages, top_k=100_000, temperature=1)
    assert server.stream_chat(chat.messages, temperature=1, max_tokens=4).cached_tokens

    cluster.stop()
    cluster.start()
    restored_reply = assert_matches_cold(server, cold_server, chat.messages)
    assert restored_reply.prefilled_tokens <= 8
    assert "prefilled ahead from" not in server.log

    cluster.stop()
    files = sorted((tmp_path / "store1").rglob("*.kv"), key=lambda path: path.stat().st_mtime)
    for path in files[3:]:
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    cluster.start()
    assert (
        0
        < assert_matches_cold(server, cold_server, chat.messages).cached_tokens
        < restored_reply.cached_tokens
    )

    cluster.stop()
    shutil.rmtree(tmp_path / "store0")
    cluster.start()
    # Both ranks have prefilled the tools again, in the request that polls for readiness.
    assert assert_matches_cold(server, cold_server, chat.messages).cached_tokens < 128
    assert assert_matches_cold(server, cold_server, chat.messages).prefilled_tokens <= 8
    assert_a_shared_prefix_is_prefilled_once(server, cold_server)
    assert "ERROR" not in server.log + (tmp_path / "worker.log").read_text()
