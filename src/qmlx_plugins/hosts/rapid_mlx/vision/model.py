"""A loaded mlx-vlm model, and its prefill of text and images in chunks."""

import dataclasses
import functools
import importlib.metadata
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from qmlx_plugins.engine.model import Ranks
from qmlx_plugins.hosts.common.batch_caches import BufferGrowthStep
from qmlx_plugins.hosts.common.model import LoadedModel, ModelOrigin
from qmlx_plugins.hosts.patching import patch_points
from qmlx_plugins.hosts.rapid_mlx.vision.images import QWEN, ImageRegistry, ScaledImage
from qmlx_plugins.store.layers import Caches, flatten_layers, get_layer_kind
from qmlx_plugins.support.tokens import Tokens

CHUNK_TOKENS = 2048  # the host's maximum
MAX_CACHED_FEATURES = 8  # images are prefilled again when a template rewrites a tool loop


class LanguageModelAdapter:
    """Gives an mlx-vlm model the interface of an mlx-lm model."""

    def __init__(self, vlm: Any, cache_owner: Any) -> None:
        self.parameters = vlm.parameters
        self.make_cache = functools.partial(make_prompt_cache, cache_owner)
        self._vlm, self._language = vlm, vlm.language_model
        self.shifts_positions = hasattr(self._language, "_rope_deltas")

    def __call__(self, ids: Any, cache: Caches, shift: int = 0, **inputs: Any) -> Any:
        """Run the model on `ids`, at the cache's offset plus `shift`, which persists for decoding.

        An M-RoPE model's top-level `__call__`, which the host uses, starts every chunk at position
        0, so this calls its language model.
        """
        if not self.shifts_positions:
            return self._vlm(ids, cache=cache, pixel_values=None)
        self._language._position_ids, self._language._rope_deltas = None, mx.array([[shift]])
        return self._language(ids, cache=cache, **inputs)


class VisionModel(LoadedModel):
    """A vision model. `text_model` is the text lane's model if that lane shares the weights.

    The store then restores into the text lane's cache classes, so both lanes share checkpoints.
    """

    def __init__(self, scheduler: Any, text_model: Any, origin: ModelOrigin) -> None:
        self._vlm, self._has_text_model = scheduler.model, text_model is not None
        self.language_adapter = LanguageModelAdapter(
            self._vlm, text_model or self._vlm.language_model
        )
        self.images = ImageRegistry(scheduler) if _is_qwen3_5(scheduler) else None
        encode = self.images and functools.partial(_encode_image, self._vlm, self.images)
        self._get_features: Any = encode and functools.lru_cache(MAX_CACHED_FEATURES)(encode)
        chunk_tokens = max(1, min(scheduler.config.prefill_step_size, CHUNK_TOKENS))
        super().__init__(
            self.language_adapter,
            _add_processor(origin, scheduler.processor),
            Ranks(),
            chunk_tokens,
        )
        for layer in flatten_layers(make_prompt_cache(self._vlm.language_model)):
            if get_layer_kind(layer) == "KVCache":
                type(layer).step = BufferGrowthStep(type(layer).step)
        if text_model is not None:  # until it is set, a restored prompt resumes at position 0
            text_model._native_rope_deltas = mx.zeros((1, 1), mx.int32)

    def can_prefill(self, tokens: Tokens) -> bool:
        return self.images.has_images(tokens) if self.images else super().can_prefill(tokens)

    def prefill_range(self, caches: Caches, tokens: Tokens, start: int, stop: int) -> None:
        self.compute_logits(caches, tokens, start, stop)
        mx.eval([layer.state for layer in caches])
        mx.clear_cache()

    def compute_logits(self, caches: Caches, tokens: Tokens, start: int, stop: int) -> Any:
        """Return the lazy logits of `tokens[start:stop]`, which cost nothing unless evaluated."""
        chunk = tokens[start:stop]
        positioned_images = list(self.images.iterate_images(tokens[:stop])) if self.images else []
        ids, inputs = mx.array(chunk.clip(0).astype(np.int32))[None], {}
        if chunk.min() < 0:
            inputs["inputs_embeds"] = self._embed_chunk(ids, positioned_images, start)
            inputs["position_ids"] = mx.array(compute_position_ids(positioned_images, start, stop))[
                :, None
            ]
        output = self.language_adapter(
            ids, caches, sum(image.position_shift for _, image in positioned_images), **inputs
        )
        return getattr(output, "logits", output)

    def convert_caches(self, caches: Caches) -> Caches:
        """Move the arrays into mlx-vlm's classes, which the lane decodes from with no copy."""
        if not self._has_text_model:
            return caches
        converted = make_prompt_cache(self._vlm.language_model)
        for source, target in zip(caches, converted, strict=True):
            for name in (
                ("cache",)
                if get_layer_kind(source) == "ArraysCache"
                else ("keys", "values", "offset")
            ):
                setattr(target, name, vars(source).pop(name))
        return list(converted)

    def _detect_padding_sensitivity(self) -> bool:
        """Only the text lane pads prompts, and it does not pass the padding to this model."""
        return self._has_text_model

    def _embed_chunk(
        self, ids: Any, positioned_images: list[tuple[int, ScaledImage]], start: int
    ) -> Any:
        embeddings = self._vlm.language_model.model.embed_tokens(ids)
        for image_start, image in positioned_images:
            first, end = (
                max(image_start, start),
                min(image_start + image.token_count, start + ids.size),
            )
            if first < end:
                features = self._get_features(image)[first - image_start : end - image_start]
                embeddings[0, first - start : end - start] = features.astype(embeddings.dtype)
        return embeddings


