"""Converts mlx-lm's and mlx-vlm's cache layers to KV, state and bytes, and back.

Everything here runs on the host's generation thread. Only memoryviews pass to other threads.

Assignment into an MLX array is in place unless another handle shares its buffer; then it copies. So
a second handle is a free, safe snapshot, and a leaked handle costs a full copy.
"""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import orjson

from qmlx_plugins.store.buffers import allocate_uninitialized

Caches = list[Any]
HEADROOM_TOKENS = 512  # spare capacity after a restore, so that the KV need not grow at once
GROWTH_DIVISOR = 32  # a long KV buffer grows by its length divided by this

# The layers that cannot be truncated, and the integer attributes to save with their arrays.
STATE_FIELDS = {
    "ArraysCache": (),
    "RotatingKVCache": ("offset", "_idx"),
    "ChunkedKVCache": ("offset", "start_position"),
    "ConcatenateKVCache": ("offset",),
    "KVCache": ("offset",),  # only if it does not grow by one row per token
}
KV_TYPES = ("KVCache", "QuantizedKVCache")
# The modules that define those classes. A model's class of the same name may hold more data.
LIBRARIES = (
    "mlx_lm.models.cache",
    "mlx_vlm.models.cache",
    "rapid_mlx.models.mlx_vlm_vendored.cache",
)
ALIASES = {"rapid_mlx.engine.batched.Qwen36TextArraysCache": "ArraysCache"}


class UnsupportedCacheError(Exception):
    """A cache whose exact restoration cannot be guaranteed."""


class ArraySpec(NamedTuple):
    """One KV array, of shape (1, heads, tokens, width)."""

    heads: int
    width: int
    dtype: str

    @classmethod
    def from_array(cls, array: Any) -> "ArraySpec":
        return cls(array.shape[1], array.shape[3], get_dtype_name(array))


@dataclass
class KV:
    """The attention layers' arrays. Their capacity may exceed `length` tokens."""

    arrays: list[Any]
    length: int

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def copy_range(self, start: int, end: int) -> "KV":
        """Return a copy of the tokens from `start` to `end`, which does not retain this buffer."""
        return KV(_make_contiguous([array[:, :, start:end] for array in self.arrays]), end - start)

    def append_kv(self, other: "KV") -> None:
        start, self.length = self.length, self.length + other.length
        for index, array in enumerate(self.arrays):
            suffix = other.arrays[index][:, :, : other.length]
            if self.length <= array.shape[2]:
                array[:, :, start : self.length] = suffix
            else:
                self.arrays[index] = _concatenate_padded(
                    HEADROOM_TOKENS, array[:, :, :start], suffix
                )
            mx.eval(self.arrays[index])

    def get_head_views(self) -> list[tuple[memoryview, int]]:
        """Return a byte view of each attention head of each array, with its bytes per token."""
        views = []
        for array in self.arrays:
            if array.size:
                data, head_bytes = get_byte_view(array), array.nbytes // array.shape[1]
                token_bytes = head_bytes // array.shape[2]
                views += [
                    (data[offset : offset + head_bytes], token_bytes)
                    for offset in range(0, len(data), head_bytes)
                ]
        return views


@dataclass
class State:
    """The layers that are valid only at the exact token where they were saved."""

    numbers: list[list[int]]  # by layer: the values of its STATE_FIELDS
    arrays: list[list[Any]]  # by layer; an array may be None

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(array.nbytes for layer in self.arrays for array in layer if array is not None)

    def serialize_metadata(self) -> bytes:
        shapes = [
            [None if array is None else (array.shape, get_dtype_name(array)) for array in layer]
            for layer in self.arrays
        ]
        return orjson.dumps([self.numbers, shapes])

    def get_views(self) -> list[memoryview]:
        return [
            get_byte_view(array)
            for layer in self.arrays
            for array in layer
            if array is not None and array.size
        ]

    @classmethod
    def from_metadata(cls, metadata: bytes) -> "State":
        """Allocate a state with the shapes in `metadata`, to be filled through `get_views`."""
        numbers, shapes = orjson.loads(metadata)
        arrays = iter(allocate_uninitialized([spec for layer in shapes for spec in layer if spec]))
        return cls(numbers, [[spec and next(arrays) for spec in layer] for layer in shapes])


class BatchSlot(NamedTuple):
    """One request's row in a list of cache layers, batched or not."""

    caches: Caches
    row_index: int = 0


