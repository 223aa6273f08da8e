"""Gemma 4, whose sliding windows are mlx-vlm's cache classes in both of Rapid-MLX's lanes."""

import json
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from qmlx_plugins.check.tokenizer import CONTEXT_LENGTH, write_tokenizer
from tests.support import fuzz
from tests.support.helpers import MAX_DRIFT, ScriptedChat, assert_matches_cold, wait_until
from tests.support.recording_server import get_status
from tests.support.servers import Server, build_patched_command
from tests.support.vision import SERVE_COMMAND

pytestmark = pytest.mark.rapid_mlx
TEXT_CONFIG = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "global_head_dim": 32,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": CONTEXT_LENGTH,
}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    from mlx_vlm.models import gemma4_unified

    directory = tmp_path_factory.mktemp("gemma")
    config = {
        "model_type": "gemma4_unified",
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "text_config": TEXT_CONFIG | {"vocab_size": write_tokenizer(directory).get_vocab_size()},
        "vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32},
        "audio_config": None,
    }
    mx.random.seed(0)
    model = gemma4_unified.Model(gemma4_unified.ModelConfig.from_dict(config))
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(directory / "model.safetensors"), weights, {"format": "mlx"})
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.fixture(scope="module")
def cold_server(gemma):
    with Server([*SERVE_COMMAND, "--text-only", "--disable-prefix-cache"], gemma) as server:
        yield server


@pytest.mark.parametrize("flags", [[], ["--text-only"]], ids=["vision", "text"])
def test_warm_equals_cold(flags, gemma, cold_server, tmp_path, config_file):
    config_file.write_text('[store]\ndir = "store"\n')
    with Server(
        build_patched_command([*SERVE_COMMAND, *flags], config_file), gemma, home=tmp_path / "home"
    ) as server:
        assert ("MLLM Scheduler started" in server.log) == (not flags)
        chats = [ScriptedChat(server, system=size, seed=size) for size in (100, 150, 300)]
        prompts = [chat.add_user_message() for chat in chats]
        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(server.complete_chat, prompts))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert reply.measure_drift(cold_server.complete_chat(prompt)) < MAX_DRIFT
        for restart in (False, True):
            if restart:
                server.restart()
            for chat in chats:
                chat.messages.append({"role": "assistant", "content": chat.generate_text(10)})
                assert (
                    assert_matches_cold(
                        server, cold_server, chat.add_user_message()
                    ).prefilled_tokens
                    <= 64
                )
        assert "left to" not in server.log


def test_invalid_image_fails_no_other_request_in_its_batch(gemma, cold_server, tmp_path):
    missing = fuzz.build_image_messages((64, 64))
    missing[0]["content"][0]["image_url"]["url"] = str(tmp_path / "missing.png")
    with (
        Server(build_patched_command(SERVE_COMMAND), gemma) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        for seed, invalid_messages in enumerate([missing, fuzz.build_image_messages((1, 1))]):
            first = pool.submit(
                server.stream_chat,
                ScriptedChat(server, 4000, seed).add_user_message(),
                max_tokens=200,
            )
            wait_until(lambda: get_status(server)["running"])
            prompts = [ScriptedChat(server, size, seed).add_user_message() for size in (50, 90)]
            before = pool.submit(server.complete_chat, prompts[0])
            rejected = pool.submit(
                fuzz.send_case,
                server,
                fuzz.create_case(fuzz.CHAT, server.model_name, {"messages": invalid_messages}),
            )
            after = pool.submit(server.complete_chat, prompts[1])
            assert first.result().finish_reason
            assert rejected.result().status == 400
            for prompt, future in zip(prompts, (before, after), strict=True):
                assert future.result().measure_drift(cold_server.complete_chat(prompt)) < MAX_DRIFT
