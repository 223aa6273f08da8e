"""The checkpoint file format: a fixed header, a JSON header, a key section and the payload.

The filename is the hash of everything before the payload, and the JSON header holds the payload's
hash, so the filename verifies every byte. The key section holds the tokens of a KV file, or the
array shapes of a state file.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash

from qmlx_plugins.store.health import Progress, ignore_progress
from qmlx_plugins.support.tokens import Tokens
from qmlx_plugins.types import Role

VERSION = 1
MAGIC = b"QMLXCKPT"
FIXED_HEADER = struct.Struct("<8sIII")  # magic, version, JSON header bytes, key bytes
FILENAME_PATTERN = re.compile(r"[0-9a-f]{32}\.(kv|state|tmp)")
POSITIONAL_FIELDS = 8  # of a JSON header: `CheckpointFile.parent` to `label`
READ_BLOCK_BYTES = 1 << 20  # read and hashed together, while it is in the CPU cache
WRITE_BLOCK_BYTES = 8 << 20


class CorruptFileError(Exception):
    """A file's content does not match its name or checksum."""


class FormatVersionError(Exception):
    """A file has a later format version, so it must be neither read nor deleted."""


class ModelId(NamedTuple):
    """Identifies the model that a checkpoint belongs to."""

    key: str  # covers everything that a checkpoint's arrays depend on, except its tokens
    source: str = ""  # where the model was loaded from
    weights: str = ""  # digests of the arrays and of their files, joined by ":"
    legacy_key: str = ""  # release 0.2's key for the same checkpoints, if they can be adopted

    def get_stored_fields(self) -> tuple[str, str, str]:
        return self.key, self.source, self.weights


class Label(NamedTuple):
    """What `cache ls` shows of a state. The last three fields quote its prompt."""

    model: str = ""
    client: str = ""
    system: str = ""
    first_question: str = ""  # the first user message
    last_question: str = ""

    def strip_questions(self) -> Label:
        """Return a copy for a shared state, which outlives conversations and must not quote one."""
        return self._replace(first_question="", last_question="")


NO_LABEL = Label()


@dataclass(eq=False, slots=True)
class CheckpointFile:
    """A file with the KV of the tokens from `start` to `end`, or with the state at `end`."""

    model_id: ModelId
    parent: str = ""  # the KV file that holds the token before `start`
    start: int = 0
    end: int = 0
    role: Role = "boundary"
    reused: bool = False
    created_at: float = 0.0
    checksum: str = ""
    label: Label = NO_LABEL
    name: str = ""
    nbytes: int = 0
    used_at: float = 0.0
    row_bytes: Sequence[int] = ()  # per token, for each attention head; empty in older files
    replaces: str = ""  # the original name of a KV file that was rewritten shorter
    tokens: Tokens = field(default_factory=lambda: _NO_TOKENS)
    # Set by the index:
    parent_file: CheckpointFile | None = None
    children: dict[tuple[int, int], CheckpointFile] = field(default_factory=dict)
    states: dict[int, CheckpointFile] = field(default_factory=dict)

    @property
    def link_name(self) -> str:
        """The value of `parent` in the files that continue this one."""
        return self.replaces or self.name

    @property
    def is_state(self) -> bool:
        return self.start == self.end


_NO_TOKENS: Tokens = np.empty(0, np.int64)


def write_file(
    directory: Path,
    file: CheckpointFile,
    key: bytes,
    payload: Sequence[memoryview],
    progress: Progress = ignore_progress,
) -> None:
    """Write `file` atomically, and set its `name`, `nbytes` and `checksum`."""
    digest = xxhash.xxh3_128()
    for segment in payload:
        digest.update(segment)
    payload_bytes = sum(segment.nbytes for segment in payload)
    file.checksum = digest.hexdigest()
    fields = [file.parent, file.start, file.end, file.role, file.reused, file.created_at]
    # Earlier releases ignore the optional fields.
    optional: list[object] = [tuple(file.label)] if any(file.label) else []
    if file.row_bytes or file.replaces:
        optional = [(), {"row_bytes": file.row_bytes, "replaces": file.replaces}]
    header = orjson.dumps(
        [file.model_id.get_stored_fields(), *fields, file.checksum, *optional, payload_bytes]
    )
    header_sections = FIXED_HEADER.pack(MAGIC, VERSION, len(header), len(key)) + header + key
    stem = xxhash.xxh3_128_hexdigest(header_sections)
    file.name = stem + (".state" if file.is_state else ".kv")
    file.nbytes = len(header_sections) + payload_bytes
    temporary_path = directory / f"{stem}.tmp"
    try:
        with open(
            temporary_path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
        ) as stream:
            stream.write(header_sections)
            for segment in payload:
                for block in _iterate_blocks(segment, WRITE_BLOCK_BYTES):
                    progress(stream.write(block))
        os.utime(temporary_path, (file.created_at, file.created_at))
        temporary_path.replace(directory / file.name)
    finally:
        temporary_path.unlink(missing_ok=True)