class CacheLayout:
    """Which of a model's cache layers are KV and which are state."""

    def __init__(self, empty_caches: Caches, sample_caches: Caches, length: int) -> None:
        """`empty_caches` are new, and `sample_caches` have processed `length` tokens."""
        self._empty = empty_caches
        layers = list(flatten_layers(sample_caches))
        for layer in layers:
            # The host's batching drops the tokens that a window is meant to `keep`.
            is_known_kind = get_layer_kind(layer) in (*STATE_FIELDS, *KV_TYPES)
            if not is_known_kind or getattr(layer, "keep", None):
                raise UnsupportedCacheError(f"its cache has a {type(layer).__name__} layer")
        self._is_kv = [
            get_layer_kind(layer) in KV_TYPES and layer.offset == length for layer in layers
        ]
        self._specs = [
            ArraySpec.from_array(array)
            for layer in self._select_layers(sample_caches, is_kv=True)
            for array in _get_arrays(layer)
        ]
        self._array_counts = [
            len(_get_arrays(layer)) for layer in self._select_layers(sample_caches, is_kv=True)
        ]
        self.is_stateless = all(self._is_kv)
        self.token_bytes = sum(
            spec.heads * spec.width * getattr(mx, spec.dtype).size for spec in self._specs
        )
        self.state_bytes = sum(
            map(_count_full_bytes, self._select_layers(sample_caches, is_kv=False))
        )
        names = list(map(get_layer_kind, layers))
        self.signature = [names, self._is_kv, [tuple(spec) for spec in self._specs]]

    @property
    def state_tokens(self) -> int:
        """The number of tokens whose KV takes as many bytes as one state."""
        return self.state_bytes // (self.token_bytes or max(1, self.state_bytes // 2048))

    @property
    def min_checkpoint_tokens(self) -> int:
        """The length below which a prefix is too quick to prefill to justify a state."""
        return self.state_tokens // 16

    def count_bytes(self, length: int) -> int:
        """Return the size of `length` tokens of KV plus one state."""
        return length * self.token_bytes + self.state_bytes

    def view_kv(self, slot: BatchSlot, length: int, *, exact: bool = False) -> KV:
        """Return the first `length` tokens of `slot`. Do not retain it: it shares the buffers.

        Raises UnsupportedCacheError if `slot` holds fewer tokens or, with `exact`, more.
        """
        arrays = []
        for layer in self._select_layers(slot.caches, is_kv=True) if length else ():
            is_batched = hasattr(layer, "left_padding")
            start = layer.left_padding.tolist()[slot.row_index] if is_batched else 0
            held_tokens = layer._idx - start if is_batched else layer.offset
            if held_tokens < length or (exact and held_tokens != length):
                raise UnsupportedCacheError(
                    f"a cache of {held_tokens} tokens does not fit a key of {length}"
                )
            for array in _get_arrays(layer):
                is_single_row = array.shape[0] == 1 and not start
                view = (
                    array
                    if is_single_row
                    else array[slot.row_index : slot.row_index + 1, :, start : start + length]
                )
                arrays.append(copy.copy(view))
        if length and list(map(ArraySpec.from_array, arrays)) != self._specs:
            raise UnsupportedCacheError("the KV changed its type or shape")
        return KV(arrays, length)

    def take_kv(self, slot: BatchSlot, length: int) -> KV:
        """Like `view_kv`, but contiguous and evaluated, so that it can be retained."""
        kv = self.view_kv(slot, length)
        kv.arrays = _make_contiguous(kv.arrays)
        return kv

    def copy_state(self, slot: BatchSlot) -> State:
        numbers, arrays = [], []
        for layer in self._select_layers(slot.caches, is_kv=False):
            if get_layer_kind(layer) == "ArraysCache":
                layer_arrays = [
                    None if array is None else array[slot.row_index : slot.row_index + 1]
                    for array in layer.cache
                ]
            else:
                layer = layer.extract(slot.row_index) if hasattr(layer, "extract") else layer
                layer_arrays = [layer.keys, layer.values]
            numbers.append([getattr(layer, name) for name in STATE_FIELDS[get_layer_kind(layer)]])
            arrays.append(
                [None if array is None else mx.contiguous(array) for array in layer_arrays]
            )
        mx.eval(arrays)
        return State(numbers, arrays)

    def allocate_kv(self, length: int, min_capacity: int = 0) -> KV:
        """Allocate KV for `length` tokens, to be filled through `get_head_views`."""
        capacity = max(length, min_capacity)
        kv = KV(
            allocate_uninitialized(
                [([1, spec.heads, capacity, spec.width], spec.dtype) for spec in self._specs]
            ),
            length,
        )
        # Zero the spare capacity: a batch may use it as padding, where a NaN would propagate.
        for view, token_bytes in kv.get_head_views():
            view[length * token_bytes :] = bytes((capacity - length) * token_bytes)
        return kv

    def grow_one_layer(self, kv: KV) -> bool:
        """Copy one nearly full layer of a long KV to a larger buffer. Return False if none is."""
        growth_tokens = kv.length // GROWTH_DIVISOR
        for start, end in pairwise(accumulate(self._array_counts, initial=0)):
            layer = kv.arrays[start:end]
            if (
                growth_tokens > HEADROOM_TOKENS
                and layer[0].shape[2] < kv.length + growth_tokens // 2
            ):
                grown = [
                    _concatenate_padded(
                        growth_tokens + growth_tokens // 2, array[:, :, : kv.length]
                    )
                    for array in layer
                ]
                kv.arrays[start:end] = _make_contiguous(grown)
                return True
        return False

    def build_caches(self, kv: KV, state: State) -> Caches:
        """Build cache layers for the host. They take ownership of the arrays of `kv`."""
        caches, arrays = list(map(_clone_layer, self._empty)), iter(kv.arrays)
        for layer in self._select_layers(caches, is_kv=True):
            is_quantized = get_layer_kind(layer) == "QuantizedKVCache"
            layer.keys, layer.values = (
                (next(arrays), next(arrays), next(arrays)) if is_quantized else next(arrays)
                for _ in range(2)
            )
            layer.offset = kv.length
        layers = self._select_layers(caches, is_kv=False)
        for layer, numbers, saved in zip(layers, state.numbers, state.arrays, strict=True):
            vars(layer).update(zip(STATE_FIELDS[get_layer_kind(layer)], numbers, strict=True))
            if get_layer_kind(layer) == "ArraysCache":
                layer.cache = list(map(copy.copy, saved))
            else:
                layer.keys, layer.values = map(copy.copy, saved)
        kv.arrays = []
        return caches

    def _select_layers(self, caches: Caches, *, is_kv: bool) -> list[Any]:
        pairs = zip(flatten_layers(caches), self._is_kv, strict=True)
        return [layer for layer, is_kv_layer in pairs if is_kv_layer == is_kv]


