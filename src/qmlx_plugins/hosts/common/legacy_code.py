"""Decides whether checkpoints of release 0.2 were computed by the code that is loaded now."""

import base64
import hashlib
import importlib.metadata
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

DISTRIBUTIONS = ("mlx-lm", "mlx-vlm", "rapid-mlx")
# A legacy key holds the versions of the other two. For mlx-lm it holds none, so checkpoints are
# attributed to the versions that release 0.2 supported.
NEWEST_MLX_LM = (0, 32, 2)


def is_legacy_code(paths: Iterable[Path]) -> bool:
    """Return whether all `paths` are unmodified files of installed, supported distributions."""
    records = "".join(map(_read_record, DISTRIBUTIONS))
    try:
        return all(f",sha256={_hash_file(path)}," in records for path in paths)
    except OSError:
        return False


def _read_record(name: str) -> str:
    """Return the distribution's list of installed files and their hashes."""
    with suppress(importlib.metadata.PackageNotFoundError):
        distribution = importlib.metadata.distribution(name)
        version = tuple(map(int, re.findall(r"\d+", distribution.version)[:3]))
        if name != "mlx-lm" or version <= NEWEST_MLX_LM:
            return distribution.read_text("RECORD") or ""
    return ""


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256(path.read_bytes()).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")
