"""The servers that the benchmarks compare, and the interpreter that runs each."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.results import PATCHED_SUFFIX
from qmlx_plugins.hosts.registry import HOSTS

FORK_COMMAND = (
    *("qmlx", "--no-telemetry", "serve", "{model}", "--host", "127.0.0.1", "--port", "{port}"),
    *("--text-only", "--pflash", "off", "--served-model-name", "default_model"),
)
FORK_ENV = {
    "DELTA_CHECKPOINTS_ENABLED": "1",
    "HF_HUB_OFFLINE": "1",
    "QMLX_DISABLE_VERSION_CHECK": "1",
    "QMLX_MODEL_MIRROR": "",
    "QMLX_TELEMETRY": "0",
}
VLM_COMMAND = ("mlx_vlm.server", "--model", "{model}", "--host", "127.0.0.1", "--port", "{port}")


class Peer(NamedTuple):
    """A server's command, and the interpreter that runs it (None if it is not installed)."""

    command: tuple[str, ...]
    python: str | None
    has_vision_tower: bool = False
    env: dict[str, str] | None = None


SETUP_PYTHON = Path(__file__).parents[1] / ".venv-rapid-mlx/bin/python"  # from scripts/setup
DEFAULT_RAPID_PYTHON = str(SETUP_PYTHON) if SETUP_PYTHON.exists() else None
RAPID = Peer(
    HOSTS["rapid-mlx"].serve_command, os.environ.get("QMLX_RAPID_PYTHON", DEFAULT_RAPID_PYTHON)
)
PATCHABLE = {
    "mlx-lm": Peer(
        HOSTS["mlx-lm"].serve_command, os.environ.get("QMLX_MLX_LM_PYTHON", sys.executable)
    ),
    "rapid-text": RAPID,
    "rapid-vision": RAPID._replace(has_vision_tower=True),
}
PEERS = PATCHABLE | {f"{name}{PATCHED_SUFFIX}": peer for name, peer in PATCHABLE.items()}
PEERS["qMLX"] = Peer(FORK_COMMAND, os.environ.get("QMLX_FORK_PYTHON"), env=FORK_ENV)
PEERS["mlx-vlm"] = Peer(VLM_COMMAND, os.environ.get("QMLX_VLM_PYTHON"), True, {"APC_ENABLED": "1"})
