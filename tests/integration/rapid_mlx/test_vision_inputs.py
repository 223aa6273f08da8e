"""Compares images, positions and chunked prefill with the host's preprocessing and one pass."""

from random import Random

import mlx.core as mx
import numpy as np
import pytest

from qmlx_plugins.check.model import build_model
from qmlx_plugins.hosts.common.model import ModelOrigin
from tests.support.helpers import MAX_DRIFT
from tests.support.vision import create_screenshot

pytestmark = pytest.mark.rapid_mlx
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture(scope="module")
def create_lane(tmp_path_factory):
    from mlx_vlm import load
    from rapid_mlx.mllm_scheduler import MLLMScheduler, MLLMSchedulerConfig

    from qmlx_plugins.hosts.rapid_mlx.vision.lane import VisionLane
    from qmlx_plugins.hosts.rapid_mlx.vision.model import VisionModel

    directory = build_model(tmp_path_factory.mktemp("dense"), vision=True)
    loaded = load(str(directory))

    def start(**flags):
        batch_sizes = dict.fromkeys(
            ("max_num_seqs", "prefill_batch_size", "completion_batch_size"), 1
        )
        config = MLLMSchedulerConfig(allow_arrays_cache=True, **batch_sizes, **flags)
        scheduler = MLLMScheduler(*loaded, config)
        return VisionLane(None, scheduler, VisionModel(scheduler, None, ModelOrigin(directory, {})))

    return start


def build_request(sizes, word_count=5):
    from rapid_mlx.mllm_batch_generator import MLLMBatchRequest

    images = [create_screenshot(seed, *size)["image_url"]["url"] for seed, size in enumerate(sizes)]
    text = " index" * word_count + "".join(f"{MARKER} value" for _ in sizes)
    return MLLMBatchRequest(0, "", text, images)


@pytest.mark.parametrize("seed", range(24))
def test_prompt_matches_the_host_or_is_rejected_by_both(create_lane, seed):
    from qmlx_plugins.hosts.rapid_mlx.vision.model import compute_position_ids

    random, budget = Random(seed), 120
    bounds = random.choice([{}, {}, {"vision_max_pixels": 30_000}, {"vision_min_pixels": 20_000}])
    lane = create_lane(vision_prefill_token_budget=budget, **bounds)
    sizes = [[random.randint(8, 500) for _ in "wh"] for _ in range(random.randint(1, 3))]
    request = build_request(sizes, random.choice([1, 10, 60]))
    lane.scheduler.batch_generator._preprocess_request(request)
    if request.input_ids.size > budget:
        with pytest.raises(ValueError, match="budget"):
            lane.get_prompt(request)
        return
    prompt, model = lane.get_prompt(request), lane.scheduler.model
    tokens = prompt.encoded.tokens
    ids = np.where(tokens < 0, model.config.image_token_id, tokens)
    assert [ids.tolist()] == request.input_ids.tolist()
    positioned_images = list(lane.model.images.iterate_images(tokens))
    pixels = np.concatenate(
        [lane.model.images.compute_pixels(image)[0] for _, image in positioned_images]
    )
    assert np.array_equal(pixels, request.pixel_values)
    expected_positions, shift = model.language_model.get_rope_index(
        request.input_ids, request.image_grid_thw
    )
    start = random.randrange(len(tokens))
    assert (
        compute_position_ids(positioned_images, start, len(tokens)).tolist()
        == expected_positions[:, 0, start:].tolist()
    )
    assert sum(image.position_shift for _, image in positioned_images) == shift.item()


def test_chunks_match_one_pass_only_with_the_position_shift(create_lane):
    lane, request = create_lane(), build_request([(224, 96), (96, 160)], 20)
    prompt, model, vlm = lane.get_prompt(request), lane.model, lane.scheduler.model
    tokens, next_token, chunk_tokens = prompt.encoded.tokens, mx.array([[5]]), 16

    def decode_after_chunks(shift=None):
        caches = model.create_caches()
        for start in range(0, len(tokens), chunk_tokens):
            model.prefill_range(caches, tokens, start, min(start + chunk_tokens, len(tokens)))
        if shift is not None:
            vlm.language_model._rope_deltas = mx.array([[shift]])
        return vlm.language_model(next_token, cache=caches).logits

    lane.scheduler.batch_generator._preprocess_request(request)
    single_pass_caches = model.create_caches()
    vlm(
        request.input_ids,
        request.pixel_values,
        cache=single_pass_caches,
        image_grid_thw=request.image_grid_thw,
    )
    expected = vlm.language_model(next_token, cache=single_pass_caches).logits
    assert mx.abs(decode_after_chunks() - expected).max() < MAX_DRIFT
    assert mx.abs(decode_after_chunks(shift=0) - expected).max() > 20 * MAX_DRIFT


def test_new_image_over_the_default_budget_does_not_resize_previous_images(create_lane):
    lane = create_lane()
    request = build_request([(1920, 1080)], 9000)
    short = lane.get_prompt(request).encoded.tokens
    request.images, request.prompt = request.images * 5, request.prompt + f"{MARKER} value" * 4
    request.request_id = "five images"  # the lane caches prompts by request id
    long = lane.get_prompt(request).encoded.tokens
    assert np.array_equal(long[: len(short)], short)
    assert np.count_nonzero(long < 0) == 5 * 60 * 34
