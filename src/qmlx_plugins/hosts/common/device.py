"""Queries MLX's device for its memory limit and a model's memory use, and reports its errors."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import psutil

from qmlx_plugins.engine.model import AttentionShape, MemoryProfile
from qmlx_plugins.hosts.patching import patch_points
from qmlx_plugins.hosts.patching.patch_points import HostCall, patches
from qmlx_plugins.store.layers import CacheLayout, get_dtype_name
from qmlx_plugins.support.errors import report_error

CPU_MEMORY_FRACTION = 0.75  # as Metal's default working set
MIN_CACHE_FRACTION = 0.02  # of the working set; with less, the user already relies on paging
PROBE_QUERY_COUNT, PROBE_KEY_COUNT = 32, 4096
MASK_BYTES = 2  # for each query and key: a batch's causal mask and its padding mask
ACTIVATION_FACTOR = 64  # a token's peak activations, as a multiple of its attention queries


# For a model that computes attention without MLX's function.
DEFAULT_ATTENTION = AttentionShape(32, 1, 256, 256, "bfloat16")


class EvaluationErrorReporter:
    """Reports a failed GPU command where it is raised: Metal raises once, and hosts catch it."""

    @patches("mlx.core:eval", "...")
    @patches("mlx.core:async_eval", "...")
    @patches("mlx.core:synchronize", "...")
    def _wrap_evaluation(self, evaluate: HostCall, _: Any) -> Any:
        try:
            return evaluate()
        except Exception as error:
            report_error(error)
            raise


@functools.cache
def watch_evaluation_errors() -> None:
    patch_points.apply_patches(EvaluationErrorReporter())


@functools.cache
def get_working_set_bytes() -> int:
    if mx.metal.is_available():
        return int(mx.device_info()["max_recommended_working_set_size"])
    return int(psutil.virtual_memory().total * CPU_MEMORY_FRACTION)


def select_memory_limit() -> int:
    """Return the working set in bytes, or physical memory if the weights alone fill it."""
    working_set_bytes = get_working_set_bytes()
    if mx.get_active_memory() <= working_set_bytes * (1 - MIN_CACHE_FRACTION):
        return working_set_bytes
    return max(working_set_bytes, int(psutil.virtual_memory().total))


@contextmanager
def record_attention_shapes() -> Iterator[set[AttentionShape]]:
    """Collect the shapes that this thread passes to MLX's attention function."""
    shapes: set[AttentionShape] = set()
    attend, thread_id = mx.fast.scaled_dot_product_attention, threading.get_ident()

    def record_and_attend(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread_id and len(args) >= 3:
            queries, keys, values = args[:3]
            heads, widths = (queries.shape[1], keys.shape[1]), (keys.shape[3], values.shape[3])
            shapes.add(AttentionShape(*heads, *widths, get_dtype_name(queries)))
        return attend(*args, **kwargs)

    mx.fast.scaled_dot_product_attention = record_and_attend
    try:
        yield shapes
    finally:
        mx.fast.scaled_dot_product_attention = attend


def measure_memory_profile(
    layout: CacheLayout, shapes: set[AttentionShape], *, is_quantized: bool
) -> MemoryProfile:
    """Ask the allocator what the model's cache and attention take on this device."""
    ratio = _measure_allocation_ratio()
    shapes = shapes or ({DEFAULT_ATTENTION} if layout.token_bytes else set())
    score_bytes = [_measure_score_bytes(shape, is_quantized) + MASK_BYTES for shape in shapes]
    query_bytes = [shape.query_heads * shape.key_width * _get_item_size(shape) for shape in shapes]
    return MemoryProfile(
        token_bytes=ratio * layout.token_bytes,
        state_bytes=ratio * layout.state_bytes,
        score_bytes=max(score_bytes, default=0),
        activation_bytes=ACTIVATION_FACTOR * max(query_bytes, default=0),
        allocation_ratio=ratio,
        attention_shape=max(shapes, default=None),
    )


def create_attention_inputs(shape: AttentionShape, query_count: int, key_count: int) -> list[Any]:
    """Return evaluated queries, keys and values."""
    dimensions = (
        (1, shape.query_heads, query_count, shape.key_width),
        (1, shape.key_heads, key_count, shape.key_width),
        (1, shape.key_heads, key_count, shape.value_width),
    )
    arrays = [mx.contiguous(mx.ones(sizes, getattr(mx, shape.dtype))) for sizes in dimensions]
    mx.eval(arrays)
    return arrays


def _get_item_size(shape: AttentionShape) -> int:
    return int(getattr(mx, shape.dtype).size)


def _measure_allocation_ratio() -> int:
    """Return the bytes of active memory that one byte of an array takes."""
    mx.synchronize()
    active_bytes = mx.get_active_memory()
    array = mx.arange(PROBE_QUERY_COUNT * PROBE_KEY_COUNT)
    mx.eval(array)
    return max(1, round(int(mx.get_active_memory() - active_bytes) / int(array.nbytes)))


def _measure_score_bytes(shape: AttentionShape, is_quantized: bool) -> float:
    """Return the bytes for each query-key pair of a chunk. A fused kernel allocates none."""
    unfused_bytes: int = shape.query_heads * _get_item_size(shape)
    inputs = create_attention_inputs(shape, PROBE_QUERY_COUNT, PROBE_KEY_COUNT)
    mx.synchronize()
    mx.reset_peak_memory()
    active_bytes = mx.get_active_memory()
    output = mx.fast.scaled_dot_product_attention(*inputs, scale=1.0, mask="causal")
    mx.eval(output)
    mx.synchronize()
    transient_bytes = mx.get_peak_memory() - active_bytes - output.nbytes
    measured_bytes: float = transient_bytes / (PROBE_QUERY_COUNT * PROBE_KEY_COUNT)
    is_fused = 2 * measured_bytes < unfused_bytes and not is_quantized
    return 0 if is_fused else max(measured_bytes, unfused_bytes)
