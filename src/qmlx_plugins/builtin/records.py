"""A key-value store with one private JSON file per record. An invalid record reads as missing."""

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter

from qmlx_plugins.store.record_files import get_record_files

T = TypeVar("T")


class RecordStore(Generic[T]):
    """Keeps about `limit` records in memory, and on disk if `store_directory` is set. Thread-safe.

    Values are cached by reference and written asynchronously, so callers must not mutate them.
    """

    def __init__(
        self, record_type: type[T], store_directory: Path | None, name: str, limit: int
    ) -> None:
        self._adapter = TypeAdapter(record_type)
        self._name = name
        self._limit = limit
        self._cached_values: dict[str, T] = {}  # least recently used first
        self._generation = 0  # the files' generation for which `_cached_values` is valid
        self._lock = threading.Lock()
        self._files = get_record_files(store_directory) if store_directory else None
        if self._files:
            self._files.limits[name] = limit

    def get(self, key: str) -> T | None:
        with self._lock:
            self._drop_cleared()
            generation = self._generation
            if key in self._cached_values:
                return self._cache_value(key, self._cached_values[key])
        if data := self._files and self._files.read_record(self._name, key):
            with suppress(ValueError, RecursionError):
                value = self._adapter.validate_python(json.loads(data))
                with self._lock:
                    self._drop_cleared()
                    if generation == self._generation:
                        return self._cache_value(key, self._cached_values.get(key, value))
        return None

    def put(self, key: str, value: T) -> None:
        def encode_value() -> bytes:
            return json.dumps(self._adapter.dump_python(value)).encode()

        with self._lock:
            self._drop_cleared()
            self._cache_value(key, value)
            if self._files:
                self._files.write_record(self._name, key, encode_value)

    def remove(self, key: str) -> None:
        with self._lock:
            self._cached_values.pop(key, None)
            if self._files:
                self._files.write_record(self._name, key, None)

    def _drop_cleared(self) -> None:
        """Empty the in-memory cache after `cache clear`."""
        if self._files and self._generation != (generation := self._files.generation):
            self._cached_values = {}
            self._generation = generation

    def _cache_value(self, key: str, value: T) -> T:
        self._cached_values.pop(key, None)
        self._cached_values[key] = value
        if len(self._cached_values) > self._limit:
            del self._cached_values[next(iter(self._cached_values))]
        return value
