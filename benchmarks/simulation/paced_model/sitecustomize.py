"""Replace a test model's arithmetic with timed no-ops, keeping its reply and its caches.

Put this directory on a server's PYTHONPATH. A 180,000-token conversation then fits a CPU, but
log-probabilities no longer prove anything. Each forward pass appends its token count to
PACED_MODEL_LOG. It needs wrapt, and a model with one attention layer.
PACED_MODEL_TOKENS_PER_SECOND sets the speed (15,000; `inf` for no delay).
"""

import os
import time
from pathlib import Path

import wrapt

TOKENS_PER_SECOND = float(os.environ.get("PACED_MODEL_TOKENS_PER_SECOND", 15_000))
MIN_VOCABULARY_SIZE = 10_000


def patch_layers() -> None:
    import mlx.core as mx
    from mlx import nn

    script_rows = {}

    def skip_attention(queries, keys, values, *args, **kwargs):
        token_count = queries.shape[0] * queries.shape[2]
        time.sleep(token_count / TOKENS_PER_SECOND)
        with Path(os.environ["PACED_MODEL_LOG"]).open("a") as log:
            log.write(f"{token_count}\n")
        return mx.depends(mx.zeros_like(queries), [keys, values])

    def skip_linear(layer, x):
        output = mx.zeros((*x.shape[:-1], layer.weight.shape[0]), x.dtype)
        if output.shape[-1] < MIN_VOCABULARY_SIZE:
            return output
        # The output head: only the scripted reply's rows are large.
        if id(layer) not in script_rows:
            norms = mx.linalg.norm(layer.weight, axis=1).tolist()
            script_rows[id(layer)] = [index for index, norm in enumerate(norms) if norm > 1]
        rows = mx.array(script_rows[id(layer)])
        output[..., rows] = x @ layer.weight[rows].T
        return output

    mx.fast.scaled_dot_product_attention = skip_attention
    nn.Linear.__call__ = skip_linear
    nn.Conv1d.__call__ = lambda layer, x: x[:, layer.weight.shape[1] - 1 :]


def patch_scan(module) -> None:
    import mlx.core as mx

    def skip_scan(q, k, v, g, beta, state=None, *args, **kwargs):
        return mx.zeros_like(v), state + 0

    module.gated_delta_ops = module.gated_delta_chunked = skip_scan
    patch_layers()


for module_name in ("mlx_lm.models.gated_delta", "mlx_vlm.models.qwen3_5.gated_delta"):
    wrapt.register_post_import_hook(patch_scan, module_name)
