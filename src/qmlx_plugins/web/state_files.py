"""Figures that outlive a restart: each model's prefill speed, and today's prefill time."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from typing import Generic, TypeVar

from pydantic import BaseModel, TypeAdapter

from qmlx_plugins.chat.dialects import Json
from qmlx_plugins.support.paths import DIRECTORIES
from qmlx_plugins.types import Cold

T = TypeVar("T")
SPEEDS_FILENAME = "speeds.json"
TODAY_FILENAME = "today.json"


class StateFile(Generic[T]):
    """A JSON object in the user's state directory. Thread-safe.

    It is read on construction and written in the background. A write replaces only its own key, so
    servers can share the file. An invalid file counts as empty.
    """

    def __init__(self, filename: str, schema: type[dict[str, T]]) -> None:
        self._path = DIRECTORIES.user_state_path / filename
        self._adapter = TypeAdapter(schema)
        self._values = self._read_file()
        self._writer = ThreadPoolExecutor(1, "qmlx-state")

    def get_value(self, key: str) -> T | None:
        return self._values.get(key)

    def set_value(self, key: str, value: T) -> None:
        if value != self._values.get(key):
            self._values[key] = value
            with suppress(RuntimeError):  # the interpreter is exiting
                self._writer.submit(self._write_file, key)

    def _read_file(self) -> dict[str, T]:
        with suppress(OSError, ValueError):
            return self._adapter.validate_python(json.loads(self._path.read_bytes()))
        return {}

    def _write_file(self, key: str) -> None:
        temporary_path = self._path.with_suffix(f".json.{os.getpid()}")
        values = self._read_file() | {key: self._values[key]}
        with suppress(OSError):
            temporary_path.write_bytes(self._adapter.dump_json(values))
            temporary_path.replace(self._path)


class _Day(BaseModel):
    day: date
    saved_seconds: float = 0.0
    lost_seconds: dict[str, float] = {}  # by `ColdKind`


class DailyTotals:
    """The prefill time saved and lost on `host` since local midnight. One thread adds at a time."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._file = StateFile(TODAY_FILENAME, dict[str, _Day])

    def add_turn(self, saved_seconds: float, cold: Cold | None, lost_seconds: float) -> None:
        totals = self._get_totals().model_copy(deep=True)
        totals.saved_seconds += saved_seconds
        if cold:
            totals.lost_seconds[cold.kind] = totals.lost_seconds.get(cold.kind, 0) + lost_seconds
        self._file.set_value(self._host, totals)

    def build_report(self) -> Json:
        """Return the totals. `lost` lists the costliest kind first."""
        totals = self._get_totals()
        lost = sorted(totals.lost_seconds.items(), key=lambda item: -item[1])
        return {
            "saved_seconds": totals.saved_seconds,
            "lost": [{"kind": kind, "seconds": seconds} for kind, seconds in lost],
        }

    def _get_totals(self) -> _Day:
        totals, today = self._file.get_value(self._host), date.today()
        return totals if totals and totals.day == today else _Day(day=today)
