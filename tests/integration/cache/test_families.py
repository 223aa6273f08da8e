"""Each cache family, on mlx-lm's batched and unbatched paths, from memory and from disk."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version

import pytest

from tests.support import model_factory
from tests.support.helpers import ScriptedChat, assert_matches_cold
from tests.support.servers import MLX_LM, Server, build_patched_command

pytestmark = pytest.mark.mlx_lm
# tests/store/test_layers.py covers these without a server.
LONG_FAMILIES = ("qwen3_5_moe", "qwen3_next", "jamba", "mamba2", "llama", "llama4")
FAMILIES = [
    pytest.param(family, marks=[pytest.mark.long] if family in LONG_FAMILIES else [])
    for family in model_factory.FAMILIES
]


@pytest.fixture(scope="module")
def server(model):
    """A patched server. Like `cold_server`, it loads the model that a request names."""
    with Server(build_patched_command(MLX_LM), model) as server:
        yield server


@pytest.mark.parametrize("family", FAMILIES)
def test_warm_equals_cold(family, tmp_path, server, cold_server):
    if family == "llama4" and version("mlx-lm").startswith("0.31"):
        pytest.skip("this mlx-lm's own answer depends on where a chunked prefill is split")
    model = str(model_factory.build_family_model(family, tmp_path / "model"))
    log_offset = len(server.log)
    send_and_verify = partial(assert_matches_cold, server, cold_server, model=model)
    chat = ScriptedChat(server, system=150, model=model)
    chat.ask_question(100)
    for extra in ({}, {"seed": 1}):
        assert send_and_verify(chat.add_user_message(), **extra).prefilled_tokens <= 64
        chat.request_reply(**extra)
        chat.add_user_message()
        chat.call_tool(**extra)
        assert send_and_verify(chat.messages, **extra).prefilled_tokens <= 48
        chat.request_reply(**extra)
        chat.ask_question(**extra)

    others = [ScriptedChat(server, system=size, seed=size).add_user_message() for size in (60, 200)]
    prompts = [chat.add_user_message(), *others]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(partial(server.complete_chat, model=model), prompts))
    server.model = model  # so that each family is also loaded at startup
    server.restart()
    for prompt in prompts:
        assert send_and_verify(prompt).prefilled_tokens <= 8
    assert "Traceback" not in server.log[log_offset:]
