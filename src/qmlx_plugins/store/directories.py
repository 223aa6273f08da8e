"""The store's private directory inside `store.dir`, and file helpers for it."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

STORE_DIRECTORY_NAME = "qmlx-store.noindex"  # the suffix excludes it from Spotlight indexing
CACHEDIR_TAG = (
    "Signature: 8a477f597d28d172789f06886806bc55\n# A cache of qmlx-plugins. Safe to delete.\n"
)


def create_private_directory(store_directory: Path, name: str) -> Path:
    """Create and return the subdirectory `name`, with mode 0700 and excluded from backups."""
    root = store_directory / STORE_DIRECTORY_NAME
    store_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for directory in (root, root / name):
        directory.mkdir(mode=0o700, exist_ok=True)
    tag_path = root / "CACHEDIR.TAG"
    if not tag_path.exists():
        tag_path.touch(mode=0o600)
        tag_path.write_text(CACHEDIR_TAG)
        if sys.platform == "darwin":
            with suppress(OSError):
                command: list[str | Path] = ["tmutil", "addexclusion", root]
                subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return root / name


def get_change_time(directory: Path) -> int:
    """Return the ctime of `directory` in nanoseconds, or 0 if it is missing.

    It changes when a file is added or removed, and when the directory's permissions change.
    """
    try:
        return directory.stat().st_ctime_ns
    except (FileNotFoundError, NotADirectoryError):
        return 0


def replace_file(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically, with mode 0600."""
    descriptor, name = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
