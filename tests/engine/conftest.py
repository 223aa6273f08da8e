"""A simulated agent over the real engine, with the idle delays set to zero."""

import re

import pytest
from transformers import AutoTokenizer

from qmlx_plugins.builtin.prefill_ahead.predictors import learned_transform, next_turn
from qmlx_plugins.engine.idle import idle_scheduler
from qmlx_plugins.store.layers import CacheLayout
from tests.support import model_factory
from tests.support.agent import SimulatedAgent
from tests.support.harness import EngineHarness, load_test_model


@pytest.fixture(autouse=True)
def _disable_idle_delays(monkeypatch):
    monkeypatch.setattr(idle_scheduler, "IDLE_DELAY_SECONDS", 0)
    monkeypatch.setattr(idle_scheduler, "SAVE_DELAY_SECONDS", 0)
    monkeypatch.setattr(next_turn, "SLOW_TOOL_SECONDS", 0)
    monkeypatch.setattr(learned_transform, "DELAY_SECONDS", 0)


@pytest.fixture(scope="module")
def loaded_model(tmp_path_factory):
    """A sliding-window model: it has state, and is fast on a CPU."""
    return load_test_model(
        model_factory.build_family_model("sliding", tmp_path_factory.mktemp("model")), step=2048
    )


@pytest.fixture
def agent(loaded_model, tmp_path, model):
    def create_agent(template=None, store="restore = false", config="", **client_options):
        tokenizer = AutoTokenizer.from_pretrained(model)
        if template:  # real tokenizers have a template's markers as added tokens
            tokenizer.chat_template = template
            markers = set(re.findall(r"<\|?[\w｜▁/|]+>|\[/?[A-Z_]+\]", template))  # noqa: RUF001
            tokenizer.add_special_tokens({"extra_special_tokens": sorted(markers)})
        return SimulatedAgent(
            EngineHarness(loaded_model, tmp_path, store, config), tokenizer, **client_options
        )

    return create_agent


@pytest.fixture
def heavy_state(monkeypatch):
    """Make the policy treat a state as 6,250 tokens of KV, as on Qwen3.5-122B."""
    monkeypatch.setattr(CacheLayout, "state_tokens", 6250)
