"""The images of a Qwen3.5 prompt: their size in tokens, their cache keys, and their pixels.

Every token of an image has the same negative id, a hash of its content and size. Pixels are
computed only for an image that must be prefilled.
"""

import base64
import functools
import io
import itertools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import xxhash
from rapid_mlx import mllm_batch_generator as host
from rapid_mlx.models import mllm

from qmlx_plugins.engine.tokenization import EncodedText, IncrementalEncoder
from qmlx_plugins.hosts.patching.patch_points import PatchPoint
from qmlx_plugins.support.tokens import Tokens

HOST = "rapid_mlx.mllm_batch_generator"
INPUTS = "rapid_mlx.models.mlx_vlm_vendored.inputs"
QWEN = "mlx_vlm.models.qwen3_vl.processing_qwen3_vl"
MAX_CACHED_SIZES = 4096
MIN_SIDE = 3  # pixels; the host rejects a smaller image
DEFAULT_BUDGET = 8192
MAX_BUDGET_DIVISOR = 4  # over the budget, each image still gets enough for a full-HD screenshot


@dataclass(frozen=True, eq=False)
class SourceImage:
    """An image as the client sent it."""

    content: str | bytes  # a data URL, or a file's bytes
    digest: bytes

    @classmethod
    def from_source(cls, source: Any) -> "SourceImage":
        if isinstance(source, str) and source.startswith("data:image/"):
            if len(source) > mllm.MAX_BASE64_IMAGE_LENGTH:
                raise ValueError("the image is too large")
            return cls(source, xxhash.xxh3_128_digest(source.encode()))
        content = Path(mllm.process_image_input(source)).read_bytes()
        return cls(content, xxhash.xxh3_128_digest(content))

    def decode(self) -> Any:
        from rapid_mlx.models.mlx_vlm_vendored.inputs import load_image

        data = self.content
        data = base64.b64decode(data.partition(",")[2]) if isinstance(data, str) else data
        return load_image(io.BytesIO(data))


@dataclass(frozen=True, eq=False)
class ScaledImage:
    """An image, scaled to a grid of tokens."""

    source: SourceImage
    max_pixels: int
    rows: int
    columns: int

    @functools.cached_property
    def key(self) -> int:
        grid = f"{self.rows}x{self.columns}".encode()
        return -1 - (xxhash.xxh3_64_intdigest(self.source.digest + grid) >> 1)

    @property
    def token_count(self) -> int:
        return self.rows * self.columns

    @property
    def position_shift(self) -> int:
        """The offset to later tokens' positions. An image advances them by its longer side."""
        return max(self.rows, self.columns) - self.token_count


