"""A restore is exact, and the comparison detects an incorrect one."""

from importlib.metadata import version
from random import Random

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step, maybe_quantize_kv_cache
from mlx_lm.models.cache import ArraysCache, KVCache

from benchmarks import cache_shape_model
from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.hosts.common.model import Quantization
from qmlx_plugins.store.layers import CacheLayout, UnsupportedCacheError, flatten_layers
from qmlx_plugins.types import NEAR
from tests.support import model_factory
from tests.support.harness import (
    EngineHarness,
    concatenate_tokens,
    generate_tokens,
    load_test_model,
)


def serialize_caches(caches):
    """Return every integer attribute and array byte that affects later tokens."""
    layers = []
    for layer in flatten_layers(caches):
        if isinstance(layer, ArraysCache):
            arrays = layer.cache
        elif isinstance(layer.keys, mx.array):
            arrays = [layer.keys, layer.values]
        else:
            arrays = [*layer.keys, *layer.values]
        if type(layer).__name__ in ("KVCache", "QuantizedKVCache"):
            arrays = [array[:, :, : layer.offset] for array in arrays]
        numbers = {name: value for name, value in vars(layer).items() if isinstance(value, int)}
        array_bytes = [
            (array.shape, array.dtype, bytes(memoryview(mx.contiguous(array)))) for array in arrays
        ]
        layers.append((type(layer), numbers, array_bytes))
    return layers


CASES = [
    (family, dtype, None) for family in model_factory.FAMILIES for dtype in ("float32", "bfloat16")
]
CASES += [
    ("qwen3_5", "bfloat16", Quantization(0, 32, 4)),
    ("llama", "float32", Quantization(100, 64, 8)),
]


@pytest.mark.parametrize(("family", "dtype", "quantization"), CASES)
def test_a_restore_is_bit_identical(family, dtype, quantization, tmp_path):
    if family == "llama4" and version("mlx-lm").startswith("0.31"):
        pytest.skip("this mlx-lm cannot prefill a chunked cache in several steps")
    harness = EngineHarness(
        load_test_model(
            model_factory.build_family_model(family, tmp_path / "model", dtype),
            quantization,
            step=90,
        ),
        tmp_path,
    )
    tokens = generate_tokens(0, 200)
    for length in (120, 200):  # the second run writes only its new tokens
        run, caches = harness.begin_run(tokens[:length])
        harness.prefill_run(run, caches)
        saved = serialize_caches(caches)
        harness.finish_run(run, caches)
        harness.drain_writes()
    for tier in ("memory", "disk"):
        run, caches = harness.begin_run(tokens)
        assert (run.cached_tokens, run.turn.tier) == (199, tier)
        assert serialize_caches(caches) == saved
        harness.finish_run(run, caches)
        harness.restart_engine()


def zero_some_kv(caches):
    caches[-1].keys[:, :, 100:140] = 0
    caches[-1].values[:, :, 100:140] = 0


def shift_offset(caches):
    caches[-1].offset -= 1


def scale_state(caches):
    caches[0].cache[1] = caches[0].cache[1] * 0.9


@pytest.mark.parametrize("damage", [zero_some_kv, shift_offset, scale_state])
def test_the_comparison_detects_an_incorrect_restore(harness, damage):
    tokens = generate_tokens(0, 300)
    harness.run_verified_prompt(tokens)
    run, caches = harness.begin_run(tokens)
    assert run.cached_tokens == 299
    damage(caches)
    assert (
        np.abs(
            harness.compute_logprobs(caches, tokens) - harness.compute_cold_logprobs(tokens)
        ).max()
        > 1e-3
    )


@pytest.mark.parametrize("family", ["qwen3_5", "sliding"])
def test_a_state_is_restored_only_at_its_own_position(family, tmp_path):
    harness = EngineHarness(
        load_test_model(model_factory.build_family_model(family, tmp_path / "model")), tmp_path
    )
    tokens = generate_tokens(0, 300)
    harness.run_verified_prompt(tokens)

    def run_branch(position, seed):
        branch = concatenate_tokens(tokens[:position], generate_tokens(seed, 20))
        return harness.run_verified_prompt(branch)

    assert run_branch(290, 1) == 0
    assert 290 - NEAR <= run_branch(290, 2) <= 290  # the fork shares a nearby checkpoint
    assert [run_branch(150, seed) for seed in (3, 4)] == [0, 150]  # this fork has its own


def test_a_model_without_state_resumes_at_any_position(tmp_path):
    harness = EngineHarness(
        load_test_model(model_factory.build_family_model("llama", tmp_path / "model")), tmp_path
    )
    tokens = generate_tokens(0, 300)
    harness.run_verified_prompt(tokens)
    assert (
        harness.run_verified_prompt(concatenate_tokens(tokens[:211], generate_tokens(1, 20))) == 211
    )
    harness.restart_engine()
    assert harness.run_verified_prompt(tokens[:58]) == 57


