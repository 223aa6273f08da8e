"""A nearly full KV buffer grows while the server is idle, and no turn waits for the copy."""

import pytest

from qmlx_plugins.hosts.common.model import Quantization
from qmlx_plugins.store import layers
from tests.support import model_factory
from tests.support.harness import EngineHarness, generate_tokens, load_test_model

TOKENS = generate_tokens(0, 900)


@pytest.fixture(autouse=True)
def _lower_growth_threshold(monkeypatch):
    monkeypatch.setattr(layers, "GROWTH_DIVISOR", 2)
    monkeypatch.setattr(layers, "HEADROOM_TOKENS", 8)


def get_kv_capacities(harness):
    (tree,) = harness.store.memory.get_active_trees()
    return {array.shape[2] for array in tree.trunk.kv.arrays}


@pytest.mark.parametrize("quantization", [None, Quantization(0, 32, 4)])
def test_the_next_turn_fits_the_buffer(quantization, tmp_path):
    harness = EngineHarness(
        load_test_model(
            model_factory.build_family_model("llama", tmp_path / "model"), quantization
        ),
        tmp_path,
    )
    harness.run_prompt(TOKENS[:500], continued=True)
    (initial_capacity,) = get_kv_capacities(harness)
    harness.engine.run_idle_work(lambda: False)
    (grown_capacity,) = get_kv_capacities(harness)
    assert initial_capacity < 600 < grown_capacity < 2 * 500
    assert harness.run_verified_prompt(TOKENS[:600], continued=True) >= 499
    assert get_kv_capacities(harness) == {grown_capacity}


def test_a_request_can_interrupt_growth_between_two_layers(tmp_path):
    harness = EngineHarness(
        load_test_model(model_factory.build_family_model("llama", tmp_path / "model")), tmp_path
    )
    harness.run_prompt(TOKENS[:500], continued=True)
    harness.engine.run_idle_work(lambda: len(get_kv_capacities(harness)) > 1)
    assert len(get_kv_capacities(harness)) == 2
    assert harness.run_verified_prompt(TOKENS[:600], continued=True) >= 499


def test_the_buffer_does_not_grow_beyond_a_memory_limit(tmp_path):
    harness = EngineHarness(
        load_test_model(model_factory.build_family_model("llama", tmp_path / "model")), tmp_path
    )
    harness.run_prompt(TOKENS[:500], continued=True)
    initial_capacities, harness.engine.memory_cap = (
        get_kv_capacities(harness),
        harness.store.memory.nbytes,
    )
    harness.engine.run_idle_work(lambda: False)
    assert get_kv_capacities(harness) == initial_capacities