class ImageRegistry:
    """Scales images as the host does, and indexes those in use. Generation thread only."""

    REQUIRED_SYMBOLS = (
        PatchPoint(f"{HOST}:_temporary_vision_pixel_bounds", "processor, min_pixels, max_pixels"),
        PatchPoint(f"{HOST}:_vision_pixel_ceiling", "config, processor, token_budget, image_count"),
        PatchPoint(f"{HOST}:_vision_patch_unit", "config, processor"),
        PatchPoint(f"{INPUTS}:load_image", "image_source, ..."),
        PatchPoint(f"{QWEN}:Qwen3VLImageProcessor._resolved_size", "self, height, width, ..."),
        PatchPoint("rapid_mlx.models.mllm:process_image_input", "image"),
        PatchPoint("rapid_mlx.models.mllm:MAX_BASE64_IMAGE_LENGTH"),
    )

    def __init__(self, scheduler: Any) -> None:
        self._processor, self._flags = scheduler.processor, scheduler.config
        self._config = scheduler.model.config
        self._patch_side = host._vision_patch_unit(self._config, self._processor)
        self._sizes: dict[bytes, tuple[int, int]] = {}
        self._in_use: WeakValueDictionary[int, ScaledImage] = WeakValueDictionary()

    def create_encoder(
        self, text_encoder: IncrementalEncoder, prompt: str, sources: list[Any]
    ) -> "ImageEncoder":
        """Return an encoder for `sources`. Raise if the host would reject or ignore them."""
        tokens, config = text_encoder.encode(prompt).tokens, self._config
        marker_indices = np.flatnonzero(tokens == config.image_token_id)
        expected_indices = np.flatnonzero(tokens == config.vision_start_token_id) + 1
        has_valid_markers = (
            len(marker_indices) == len(sources) and np.isin(marker_indices, expected_indices).all()
        )
        if not has_valid_markers or config.video_token_id in tokens:
            raise ValueError("its image markers do not match its images")
        images = self._fit_to_budget(
            list(map(SourceImage.from_source, sources)), len(tokens) - len(marker_indices)
        )
        images = [self._in_use.setdefault(image.key, image) for image in images]
        return ImageEncoder(text_encoder, config.image_token_id, images)

    def has_images(self, tokens: Tokens) -> bool:
        return all(key in self._in_use for key in np.unique(tokens[tokens < 0]).tolist())

    def iterate_images(self, tokens: Tokens) -> Iterator[tuple[int, ScaledImage]]:
        """Yield the start position and the image of each image that begins in `tokens`."""
        for start in np.flatnonzero((tokens[1:] < 0) & (tokens[:-1] >= 0)) + 1:
            yield int(start), self._in_use[int(tokens[start])]

    def compute_pixels(self, image: ScaledImage) -> tuple[Any, Any]:
        """Return the patches and their grid, as the vision tower takes them."""
        with self._limit_pixels(image.max_pixels):
            inputs = self._processor.image_processor(images=[image.source.decode()])
        return inputs["pixel_values"], inputs["image_grid_thw"]

    def _fit_to_budget(self, sources: list[SourceImage], text_tokens: int) -> list[ScaledImage]:
        """Divide the token budget among `sources`, and like the host, shrink once more to fit."""
        budget, max_pixels = (
            self._flags.vision_prefill_token_budget,
            self._get_max_pixels(len(sources)),
        )
        for _ in range(2):
            images = [self._scale_image(source, max_pixels) for source in sources]
            total = text_tokens + sum(image.token_count for image in images)
            if total <= budget:
                return images
            if (max_pixels := int(max_pixels * budget / total)) < self._patch_side**2:
                break
        if budget != DEFAULT_BUDGET or any(
            argument.startswith("--vision-pre") for argument in sys.argv
        ):
            raise ValueError("it is over --vision-prefill-token-budget")
        # The host rejects such a prompt, because it prefills it in one pass. We prefill it in
        # chunks, and choose sizes that later images will not change.
        divisors = itertools.chain(
            range(1, MAX_BUDGET_DIVISOR), itertools.repeat(MAX_BUDGET_DIVISOR)
        )
        return [
            self._scale_image(source, self._get_max_pixels(divisor))
            for source, divisor in zip(sources, divisors, strict=False)
        ]

    def _get_max_pixels(self, image_count: int) -> int:
        flags, budget = self._flags, self._flags.vision_prefill_token_budget
        max_pixels: int = host._vision_pixel_ceiling(
            self._config, self._processor, budget, image_count
        )
        max_pixels = min(max_pixels, flags.vision_max_pixels or max_pixels)
        if flags.vision_min_pixels > max_pixels:
            raise ValueError("--vision-min-pixels is over the token budget")
        return max_pixels

    def _scale_image(self, source: SourceImage, max_pixels: int) -> ScaledImage:
        with self._limit_pixels(max_pixels):
            height, width = self._processor.image_processor._resolved_size(*self._get_size(source))
        return ScaledImage(
            source, max_pixels, height // self._patch_side, width // self._patch_side
        )

    def _get_size(self, source: SourceImage) -> tuple[int, int]:
        size = self._sizes.pop(source.digest, None) or source.decode().size[::-1]
        if min(size) < MIN_SIDE:
            raise ValueError("an image is too small")
        self._sizes[source.digest] = size
        if len(self._sizes) > MAX_CACHED_SIZES:
            del self._sizes[next(iter(self._sizes))]
        return size

    def _limit_pixels(self, max_pixels: int) -> AbstractContextManager[object]:
        min_pixels = self._flags.vision_min_pixels
        return host._temporary_vision_pixel_bounds(self._processor, min_pixels, max_pixels)  # type: ignore[no-any-return]


class ImageEncoder(IncrementalEncoder):
    """Replaces the image markers in a prompt with the tokens of one request's images."""

    def __init__(
        self, text_encoder: IncrementalEncoder, marker: int, images: list[ScaledImage]
    ) -> None:
        self._text_encoder, self._marker, self._images = text_encoder, marker, images

    def clone(self) -> "ImageEncoder":
        return ImageEncoder(self._text_encoder.clone(), self._marker, self._images)

    def encode(self, text: str) -> EncodedText:
        plain = self._text_encoder.encode(text)
        tokens, counts = plain.tokens.copy(), np.ones_like(plain.tokens)
        for index, image in zip(np.flatnonzero(tokens == self._marker), self._images, strict=False):
            tokens[index], counts[index] = image.key, image.token_count
        starts = counts.cumsum() - counts
        offsets = None if plain.offsets is None else plain.offsets.repeat(counts)
        return EncodedText(text, tokens.repeat(counts), starts[plain.anchors], offsets)

    def get_token_position(self, encoded: EncodedText, character: int) -> int:
        return self._text_encoder.get_token_position(encoded, character)