def test_quantized_kv_is_not_restored_below_its_start(tmp_path):
    harness = EngineHarness(
        load_test_model(
            model_factory.build_family_model("llama", tmp_path / "model"),
            Quantization(100, 64, 4),
            64,
        ),
        tmp_path,
    )
    tokens = generate_tokens(0, 300)
    harness.run_verified_prompt(tokens)
    assert harness.run_verified_prompt(tokens[:80]) == 0
    assert harness.run_verified_prompt(tokens[:90]) == 79


@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
@pytest.mark.parametrize("start", [0, 50, 64])
def test_kv_is_quantized_at_the_same_position_as_in_a_cold_run(family, start, tmp_path):
    """Prompts end on both sides of `start` and of the first chunk's end, in a random order."""
    directory = tmp_path / "model"
    is_hybrid = family == "qwen3_5"  # with four layers, so that attention feeds later ones
    directory = (
        model_factory.build_quick_model(directory, model_factory.create_alternating_config(4))
        if is_hybrid
        else model_factory.build_family_model(family, directory)
    )
    harness = EngineHarness(
        load_test_model(directory, Quantization(start, 32, 4), step=64), tmp_path
    )
    settings = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": start}
    random, tokens, warm_count = Random(start), generate_tokens(0, 100), 0
    lengths = [20, 48, 50, 51, 52, 63, 64, 65, 66, 90]
    for length in random.sample(lengths, len(lengths)) + lengths:
        prompt = tokens[:length]
        run, caches = harness.begin_run(prompt)
        harness.prefill_run(run, caches)
        harness.model.end_prefill(caches)
        logprobs = harness.compute_logprobs(caches, prompt)
        harness.module(mx.array([[int(tokens[length])]]), cache=caches)
        maybe_quantize_kv_cache(caches, start, 32, 4)
        run.record_token(int(tokens[length]))
        run.finish(RunOutcome.COMPLETED)
        harness.engine.turns.end_turn(run.turn, "finished")
        harness.restart_engine() if random.random() < 0.3 else harness.drain_writes()
        steps = generate_step(mx.array(prompt), harness.module, prefill_step_size=64, **settings)
        assert np.abs(logprobs - np.array(next(steps)[1])).max() < 1e-3
        warm_count += run.cached_tokens > 0
    assert warm_count >= len(lengths)


def test_concurrent_runs_with_a_common_prefix_do_not_modify_each_other(harness):
    shared = generate_tokens(0, 300)
    harness.run_verified_prompt(shared)
    prompts = [concatenate_tokens(shared, generate_tokens(seed, 80)) for seed in (1, 2, 3)]
    running = [harness.begin_run(prompt) for prompt in prompts]
    assert [run.cached_tokens for run, _ in running] == [299] * 3
    for run, caches in running:
        harness.prefill_run(run, caches, 340)
    for prompt, (run, caches) in zip(prompts, running, strict=True):
        assert (
            np.abs(harness.finish_run(run, caches) - harness.compute_cold_logprobs(prompt)).max()
            < 1e-3
        )
    assert [harness.run_verified_prompt(prompt) for prompt in prompts] == [379] * 3


def test_an_unknown_cache_class_is_rejected():
    class Custom(KVCache):
        pass

    with pytest.raises(UnsupportedCacheError, match="Custom"):
        CacheLayout([Custom()], [Custom()], 0)


def test_a_growing_conversation_has_one_copy_of_its_kv(tmp_path):
    harness = EngineHarness(
        load_test_model(model_factory.build_family_model("llama", tmp_path / "model"), step=1024),
        tmp_path,
    )
    tokens = generate_tokens(0, 3100)
    mx.clear_cache()
    before = mx.get_active_memory()
    for length in range(3000, 3100, 10):
        harness.run_prompt(tokens[:length])
    kv_bytes = len(tokens) * harness.model.namespaces[0].layout.token_bytes
    assert kv_bytes * 0.95 < mx.get_active_memory() - before < kv_bytes * 1.15


def test_a_large_state_is_not_written_for_a_short_prompt(tmp_path):
    harness = EngineHarness(cache_shape_model.load_in_process(layers=4), tmp_path)
    prompts = [generate_tokens(0, length) for length in (50, 50, 300, 300)]
    assert [harness.run_prompt(prompt)[0] for prompt in prompts] == [0, 0, 0, 299]
    harness.restart_engine()
    assert [harness.run_prompt(generate_tokens(0, length))[0] for length in (300, 500)] == [0, 299]
    harness.restart_engine()
    assert harness.run_prompt(generate_tokens(0, 500))[0] == 499