def _encode_image(vlm: Any, images: ImageRegistry, image: ScaledImage) -> Any:
    tower, (patches, grid) = vlm.vision_tower, images.compute_pixels(image)
    dtype = tower.patch_embed.proj.weight.dtype
    features, _ = tower(mx.array(patches).astype(dtype), mx.array(grid))
    if len(features) != image.token_count:
        raise ValueError(f"an image of {image.token_count} tokens has {len(features)} features")
    mx.eval(features)
    return features


def compute_position_ids(
    positioned_images: list[tuple[int, ScaledImage]], start: int, stop: int
) -> Any:
    """Return each token's time, row and column positions. They differ only inside an image."""
    position_ids = np.tile(np.arange(start, stop, dtype=np.int32), (3, 1))
    for image_start, image in positioned_images:
        index = np.arange(start - image_start, stop - image_start, dtype=np.int32)
        is_inside = (index >= 0) & (index < image.token_count)
        grid = np.stack([0 * index, *divmod(index, image.columns)])
        position_ids += (
            is_inside * (grid - index) + (index >= image.token_count) * image.position_shift
        )
    return position_ids


def _is_qwen3_5(scheduler: Any) -> bool:
    """Return whether images enter the model only as embeddings, as `compute_logits` assumes."""
    embed = getattr(scheduler.model, "get_input_embeddings", None)
    processor = getattr(scheduler.processor, "image_processor", None)
    return (
        getattr(embed, "__module__", "") == "mlx_vlm.models.qwen3_5.qwen3_5"
        and type(processor).__module__ == QWEN
        and not patch_points.find_mismatches(ImageRegistry)
    )


def _add_processor(origin: ModelOrigin, processor: Any) -> ModelOrigin:
    """The image processor's code and settings determine the pixels that the model reads."""
    paths = sorted(origin.directory.glob("*processor_config.json"))
    settings = [path.read_bytes().hex() for path in paths]
    legacy_settings = [importlib.metadata.version("mlx-vlm"), *settings]
    return dataclasses.replace(
        origin,
        config=origin.config | {"vision": settings},
        legacy_config=(origin.legacy_config or origin.config) | {"vision": legacy_settings},
        lane="vision",
        preprocessors=[getattr(processor, "image_processor", None)],
    )
