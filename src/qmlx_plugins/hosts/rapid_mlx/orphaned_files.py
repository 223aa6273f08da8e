"""Finds the unmatchable checkpoints that Rapid-MLX and qMLX leave in their cache directories.

Both write <request hash>/checkpoint-<tokens>.safetensors, and then a .json file beside it. A
checkpoint can match a prompt only if it also has a .tokens.bin file, which qMLX writes between the
two.
"""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import orjson

HOST_DIRECTORIES = {
    "Rapid-MLX": ".cache/rapid-mlx/kv_checkpoints",
    "qMLX": ".cache/qmlx/kv_checkpoints",
}
REQUEST_DIRECTORY_PATTERN = re.compile(r"[0-9a-f]{16}")
CHECKPOINT_FILE_PATTERN = re.compile(r"checkpoint-[0-9]+\.safetensors")
WRITE_GRACE_SECONDS = 3600  # a newer checkpoint without a .json may still get its key


class OrphanedFile(NamedTuple):
    path: Path
    nbytes: int

    def delete_files(self) -> None:
        self.path.unlink(missing_ok=True)
        self.path.with_suffix(".json").unlink(missing_ok=True)
        with suppress(OSError):  # the directory is not empty
            self.path.parent.rmdir()


def get_host_directories() -> dict[str, Path]:
    """Return each host's directory. The hosts ignore XDG_CACHE_HOME on every system."""
    return {host: Path.home() / directory for host, directory in HOST_DIRECTORIES.items()}


def find_orphaned_files(root: Path) -> list[OrphanedFile]:
    metadata_by_path = {
        checkpoint: _read_metadata(checkpoint)
        for checkpoint in sorted(root.glob("*/*"))
        if _is_checkpoint_file(checkpoint)
    }
    base_paths = {  # qMLX stores some checkpoints as a difference from another
        root / f"{metadata.get('base_hash')}/checkpoint-{metadata.get('base_offset')}.safetensors"
        for metadata in metadata_by_path.values()
    }
    orphaned_files = []
    for checkpoint, metadata in metadata_by_path.items():
        with suppress(FileNotFoundError):  # the host has just evicted it
            if checkpoint not in base_paths and _is_unkeyed(checkpoint, metadata):
                paths = [
                    path for path in (checkpoint, checkpoint.with_suffix(".json")) if path.exists()
                ]
                orphaned_files.append(
                    OrphanedFile(checkpoint, sum(path.stat().st_size for path in paths))
                )
    return orphaned_files


def _is_checkpoint_file(path: Path) -> bool:
    has_valid_name = REQUEST_DIRECTORY_PATTERN.fullmatch(
        path.parent.name
    ) and CHECKPOINT_FILE_PATTERN.fullmatch(path.name)
    return (
        bool(has_valid_name)
        and path.is_file()
        and not (path.is_symlink() or path.parent.is_symlink())
    )


def _read_metadata(checkpoint: Path) -> dict[str, Any]:
    with suppress(OSError, orjson.JSONDecodeError):
        if isinstance(metadata := orjson.loads(checkpoint.with_suffix(".json").read_bytes()), dict):
            return metadata
    return {}


def _is_unkeyed(checkpoint: Path, metadata: dict[str, Any]) -> bool:
    if checkpoint.with_suffix(".tokens.bin").exists() or metadata.get("tokens_key"):
        return False
    return bool(metadata) or time.time() - checkpoint.stat().st_mtime > WRITE_GRACE_SECONDS
