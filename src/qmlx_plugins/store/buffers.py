"""Allocates uninitialized MLX arrays to read files into.

`mx.zeros` would first write every page from one thread, which takes longer than reading the files.
`mx.load` allocates and then asks a file object for the bytes, so it is given a file object that
supplies a safetensors header and leaves the rest of the buffer untouched.
"""

import io
import math
import struct
from typing import Any

import mlx.core as mx
import orjson


class _HeaderOnlyFile(io.RawIOBase):
    def __init__(self, header: bytes, size: int) -> None:
        self._header, self._size, self._offset = header, len(header) + size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        header_part = self._header[self._offset : self._offset + len(buffer)]
        buffer[: len(header_part)] = header_part
        self._offset += len(buffer)
        return len(buffer)


def allocate_uninitialized(specs: list[tuple[list[int], str]]) -> list[Any]:
    """Return an evaluated array for each (shape, dtype name). The caller must write every byte."""
    entries, end = {}, 0
    for index, (shape, dtype) in enumerate(specs):
        if size := math.prod(shape) * getattr(mx, dtype).size:
            byte_shape = [*shape[:-1], shape[-1] * getattr(mx, dtype).size] if shape else [size]
            start, end = end, end + size
            entries[str(index)] = {"dtype": "U8", "shape": byte_shape, "data_offsets": [start, end]}
    header = orjson.dumps(entries)
    file = _HeaderOnlyFile(struct.pack("<Q", len(header)) + header, end)
    loaded = mx.load(file, format="safetensors") if entries else {}
    arrays = [
        loaded.pop(str(index)).view(getattr(mx, dtype)).reshape(shape)
        if str(index) in loaded
        else mx.zeros(shape, getattr(mx, dtype))
        for index, (shape, dtype) in enumerate(specs)
    ]
    mx.eval(arrays)
    return arrays
