"""A model with the cache shape of Qwen3.5-122B-A10B and almost no weights.

It fills mlx-lm's real cache layers at their real sizes and generates the scripted reply. mlx-lm
loads this file as custom model code.
"""

import json
import os
import shutil
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx_lm.models.base import BaseModelArgs
from mlx_lm.models.cache import ArraysCache, KVCache

TOKEN_BYTES = 24_576
STATE_BYTES = 36 * (3 * 12288 * 2 + 64 * 128 * 128 * 4)


@dataclass
class ModelArgs(BaseModelArgs):
    vocab_size: int
    layers: int = 48  # fewer layers keep the same ratio of state to KV


class Model(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.next_tokens = mx.zeros(args.vocab_size, mx.int32)
        self.layers = [nn.Identity() for _ in range(args.layers)]
        if path := os.environ.get("QMLX_BENCH_MEMORY"):
            threading.Thread(target=_report_memory, args=[Path(path)], daemon=True).start()

    def make_cache(self):
        return [KVCache() if n % 4 == 3 else ArraysCache(2) for n in range(len(self.layers))]

    def __call__(self, inputs, cache):
        batch_size, length = inputs.shape
        token_values = inputs.astype(mx.bfloat16)[:, None, :, None]
        kv, last_value = (
            mx.broadcast_to(token_values, (batch_size, 2, length, 256)),
            token_values[:, :, -1:],
        )
        cache_arrays = []
        for layer in cache:
            if isinstance(layer, ArraysCache):
                layer[0] = mx.full((batch_size, 3, 12288), last_value[:, 0])
                layer[1] = mx.full((batch_size, 64, 128, 128), last_value.astype(mx.float32))
                cache_arrays += layer.cache
            else:
                cache_arrays += layer.update_and_fetch(kv, kv)
        is_next_token = self.next_tokens[inputs[:, -1:, None]] == mx.arange(self.next_tokens.size)
        return mx.depends(20.0 * is_next_token, cache_arrays)


def _report_memory(path):
    """Write MLX's active and peak bytes to `path` repeatedly. Deleting the file resets the peak."""
    while True:
        if not path.exists():
            mx.reset_peak_memory()
        path.with_suffix(".new").write_text(f"{mx.get_active_memory()} {mx.get_peak_memory()}")
        path.with_suffix(".new").replace(path)
        time.sleep(0.1)


def load_in_process(layers=48):
    """Return the (module, LoadedModel) pair that `EngineHarness` takes."""
    from qmlx_plugins.engine.model import Ranks
    from qmlx_plugins.hosts.common.model import LoadedModel, ModelOrigin

    module = Model(ModelArgs(256, layers))
    return module, LoadedModel(module, ModelOrigin(Path("shape"), {}), Ranks(), step=1 << 20)


def build_model(directory):
    from qmlx_plugins.check import script
    from qmlx_plugins.check.tokenizer import write_tokenizer

    tokenizer = write_tokenizer(directory)
    reply, vocab_size = tokenizer.encode(script.REPLY).ids, tokenizer.get_vocab_size()
    next_tokens = mx.zeros(vocab_size, mx.int32)
    next_tokens[mx.array(reply[:-1])] = mx.array(reply[1:])
    mx.save_safetensors(str(directory / "model.safetensors"), {"next_tokens": next_tokens})
    shutil.copy(__file__, directory / "shape.py")
    config = {"model_type": "shape", "model_file": "shape.py", "vocab_size": vocab_size}
    (directory / "config.json").write_text(json.dumps(config | {"eos_token_id": reply[-1]}))
    return directory
