"""Simulate a Mac's Metal memory and command buffer failures in an MLX process on Linux.

Put this directory on a server's PYTHONPATH. It needs wrapt and psutil. With PACED_MODEL_LOG set,
it also loads ../paced_model. The defaults are Qwen3.5-122B in 4 bits on a 96 GB Mac before M5.

    SIMULATED_MAC_MEMORY_BYTES       physical memory (96 GiB)
    SIMULATED_MAC_WORKING_SET_BYTES  max_recommended_working_set_size (75% of physical memory;
                                     83.49e9 is also reported for 96 GB Macs)
    SIMULATED_MAC_LIMIT_BYTES        a forward pass that needs more fails (the working set)
    SIMULATED_MAC_WEIGHT_BYTES       replaces the loaded weights in active memory (69.6e9)
    SIMULATED_MAC_CACHE_SCALE        multiplies all other active memory (1; 384 for shape `heavy`)
    SIMULATED_MAC_SCORE_SCALE        multiplies attention score bytes (1; 4 for shape `heavy`)
    SIMULATED_MAC_ERROR_FILE         if this file exists, the next prefill chunk on a non-empty KV
                                     cache fails, and the file is deleted. If it contains
                                     `reallocation`, only a chunk that grows the KV buffer fails

Modeled, from ml-explore/mlx at 846d176 (between 0.32.1 and 0.32.2):

- mlx/backend/metal/device_info.cpp, allocator.cpp: `device_info`, active and peak memory.
  `psutil.virtual_memory` agrees with them.
- mlx/backend/metal/scaled_dot_product_attention.cpp (`use_fallback`, `has_fused_kernel`) and
  mlx/fast.cpp: unfused attention allocates batch x heads x queries x keys scores. Prefill with
  head_dim 192 or 256 is unfused unless the caller passes `force_fused=True`. MLX 0.32.5 also fuses
  a first chunk of 2,048 tokens or more, and more shapes of up to 8 queries; those are not modeled.
- mlx/backend/metal/device.cpp (`CommandEncoder::commit`), mlx/transforms.cpp (`eval_impl`),
  mlx/error.h: a failed command buffer raises once, and its outputs count as evaluated. Here the
  next `eval`, `async_eval` or `synchronize` raises, and the KV that the pass wrote is zeroed: the
  new rows after an update in place, or the whole buffer after a reallocation.

Assumed, not measured on a Mac: a pass above the limit fails, where macOS may page instead.

Not modeled: activations, masks, MLX's buffer cache and quantized KV, so the peak is a lower bound;
damage to recurrent state; speed. `array.nbytes` and `model.parameters()` keep their real sizes:
SIMULATED_MAC_CACHE_SCALE multiplies only what `mx.get_active_memory` and `get_peak_memory` report.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import wrapt


def read_setting(name: str, default: float) -> int:
    return int(float(os.environ.get(f"SIMULATED_MAC_{name}", default)))


MEMORY_BYTES = read_setting("MEMORY_BYTES", 96 << 30)
WORKING_SET_BYTES = read_setting("WORKING_SET_BYTES", 0.75 * MEMORY_BYTES)
LIMIT_BYTES = read_setting("LIMIT_BYTES", WORKING_SET_BYTES)
WEIGHT_BYTES = read_setting("WEIGHT_BYTES", 69.6e9)
CACHE_SCALE = read_setting("CACHE_SCALE", 1)
SCORE_SCALE = read_setting("SCORE_SCALE", 1)
ERROR_FILE = os.environ.get("SIMULATED_MAC_ERROR_FILE")
OTHER_PROCESS_BYTES = 8 << 30
DEVICE_INFO = {
    "device_name": "Simulated Mac",
    "architecture": "applegpu_g15d",
    "memory_size": MEMORY_BYTES,
    "max_recommended_working_set_size": WORKING_SET_BYTES,
    "resource_limit": 499_000,
    "max_buffer_length": WORKING_SET_BYTES * 3 // 4,
}
ERROR_MESSAGE = (
    "[METAL] Command buffer execution failed: Insufficient Memory "
    "(00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)."
)
# The host modules that use Metal for memory limits only. The others would launch Metal kernels.
MEMORY_MODULES = (
    "mlx_lm.generate",
    "mlx_lm.server",
    "rapid_mlx.scheduler",
    "rapid_mlx.engine.batched",
    "rapid_mlx.mllm_scheduler",
    "rapid_mlx.mllm_batch_generator",
)
CACHE_MODULES = (
    "mlx_lm.models.cache",
    "mlx_vlm.models.cache",
    "rapid_mlx.models.mlx_vlm_vendored.cache",
)


class Device:
    """Methods with the parameters (wrapped, instance, args, kwargs) are wrapt wrappers."""

    def __init__(self) -> None:
        self.get_real_active_memory: Callable[[], int] = int
        self.real_weight_bytes = self.peak_bytes = 0
        self.failure_cause = ""  # non-empty until the error has been raised
        self.pending_writes: list[tuple[Any, slice]] = []  # KV caches and their unevaluated rows

    def get_active_memory(self) -> int:
        cache_bytes = CACHE_SCALE * max(0, self.get_real_active_memory() - self.real_weight_bytes)
        return WEIGHT_BYTES + cache_bytes if self.real_weight_bytes else 0

    def get_peak_memory(self) -> int:
        return max(self.peak_bytes, self.get_active_memory())

    def reset_peak_memory(self) -> None:
        self.peak_bytes = 0

    def get_virtual_memory(self, wrapped, instance, args, kwargs) -> Any:
        used = min(MEMORY_BYTES, OTHER_PROCESS_BYTES + self.get_active_memory())
        return wrapped()._replace(
            total=MEMORY_BYTES,
            used=used,
            percent=100 * used / MEMORY_BYTES,
            available=MEMORY_BYTES - used,
            free=MEMORY_BYTES - used,
        )

    def load_weights(self, wrapped, model, args, kwargs) -> Any:
        from mlx.utils import tree_flatten

        result = wrapped(*args, **kwargs)
        self.real_weight_bytes = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
        return result

    def compute_attention(self, wrapped, instance, args, kwargs) -> Any:
        score_bytes = SCORE_SCALE * count_score_bytes(*args[:2], kwargs.pop("force_fused", False))
        active_bytes = self.get_active_memory()
        self.peak_bytes = max(self.peak_bytes, active_bytes + score_bytes)
        if active_bytes + score_bytes > LIMIT_BYTES and not self.failure_cause:
            self.failure_cause = (
                f"out of memory at {args[0].shape[2]} queries x {args[1].shape[2]} keys: "
                f"{active_bytes / 1e9:.1f} GB active + {score_bytes / 1e9:.1f} GB of scores "
                f"> {LIMIT_BYTES / 1e9:.1f} GB"
            )
        return wrapped(*args, **kwargs)

    def update_cache(self, wrapped, cache, args, kwargs) -> Any:
        old_keys, row_count = cache.keys, args[0].shape[2]
        keys, values = wrapped(*args, **kwargs)
        is_reallocated, end = cache.keys is not old_keys, keys.shape[2]
        self.pending_writes.append((cache, slice(0 if is_reallocated else end - row_count, end)))
        if end > row_count > 1 and consume_error_file(is_reallocated):
            self.failure_cause = f"injected failure at {row_count} queries x {end} keys"
        return keys, values

    def evaluate_graph(self, wrapped, instance, args, kwargs) -> None:
        writes, self.pending_writes = self.pending_writes, []
        cause, self.failure_cause = self.failure_cause, ""
        wrapped(*args, **kwargs)
        if cause:
            for cache, rows in writes:
                cache.keys[:, :, rows] = cache.values[:, :, rows] = 0
            print(f"simulated_mac: {cause}", file=sys.stderr, flush=True)
            raise RuntimeError(ERROR_MESSAGE)


def count_score_bytes(queries: Any, keys: Any, force_fused: bool) -> int:
    batch_size, head_count, query_count, head_dim = queries.shape
    is_vector_mode = query_count <= 8
    has_kernel = head_dim in (64, 96, 128, 192, 256) and (
        not is_vector_mode or query_count * head_count // keys.shape[1] <= 32
    )
    if force_fused and not has_kernel:
        raise ValueError(
            "[scaled_dot_product_attention] force_fused=True but no fused kernel is "
            f"available: queries {queries.shape}, keys {keys.shape}."
        )
    if has_kernel and (force_fused or is_vector_mode or head_dim < 192):
        return 0
    return batch_size * head_count * query_count * keys.shape[2] * queries.dtype.size


def consume_error_file(is_reallocated: bool) -> bool:
    if not (ERROR_FILE and (path := Path(ERROR_FILE)).exists()):
        return False
    is_triggered = is_reallocated or "reallocation" not in path.read_text()
    if is_triggered:
        path.unlink()
    return is_triggered


def is_metal_available() -> bool:
    caller = sys._getframe(1).f_globals.get("__name__", "")
    return caller in MEMORY_MODULES or not caller.startswith(("mlx", "rapid_mlx"))


def patch_attention(_: ModuleType) -> None:
    wrapt.wrap_function_wrapper(
        sys.modules["mlx.core"].fast, "scaled_dot_product_attention", device.compute_attention
    )


def patch_core(mx: ModuleType) -> None:
    device.get_real_active_memory = mx.get_active_memory
    mx.metal.is_available = is_metal_available
    for module in (mx, mx.metal):
        module.device_info = lambda *_: dict(DEVICE_INFO)
        for name in ("get_active_memory", "get_peak_memory", "reset_peak_memory"):
            setattr(module, name, getattr(device, name))
    for name in ("eval", "async_eval", "synchronize"):
        wrapt.wrap_function_wrapper(mx, name, device.evaluate_graph)
    patch_attention(mx)


def patch_caches(module: ModuleType) -> None:
    for name in ("KVCache", "BatchKVCache"):
        wrapt.wrap_function_wrapper(module, f"{name}.update_and_fetch", device.update_cache)


def patch_weights(nn: ModuleType) -> None:
    wrapt.wrap_function_wrapper(nn, "Module.load_weights", device.load_weights)


device = Device()
wrapt.wrap_function_wrapper(psutil, "virtual_memory", device.get_virtual_memory)
wrapt.register_post_import_hook(patch_core, "mlx.core")
wrapt.register_post_import_hook(patch_weights, "mlx.nn")
for module_name in CACHE_MODULES:
    wrapt.register_post_import_hook(patch_caches, module_name)
if os.environ.get("PACED_MODEL_LOG"):
    spec = importlib.util.spec_from_file_location(
        "paced_model", Path(__file__).resolve().parents[1] / "paced_model/sitecustomize.py"
    )
    paced_model = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(paced_model)
    paced_model.MIN_VOCABULARY_SIZE = 20_000  # the 122B's query projection has 16,384 outputs
    # paced_model replaces the attention function when these modules load, so wrap it again.
    for module_name in ("mlx_lm.models.gated_delta", "mlx_vlm.models.qwen3_5.gated_delta"):
        wrapt.register_post_import_hook(patch_attention, module_name)
