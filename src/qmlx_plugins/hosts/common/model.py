"""Implements the engine's model interface for a loaded mlx-lm model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache

from qmlx_plugins.engine.model import MemoryProfile, Ranks
from qmlx_plugins.hosts.common import device
from qmlx_plugins.hosts.common.model_identity import ModelIdentity
from qmlx_plugins.hosts.common.model_identity import ModelOrigin as ModelOrigin
from qmlx_plugins.hosts.common.workarounds.padded_prefill import is_padding_sensitive
from qmlx_plugins.store.file_format import ModelId
from qmlx_plugins.store.layers import CacheLayout, Caches
from qmlx_plugins.store.memory import Namespace
from qmlx_plugins.support import problems
from qmlx_plugins.support.errors import log
from qmlx_plugins.support.tokens import Tokens

PROBE_TOKENS = 3
UNCACHED_PROBLEM_KEY = "cache layout"


class Quantization(NamedTuple):
    """The host's KV settings, in the order that `maybe_quantize_kv_cache` takes them."""

    start: int
    group_size: int
    bits: int

    def get_switch_position(self, step: int) -> int:
        """Return where a cold prefill quantizes: the end of the first chunk to reach `start`."""
        return max(1, math.ceil(self.start / step)) * step


class LoadedModel:
    """Owned by the generation thread, which also creates it."""

    def __init__(
        self,
        module: Any,
        origin: ModelOrigin,
        ranks: Ranks,
        step: int,
        quantization: Quantization | None = None,
    ) -> None:
        self.chunk_tokens = step
        self.name = _get_model_name(origin.directory.absolute())
        self._module, self._quantization = module, quantization
        device.watch_evaluation_errors()
        self._identity = ModelIdentity(module, origin, ranks)
        self.key = self._identity.key
        self.available_bytes = device.get_working_set_bytes() - self._identity.weight_bytes
        self.namespaces: list[Namespace] = []
        self.is_padding_sensitive = False
        self.uses_metal = bool(mx.metal.is_available())
        self.memory_profile = MemoryProfile()
        try:
            self.is_padding_sensitive = any(ranks.all_gather(self._detect_padding_sensitivity()))
            with device.record_attention_shapes() as shapes:
                namespaces = self._probe_namespaces()
            self.memory_profile = device.measure_memory_profile(
                namespaces[-1].layout, shapes, is_quantized=len(namespaces) > 1
            )
            self.namespaces = namespaces
        except Exception as error:  # if the model is broken, the host reports that itself
            problems.report_problem(
                UNCACHED_PROBLEM_KEY,
                f"This model is left to the host's own cache: {error}.",
                until=problems.after_release(self),
            )
        self._memory_limit = device.select_memory_limit()
        if self.is_padding_sensitive:
            log.info("prefilling one prompt at a time: this model lets padding into its state")

    def create_caches(self) -> Caches:
        return list(make_prompt_cache(self._module))

    def prefill_chunk(self, caches: Caches, tokens: Tokens, embeddings: Any = None) -> None:
        """Prefill `tokens`. KV is quantized where a cold run does it, or answers would differ."""
        if self._quantization:
            self._quantize_caches(caches, self._quantization.get_switch_position(self.chunk_tokens))
        options = {} if embeddings is None else {"input_embeddings": embeddings[None]}
        self._module(mx.array(tokens.tolist())[None], cache=caches, **options)
        mx.eval([layer.state for layer in caches])
        mx.clear_cache()

    def can_prefill(self, tokens: Tokens) -> bool:
        return bool(tokens.min() >= 0)

    def prefill_range(self, caches: Caches, tokens: Tokens, start: int, stop: int) -> None:
        self.prefill_chunk(caches, tokens[start:stop])

    def end_prefill(self, caches: Caches) -> None:
        if self._quantization:
            self._quantize_caches(caches, max(1, self._quantization.start))

    @contextmanager
    def wire_memory(self) -> Iterator[None]:
        """Keep the weights wired, as the host does while it generates."""
        if not self.uses_metal:
            yield
            return
        previous_limit = mx.set_wired_limit(device.get_working_set_bytes())
        try:
            yield
        finally:
            mx.synchronize()
            mx.set_wired_limit(previous_limit)

    def release_memory(self) -> None:
        mx.clear_cache()

    def get_free_bytes(self) -> int:
        return self._memory_limit - int(mx.get_active_memory())

    def run_empty_kernel(self) -> None:
        mx.eval(mx.zeros(1) + 1)

    def _detect_padding_sensitivity(self) -> bool:
        return is_padding_sensitive(self._module)

    def _quantize_caches(self, caches: Caches, start: int) -> None:
        assert self._quantization
        maybe_quantize_kv_cache(caches, *self._quantization._replace(start=start))

    def _probe_namespaces(self) -> list[Namespace]:
        """Find the cache's layouts, plain and quantized, by prefilling `PROBE_TOKENS` tokens."""
        empty, sample = self.create_caches(), self.create_caches()
        self._module(mx.zeros((1, PROBE_TOKENS), mx.int32), cache=sample)
        mx.eval([layer.state for layer in sample if getattr(layer, "keys", True) is not None])
        plain = CacheLayout(list(empty), sample, PROBE_TOKENS)
        if self._quantization is None:
            return [Namespace(self._create_model_id(plain), plain)]
        for caches in (empty, sample):
            self._quantize_caches(caches, 0)
        quantized = CacheLayout(empty, sample, PROBE_TOKENS)
        switch_position = self._quantization.get_switch_position(self.chunk_tokens)
        if quantized.signature == plain.signature:
            return [Namespace(self._create_model_id(plain), plain)]
        return [
            Namespace(
                self._create_model_id(plain),
                plain,
                max_position=switch_position,
                reply_limit=self._quantization.start,
            ),
            Namespace(
                self._create_model_id(quantized), quantized, min_position=switch_position + 1
            ),
        ]

    def _create_model_id(self, layout: CacheLayout) -> ModelId:
        settings = self._quantization
        quantization = (
            list(settings._replace(start=settings.get_switch_position(self.chunk_tokens)))
            if settings
            else []
        )
        return self._identity.create_model_id(layout, quantization)


def _get_model_name(directory: Path) -> str:
    """A Hugging Face download is in models--OWNER--NAME/snapshots/HASH."""
    is_download = directory.parent.name == "snapshots"
    return directory.parents[1].name.rpartition("--")[2] if is_download else directory.name
