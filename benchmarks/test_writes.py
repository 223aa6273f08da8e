"""Bytes written to disk on the 122B shape, over a day of questions and in a quick tool loop.

The engine runs in this process, with 4 of the 48 layers. Sizes are multiplied back.
"""

from pathlib import Path

import pytest
from transformers import AutoTokenizer

from benchmarks import cache_shape_model
from qmlx_plugins.engine.idle import idle_scheduler
from qmlx_plugins.engine.model import Ranks
from qmlx_plugins.hosts.common.model import LoadedModel, ModelOrigin
from qmlx_plugins.store import writer
from tests.support.agent import SimulatedAgent
from tests.support.harness import EngineHarness

LAYERS, SCALE = 4, 12
PREAMBLE_TOKENS = 12_000


@pytest.fixture
def client(model, tmp_path, monkeypatch):
    monkeypatch.setattr(idle_scheduler, "IDLE_DELAY_SECONDS", 0)
    monkeypatch.setattr(idle_scheduler, "SAVE_DELAY_SECONDS", 0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    module = cache_shape_model.Model(cache_shape_model.ModelArgs(len(tokenizer), LAYERS))
    loaded = LoadedModel(module, ModelOrigin(Path("shape"), {}), Ranks(), step=2048)
    client = SimulatedAgent(
        EngineHarness((module, loaded), tmp_path, 'disk_limit = "20GB"'), tokenizer
    )
    client.messages[0]["content"] = client.generate_text(PREAMBLE_TOKENS)
    client.result_tokens = 300
    yield client
    client.harness.engine.clear_cache()


def simulate_long_idle(client):
    client.drain_idle_work()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "IDLE_SECONDS", 0)
        client.drain_idle_work()


def scale_to_gigabytes(nbytes):
    return nbytes * SCALE / 1e9


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.benchmark(group="a day of 100 questions")
def test_a_day(benchmark, report, client, steps):
    """Two conversations. Every fifth question is long, and minutes pass after each answer."""
    disk, lengths = client.harness.disk, []

    def ask_question():
        if len(lengths) == 50:
            del client.messages[1:]
        client.add_user_message(tokens=36 if len(lengths) % 5 else 400)
        for _ in range(steps):
            client.run_turn(call=True, idle=False)
        lengths.append(client.run_turn().prompt_tokens)
        simulate_long_idle(client)

    benchmark.pedantic(ask_question, rounds=100)
    full_save_bytes = sum(
        length * cache_shape_model.TOKEN_BYTES + cache_shape_model.STATE_BYTES for length in lengths
    )
    report(
        longest_tokens=max(lengths),
        written_gb=scale_to_gigabytes(disk.written_bytes),
        stored_gb=scale_to_gigabytes(disk.nbytes),
        whole_saves_gb=full_save_bytes / 1e9,
    )


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.benchmark(group="a conversation of about 13,000 tokens")
def test_a_short_conversation(benchmark, report, client, steps):
    """Six short questions after the preamble. Minutes pass after each answer."""
    disk, client.result_tokens = client.harness.disk, 24
    turns = []

    def ask_question():
        client.add_user_message(tokens=100)
        client.run_tool_loop(steps)
        turns.append(client.run_turn())
        simulate_long_idle(client)

    benchmark.pedantic(ask_question, rounds=6)
    report(
        longest_tokens=turns[-1].prompt_tokens,
        written_gb=scale_to_gigabytes(disk.written_bytes),
        states=len(client.harness.list_files("state")),
    )


@pytest.mark.parametrize("tokens", [100, 400, 3000])
@pytest.mark.benchmark(group="a quick tool loop, by the size of a result")
def test_a_tool_loop(benchmark, report, client, tokens):
    disk, client.result_tokens = client.harness.disk, tokens
    client.add_user_message()
    first_tokens = client.run_turn(call=True, idle=False).prompt_tokens
    initial_bytes, lengths = disk.written_bytes, []

    def run_tool_step():
        lengths.append(client.run_turn(call=True, idle=False).prompt_tokens)

    benchmark.pedantic(run_tool_step, rounds=24_000 // max(400, tokens))
    report(
        steps=len(lengths),
        written_gb=scale_to_gigabytes(disk.written_bytes - initial_bytes),
        new_kv_gb=(lengths[-1] - first_tokens) * cache_shape_model.TOKEN_BYTES / 1e9,
    )
