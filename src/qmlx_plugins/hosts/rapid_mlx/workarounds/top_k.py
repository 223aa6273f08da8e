"""Disables a `top_k` of at least the vocabulary size, which the text lane's sampler rejects."""

from typing import Any

from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround

MIN_VOCABULARY_SIZE = 255  # a smaller `top_k` skips `len(tokenizer)`, which is slow


class TopKFix:
    REQUIRED_SYMBOLS = (
        PatchPoint("rapid_mlx.engine_core:EngineCore", has="tokenizer"),
        PatchPoint("rapid_mlx.request:SamplingParams", has="top_k"),
    )

    @patches("rapid_mlx.engine_core:EngineCore.add_request", "self, prompt, sampling_params, ...")
    def _add_request(self, add: HostCall, core: Any, sampling_params: Any) -> Any:
        """Disable a `top_k` that covers the whole vocabulary, as the vision lane does."""
        tokenizer = getattr(core.tokenizer, "_tokenizer", core.tokenizer)
        top_k = sampling_params.top_k if sampling_params else 0
        if top_k > MIN_VOCABULARY_SIZE and top_k >= len(tokenizer):
            sampling_params.top_k = 0
        return add()


WORKAROUND = Workaround(
    host="rapid-mlx",
    affected_versions=("0.16",),
    defect="A `top_k` of at least the vocabulary size makes the text lane's sampler raise, "
    "which leaves MLX's random state unusable until a restart.",
    patch_classes=(TopKFix,),
)