def _iterate_blocks(view: memoryview, size: int) -> Iterator[memoryview]:
    return (view[offset : offset + size] for offset in range(0, len(view), size))


def _read_header_sections(descriptor: int, name: str, size: int) -> tuple[list[Any], bytes, int]:
    """Return the verified JSON header, the key section and the offset of the payload."""
    data = os.pread(descriptor, 4096, 0)
    if len(data) < FIXED_HEADER.size or not data.startswith(MAGIC):
        raise CorruptFileError("it has no token key")
    _, version, header_bytes, key_bytes = FIXED_HEADER.unpack_from(data)
    key_offset = FIXED_HEADER.size + header_bytes
    end = key_offset + key_bytes
    if len(data) < end <= size:
        data = os.pread(descriptor, end, 0)
    if xxhash.xxh3_128_hexdigest(data[:end]) != name[:32]:
        raise CorruptFileError("it is corrupt")
    if version > VERSION:
        raise FormatVersionError
    header = orjson.loads(data[FIXED_HEADER.size : key_offset])
    if end + header.pop() != size:
        raise CorruptFileError("it is torn")
    return header, data[key_offset:end], end


def read_header(directory: Path, name: str) -> CheckpointFile:
    descriptor = os.open(f"{directory}/{name}", os.O_RDONLY)
    try:
        stat = os.fstat(descriptor)
        (model_id, *header), key, _ = _read_header_sections(descriptor, name, stat.st_size)
    finally:
        os.close(descriptor)
    file = CheckpointFile(ModelId(*model_id), *header[:POSITIONAL_FIELDS])
    if len(header) > POSITIONAL_FIELDS:
        named_fields = header[POSITIONAL_FIELDS]
        file.row_bytes, file.replaces = named_fields["row_bytes"], named_fields["replaces"]
    file.label = Label(*file.label)
    file.name, file.nbytes, file.used_at = name, stat.st_size, stat.st_mtime
    # `DiskTier.mark_used` moves the modification time, so the header need not be rewritten.
    file.reused |= file.used_at > file.created_at + 0.001
    if not file.is_state:
        file.tokens = np.frombuffer(key, "<i8")
    return file


def read_file(
    directory: Path,
    file: CheckpointFile,
    buffers: Iterable[memoryview | int] | None = None,
    progress: Progress = ignore_progress,
) -> bytes:
    """Return the key section, and read the payload into `buffers` and verify it.

    An int in `buffers` skips that many bytes. With None, the payload is not read.
    """
    with (directory / file.name).open("rb", buffering=0) as source:
        _, key, offset = _read_header_sections(
            source.fileno(), file.name, os.fstat(source.fileno()).st_size
        )
        if buffers is None:
            return key
        source.seek(offset)
        digest = xxhash.xxh3_128()
        for segment in buffers:
            target = memoryview(bytearray(segment)) if isinstance(segment, int) else segment
            for block in _iterate_blocks(target, READ_BLOCK_BYTES):
                if source.readinto(block) != len(block):
                    raise CorruptFileError("it is torn")
                digest.update(block)
                progress(len(block))
    if digest.hexdigest() != file.checksum:
        raise CorruptFileError("it is corrupt")
    return key


def read_payload(directory: Path, file: CheckpointFile) -> tuple[bytes, memoryview]:
    """Return the key section and the whole verified payload."""
    with (directory / file.name).open("rb") as source:
        *_, offset = _read_header_sections(source.fileno(), file.name, file.nbytes)
    payload = memoryview(bytearray(file.nbytes - offset))
    return read_file(directory, file, [payload]), payload
