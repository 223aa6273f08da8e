"""The time to match a follow-up to its conversation, among few and many long conversations."""

import itertools
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import snapshot_download
from mlx_lm.server import CompletionRequest, ResponseGenerator
from mlx_lm.tokenizer_utils import load as load_tokenizer

from qmlx_plugins.check.script import TOOLS
from qmlx_plugins.engine.turns import TurnTracker
from qmlx_plugins.plugins.runtime import Runtime
from qmlx_plugins.types import Request
from tests.support import model_factory
from tests.support.helpers import ScriptedChat

ROUNDS = 16
LENGTHS = pytest.mark.parametrize("message_count", [400, 2000])


def generate_requests(seed, message_count):
    """Yield growing histories from `message_count` messages, with new strings as if just parsed."""
    chat = ScriptedChat(None, 300)
    chat.random.seed(seed + 1)
    while True:
        chat.add_user_message()
        if len(chat.messages) >= message_count:
            yield [
                message | {"content": message["content"].encode().decode()}
                for message in chat.messages
            ]
        chat.messages.append({"role": "assistant", "content": chat.generate_text(24)})


@pytest.mark.benchmark(group="linking")
@pytest.mark.parametrize("change", ["none", "system prompt", "first message"])
@pytest.mark.parametrize("conversation_count", [1, 32])
@LENGTHS
def test_ours(benchmark, report, tmp_path, message_count, conversation_count, change):
    """Times parsing and linking. Only the linking is on the generation thread."""
    (config := tmp_path / "qmlx.toml").write_text("[store]")
    turns, seconds, latest = TurnTracker(Runtime(config).plugins), [], {}
    chats = itertools.cycle(
        enumerate([generate_requests(seed, message_count) for seed in range(conversation_count)])
    )

    def create_arguments():
        number, chat = next(chats)
        history = next(chat)
        if change != "none":
            index = 1 if change == "first message" else 0
            history[index]["content"] += f"\nturn: {len(history)}"
        return (number, Request(history, TOOLS)), {}

    def link_turn(number, request):
        turn, started_at = turns.begin_turn(request), time.perf_counter()
        turns.link_previous_turn(turn)
        seconds.append(time.perf_counter() - started_at)
        assert turn.previous is latest.get(number)
        latest[number] = turn

    for _ in range(conversation_count):
        link_turn(*create_arguments()[0])
    benchmark.pedantic(link_turn, setup=create_arguments, rounds=ROUNDS)
    report(linking_ms=1000 * sorted(seconds[conversation_count:])[ROUNDS // 2])


@pytest.mark.benchmark(group="linking")
@LENGTHS
def test_stock(benchmark, message_count):
    """Stock links nothing, but tokenizes the whole history at each turn."""
    directory = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*.json")
    template = {"chat_template": model_factory.load_real_templates()["qwen3_5_think"]}
    tokenizer = load_tokenizer(Path(directory), template)
    flags = SimpleNamespace(chat_template_args={})
    host = SimpleNamespace(model_provider=SimpleNamespace(cli_args=flags, processor=None))
    options, chat = SimpleNamespace(chat_template_kwargs=None), generate_requests(0, message_count)

    def create_arguments():
        return (
            host,
            tokenizer,
            CompletionRequest("chat", "", next(chat), TOOLS, None),
            options,
        ), {}

    benchmark.pedantic(ResponseGenerator._tokenize, setup=create_arguments, rounds=ROUNDS)
