"""Detects the models whose recurrent state is changed by a batch's padding.

mlx-lm pads prompts of unequal length to prefill them together. Some of its recurrent layers
process the padding as text, and the store would save the result. `BatchDriver` therefore
prefills one prompt at a time for such a model.
"""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from qmlx_plugins.hosts.patching.workarounds import Workaround
from qmlx_plugins.store.layers import flatten_layers, get_layer_kind

PROBE_TOKENS = [5, 6, 7, 8]
PADDING_LENGTH = 8
TOLERANCE = 0.02  # relative; above the 16-bit rounding error of the first recurrent layer

WORKAROUND = Workaround(
    host="mlx-lm",
    affected_versions=("0.31", "0.32"),
    defect="The recurrent layers of Jamba, Mamba and RWKV process a batch's padding as text. "
    "Each model is tested as it loads, and an affected one prefills one prompt at a time.",
)


def is_padding_sensitive(module: Any) -> bool:
    if not all(hasattr(layer, "merge") for layer in flatten_layers(make_prompt_cache(module))):
        return False  # the host never batches this model
    plain_state = _compute_first_state(module, 0)
    padded_state = _compute_first_state(module, PADDING_LENGTH)
    return any(
        mx.abs(plain - padded).max() > TOLERANCE * mx.abs(plain).max()
        for plain, padded in zip(plain_state, padded_state, strict=True)
    )


def _compute_first_state(module: Any, padding: int) -> list[Any]:
    """Return the first recurrent layer's state after `PROBE_TOKENS` and `padding` pad tokens."""
    caches = [layer.merge([layer]) for layer in make_prompt_cache(module)]
    if padding:
        for layer in caches:
            layer.finalize()
            layer.prepare(lengths=[len(PROBE_TOKENS)], right_padding=[padding])
    module(mx.array([PROBE_TOKENS + [0] * padding]), cache=caches)
    mx.eval([layer.state for layer in caches])
    for layer in flatten_layers(caches):
        if get_layer_kind(layer) == "ArraysCache":
            return [array.astype(mx.float32) for array in layer.cache if array is not None]
    return []
