"""Computes the keys that separate one model's checkpoints from another's."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import orjson
import xxhash
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from qmlx_plugins.engine.model import Ranks
from qmlx_plugins.hosts.common.legacy_code import is_legacy_code
from qmlx_plugins.hosts.common.model_code import find_model_code
from qmlx_plugins.store import file_format
from qmlx_plugins.store.file_format import ModelId
from qmlx_plugins.store.layers import CacheLayout, get_byte_view

HASH_BATCH_SIZE = 8  # arrays
_STARTED_AT = time.time()


@dataclass
class ModelOrigin:
    """Where a model came from, and what besides its weights decides what it computes."""

    directory: Path
    config: dict[str, Any]
    adapter: Path | None = None
    sharding: str = ""
    host: str = ""  # set for a host that runs model code of its own
    lane: str = ""  # set if the host can load other arrays from the same files
    preprocessors: Sequence[object] = ()  # objects besides the module whose code computes inputs
    legacy_config: dict[str, Any] | None = None  # `config` as release 0.2 hashed it, if different


class ModelIdentity:
    """The digests of a loaded model. Create it on the generation thread, on every rank."""

    def __init__(self, module: Any, origin: ModelOrigin, ranks: Ranks) -> None:
        weights = sorted(tree_flatten(module.parameters()), key=lambda pair: pair[0])
        self.weight_bytes: int = sum(array.nbytes for _, array in weights)
        placement = [ranks.rank, ranks.size, origin.sharding, origin.host]
        weight_hashes, file_hashes = _hash_weights(weights), _hash_model_files(origin)
        code = find_model_code([module, make_prompt_cache(module), *origin.preprocessors])
        code_hashes = [sorted(map(_hash_source_file, code.paths)), sorted(code.fragments)]
        settings = [origin.config, file_hashes]
        self.key = _compute_digest([weight_hashes, settings, placement, code_hashes])

        directories = [path.resolve() for path in (origin.directory, origin.adapter) if path]
        self._source = f"{origin.lane or 'text'}:{_compute_digest([directories, placement])}"
        weight_digests = map(_compute_digest, [weight_hashes, _stat_weight_files(directories)])
        self._weights = ":".join(weight_digests)

        self._legacy_key = ""
        custom_paths = set(origin.directory.absolute().glob("*.py"))  # these are in the legacy key
        if is_legacy_code((code.paths | code.server_paths) - custom_paths):
            legacy_settings = [origin.legacy_config or origin.config, file_hashes]
            self._legacy_key = _compute_digest([weight_hashes, legacy_settings, placement])

    def create_model_id(self, layout: CacheLayout, quantization: Sequence[int]) -> ModelId:
        """`quantization` is (first quantized position, group size, bits), or empty for plain KV."""
        key, legacy_key = (
            base
            and _compute_digest([file_format.VERSION, base, list(quantization), layout.signature])
            for base in (self.key, self._legacy_key)
        )
        return ModelId(key, self._source, self._weights, legacy_key)


def _compute_digest(value: object) -> str:
    data = orjson.dumps(value, default=str, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
    return xxhash.xxh3_128_hexdigest(data)


def _hash_model_files(origin: ModelOrigin) -> list[str]:
    """Hash custom model code and the adapter's settings."""
    paths = sorted(origin.directory.glob("*.py"))
    paths += origin.adapter.glob("adapter_config.json") if origin.adapter else []
    return [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in paths]


def _hash_source_file(path: Path) -> str:
    """Hash the file at `path`.

    A file that changed while the server ran may not hold the imported code, so its hash is then
    valid for this process only.
    """
    with suppress(OSError):
        digest = xxhash.xxh3_128_hexdigest(path.read_bytes())
        is_modified = _STARTED_AT < path.stat().st_mtime <= time.time()
        return f"{digest} {_STARTED_AT}" if is_modified else digest
    return f"unreadable {_STARTED_AT}"


def _stat_weight_files(directories: list[Path]) -> list[tuple[str, int, int]]:
    paths = sorted(path for directory in directories for path in directory.glob("*.safetensors"))
    stats = [(path.name, path.stat()) for path in paths if path.exists()]
    return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]


def _hash_weights(weights: list[tuple[str, Any]]) -> list[object]:
    """Hash the arrays in memory: they are what computes, and no file is read again."""
    hashes: list[object] = []
    views: list[memoryview] = []
    with ThreadPoolExecutor(min(HASH_BATCH_SIZE, os.cpu_count() or 1)) as pool:
        for start in range(0, len(weights), HASH_BATCH_SIZE):
            named_arrays = weights[start : start + HASH_BATCH_SIZE]
            batch = [(name, mx.contiguous(array)) for name, array in named_arrays if array.size]
            mx.eval(batch)
            views[:] = [get_byte_view(array) for _, array in batch]
            digests = pool.map(
                lambda index: xxhash.xxh3_128_hexdigest(views[index]), range(len(views))
            )
            hashes += [
                (name, array.shape, digest)
                for (name, array), digest in zip(batch, digests, strict=True)
            ]
    return hashes
