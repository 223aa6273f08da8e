"""The settings that affect Rapid-MLX's numerical results, and the modes that bypass the store."""

import importlib.metadata
import os
import re
from pathlib import Path
from typing import Any

from qmlx_plugins.hosts.common.model_identity import ModelOrigin
from qmlx_plugins.support import problems

KERNEL_SWITCH = re.compile(r"RAPID_MLX_(AFFINE|COMPILED|DSV|FP8|GDN|LANE|MLA|MOE|QSA|QWEN)")

# The modes that use the host's own cache, and how a user avoids each.
COMPRESSED = "prompts that PFlash compresses"
QUANTIZED = "quantised KV"
OTHER_CACHE = "a server whose prefix cache is paged, legacy or off"
COMPRESSED_IF_COLD = "compression by uncached length"
STREAMED = "a model whose weights stay on disk"
RESOLUTIONS = {
    COMPRESSED: "pass --pflash off",
    QUANTIZED: "drop --kv-cache-dtype, --kv-cache-quantization and --reasoning",
    OTHER_CACHE: "drop --use-paged-cache, --no-memory-aware-cache and --disable-prefix-cache",
    COMPRESSED_IF_COLD: "drop --pflash-threshold-basis uncached",
    STREAMED: "drop --disk-stream and unset RAPID_MLX_QWEN4_PLE_NVME",
}


def report_fallback(mode: str) -> None:
    """Log once that `mode` uses the host's cache, and show it in `status`."""
    text = f"leaves {mode} to the host's own cache. To use the store, {RESOLUTIONS[mode]}."
    # Compression depends on the request. The other modes follow from the server's flags.
    until = problems.after_recovery() if mode == COMPRESSED else problems.after_restart()
    problems.report_problem(mode, text, until=until)


def find_unsupported_mode(host: Any, scheduler: Any) -> str | None:
    """Return the mode that prevents all of this model's requests from using the store, if any."""
    config, compression = scheduler.config, scheduler.config.pflash_config
    quantizes_kv = config.kv_cache_quantization and not config.kv_cache_turboquant
    reasons = {
        QUANTIZED: quantizes_kv and not scheduler._kv_quant_live_disabled,
        OTHER_CACHE: scheduler.memory_aware_cache is None,
        # In this mode, the contents of the host's cache decide whether a prompt is compressed.
        COMPRESSED_IF_COLD: compression.mode == "auto"
        and compression.threshold_basis == "uncached",
        STREAMED: getattr(host, "_enable_disk_stream", False)
        or os.environ.get("RAPID_MLX_QWEN4_PLE_NVME"),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def create_origin(source: str, matmul: str | None) -> ModelOrigin:
    """Describe the model in `source`, with the variables and `matmul` that select its kernels."""
    directory = Path(source)
    config = directory / "config.json"
    settings = {
        "config": config.read_bytes().hex() if config.is_file() else None,
        "switches": {
            name: value for name, value in os.environ.items() if KERNEL_SWITCH.match(name)
        },
        "matmul": matmul,
    }
    legacy_settings = settings | {"version": importlib.metadata.version("rapid-mlx")}
    return ModelOrigin(directory, settings, host="rapid-mlx", legacy_config=legacy_settings)
