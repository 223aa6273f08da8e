"""Reads the headers of a store's files, and detects the files that are unusable."""

import errno
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from qmlx_plugins.store import file_format
from qmlx_plugins.store.file_format import (
    CheckpointFile,
    CorruptFileError,
    FormatVersionError,
    ModelId,
)
from qmlx_plugins.store.health import Progress

UNREADABLE = "it cannot be read"
TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # not caused by the file
HEADER_COST_BYTES = 256 << 10  # the progress that reading one header counts as


def scan_files(
    directory: Path, names: Iterable[str], progress: Progress
) -> dict[CheckpointFile, str]:
    """Map each checkpoint file among `names` to the reason why it is unmatchable, or to ""."""
    reasons: dict[CheckpointFile, str] = {}
    for name in filter(file_format.FILENAME_PATTERN.fullmatch, names):
        with suppress(FormatVersionError, FileNotFoundError):
            reasons.update([_scan_file(directory, name)])
        progress(HEADER_COST_BYTES)
    return reasons


def _scan_file(directory: Path, name: str) -> tuple[CheckpointFile, str]:
    try:
        if name.endswith(".tmp"):
            raise CorruptFileError("it was never finished")
        return file_format.read_header(directory, name), ""
    except CorruptFileError as error:
        reason = str(error)
    except OSError as error:
        if error.errno in (*TRANSIENT_ERRORS, errno.ENOENT):
            raise
        reason = UNREADABLE
    stat = (directory / name).lstat()
    file = CheckpointFile(ModelId(""), name=name, nbytes=stat.st_size, used_at=stat.st_mtime)
    return file, reason
