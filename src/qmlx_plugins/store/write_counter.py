"""Counts the bytes written to a store today, across restarts and the servers that share it."""

import os
from contextlib import suppress
from datetime import date
from pathlib import Path

from qmlx_plugins.store import directories

FILENAME = "written-today"


def read_bytes_today(store_directory: Path) -> int:
    with suppress(OSError, ValueError):
        day, nbytes = _get_path(store_directory).read_text().split()
        return int(nbytes) if day == date.today().isoformat() else 0
    return 0


def add_written_bytes(store_directory: Path, nbytes: int) -> None:
    """Add `nbytes` to today's count. Call with the store's lock held.

    The line has a fixed length and is overwritten in place, so a reader never sees it truncated.
    """
    line = f"{date.today().isoformat()} {read_bytes_today(store_directory) + nbytes:20d}\n".encode()
    with suppress(OSError):
        descriptor = os.open(_get_path(store_directory), os.O_WRONLY | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.write(line)


def _get_path(store_directory: Path) -> Path:
    return store_directory / directories.STORE_DIRECTORY_NAME / FILENAME