def get_byte_view(array: Any) -> memoryview:
    """Return the bytes of an evaluated, contiguous array, without a copy."""
    return memoryview(array).cast("B")


def get_layer_kind(layer: Any) -> str:
    """Return a layer's class name, qualified by its module unless that is in LIBRARIES."""
    module, name = type(layer).__module__, type(layer).__name__
    return name if module in LIBRARIES else ALIASES.get(f"{module}.{name}", f"{module}.{name}")


def flatten_layers(caches: Caches) -> Iterator[Any]:
    for layer in caches:
        if get_layer_kind(layer) == "CacheList":
            yield from flatten_layers(layer.caches)
        else:
            yield layer


def _clone_layer(layer: Any) -> Any:
    if get_layer_kind(layer) == "CacheList":
        return type(layer)(*map(_clone_layer, layer.caches))
    return copy.copy(layer)


def _get_arrays(layer: Any) -> list[Any]:
    if isinstance(layer.keys, tuple | list):
        return [*layer.keys, *layer.values]
    return [layer.keys, layer.values]


def _count_full_bytes(layer: Any) -> int:
    """Return the size of a state layer once its window, if it has one, is full."""
    window = getattr(layer, "max_size", 0) or getattr(layer, "chunk_size", 0)
    if window and layer.keys is not None:
        return int(layer.nbytes // layer.keys.shape[2] * window)
    return int(layer.nbytes)


def _concatenate_padded(padding_tokens: int, *parts: Any) -> Any:
    *leading, _, width = parts[0].shape
    return mx.concatenate(
        [*parts, mx.zeros((*leading, padding_tokens, width), parts[0].dtype)], axis=2
    )


def _make_contiguous(arrays: list[Any]) -> list[Any]:
    arrays = [mx.contiguous(array) for array in arrays]
    mx.eval(arrays)
    return arrays


def get_dtype_name(array: Any) -> str:
    name = str(array.dtype).rpartition(".")[2]
    return "bool_" if name == "bool" else name
