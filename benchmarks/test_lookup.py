"""Costs that could grow with the history or with the store."""

import copy
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import snapshot_download
from mlx_lm.models.cache import LRUPromptCache
from mlx_lm.server import CompletionRequest, ResponseGenerator
from mlx_lm.tokenizer_utils import load as load_tokenizer

from benchmarks import cache_shape_model
from qmlx_plugins.check import script
from qmlx_plugins.hosts.mlx_lm.tokenizer_proxy import TokenizerProxy
from qmlx_plugins.store.disk import WriteRequest
from qmlx_plugins.support.tokens import to_token_array
from qmlx_plugins.types import Request
from tests.support import model_factory
from tests.support.harness import EngineHarness, concatenate_tokens, generate_tokens
from tests.support.helpers import ScriptedChat


@pytest.fixture(scope="module")
def tokenizer():
    """A trained vocabulary with Qwen3.5's template."""
    directory = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*.json")
    return load_tokenizer(
        Path(directory), {"chat_template": model_factory.load_real_templates()["qwen3_5_think"]}
    )


@pytest.mark.benchmark(group="tokenise, plan and look up at 128,000 tokens")
@pytest.mark.parametrize("name", ["stock", "ours"])
@pytest.mark.parametrize("message_count", [6, 400])
def test_a_follow_up(benchmark, report, tokenizer, tmp_path, name, message_count):
    flags = SimpleNamespace(chat_template_args={})
    host = SimpleNamespace(model_provider=SimpleNamespace(cli_args=flags, processor=None))
    options = SimpleNamespace(chat_template_kwargs=None)
    harness = EngineHarness(
        cache_shape_model.load_in_process(layers=4),
        tmp_path,
        'restore = false\nmemory_limit = "4GB"',
    )
    tokenizer_proxy = TokenizerProxy(tokenizer)
    stock_cache = LRUPromptCache()
    chat = ScriptedChat(None, 2000)
    pending_lookups = []

    def extend_history(tokens=24):
        chat.messages.append({"role": "assistant", "content": chat.generate_text(24)})
        return copy.deepcopy(chat.add_user_message(tokens))

    def look_up_prompt(history):
        request = CompletionRequest("chat", "", history, script.TOOLS, None)
        if name == "stock":
            prompt = ResponseGenerator._tokenize(host, tokenizer, request, options)[0]
            pending_lookups.append((prompt, stock_cache.fetch_nearest_cache("model", prompt)))
        else:
            turn = harness.engine.turns.begin_turn(Request(history, script.TOOLS))
            ResponseGenerator._tokenize(host, tokenizer_proxy, request, options)
            pending_lookups.append(
                harness.engine.start_run(
                    turn, tokenizer_proxy.rendering.encoded.tokens, tokenizer_proxy.rendering
                )
            )

    def prepare_next_turn():
        """Finish the previous turn, outside the timed section."""
        first, second = pending_lookups.pop()
        if name == "stock":
            stock_cache.insert_cache("model", first[:-8], [])
        else:
            harness.finish_run(first, second)
            del second
            harness.drain_writes()
        return (extend_history(),), {}

    chat.add_user_message()
    for _ in range(message_count // 2):
        history = extend_history(252_000 // message_count - 36)
    look_up_prompt(history)
    benchmark.pedantic(look_up_prompt, setup=prepare_next_turn, rounds=15)
    report(tokens=len(pending_lookups[0][0] if name == "stock" else pending_lookups[0][0].tokens))


@pytest.fixture(scope="module", params=[10, 10_000])
def populated_store(request, tmp_path_factory):
    """A store with ten checkpoints to a conversation, all behind one system prompt."""
    harness = EngineHarness(
        cache_shape_model.load_in_process(layers=4), tmp_path_factory.mktemp("store")
    )
    model_id, description = harness.model.namespaces[0].model_id, bytes(1500)
    with harness.disk.lock_for_write():
        for number in range(request.param // 10):
            tokens = concatenate_tokens(generate_tokens(0, 1000), generate_tokens(1 + number, 6000))
            # Only the file headers matter here, so write no payload.
            for end in range(1600, 7001, 600):
                write_request = WriteRequest(
                    model_id, to_token_array(tokens[:end]), "history", True, 1e9, 0, 0
                )
                write_request.kv, write_request.state = [(0, end, [])], (description, [])
                assert harness.disk.write_checkpoint(write_request)
    assert len(harness.list_files("state")) == request.param
    return harness, tokens


@pytest.mark.benchmark(group="start-up")
def test_start(benchmark, populated_store):
    harness, _ = populated_store
    benchmark.pedantic(harness.start_engine, rounds=5)


@pytest.mark.benchmark(group="lookup")
def test_lookup(benchmark, populated_store):
    harness, tokens = populated_store
    assert (
        benchmark(harness.store.find_hit, harness.model.namespaces[0], tokens, len(tokens)).position
        == 7000
    )
