"""Private JSON Lines files, for plugins that record the text of prompts and replies."""

import json
import os
import threading
from pathlib import Path

from qmlx_plugins.support.paths import DIRECTORIES

MAX_BYTES = 256 << 20
_lock = threading.Lock()


def append(name: str, record: object, *, max_bytes: int = MAX_BYTES) -> Path:
    """Append `record` to `name`.jsonl in the user's state directory, and return the path.

    Only the user can read it. A file that would exceed `max_bytes` is renamed to `name`.old.jsonl,
    replacing the previous one.
    """
    path = DIRECTORIES.user_state_path / f"{name}.jsonl"
    line = f"{json.dumps(record)}\n".encode()
    with _lock:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path.exists() and path.stat().st_size + len(line) > max_bytes:
            path.replace(path.with_suffix(".old.jsonl"))
        with open(path, "ab", opener=lambda file, flags: os.open(file, flags, 0o600)) as stream:
            stream.write(line)
    return path
