"""Logs which checkpoint left which tier, and why. No line contains prompt text."""

import logging
import math
import time

from qmlx_plugins.support.errors import log
from qmlx_plugins.types import Entry, Role

MAX_INFO_LINES = 20  # per tier and window; further evictions are logged at DEBUG
WINDOW_SECONDS = 60


class EvictionLog:
    """The rate-limited log of one tier. Only one thread at a time may use it."""

    def __init__(self) -> None:
        self._window_ends_at = -math.inf
        self._line_count = 0

    def record_eviction(self, entry: Entry, reason: str, *, is_on_disk: bool = False) -> None:
        """Log that `entry` was evicted. `is_on_disk` says that a request can still restore it."""
        if (now := time.monotonic()) >= self._window_ends_at:
            self._window_ends_at, self._line_count = now + WINDOW_SECONDS, 0
        self._line_count += 1
        if self._line_count == MAX_INFO_LINES + 1:
            log.info(
                "evicted from %s: over %d checkpoints in a minute; the rest are logged at DEBUG",
                entry.tier,
                MAX_INFO_LINES,
            )
        level = logging.INFO if self._line_count <= MAX_INFO_LINES else logging.DEBUG
        if log.isEnabledFor(level):
            log.log(level, "%s", _format_eviction(entry, reason, is_on_disk))


def log_removal(role: Role, position: int, reason: str) -> None:
    """Log at DEBUG that a checkpoint left memory in the normal course of its conversation."""
    log.debug("removed from memory: role=%s position=%d; reason: %s", role, position, reason)


def format_megabytes(nbytes: int) -> str:
    return f"{nbytes / 10**6:,.1f} MB"


def _format_eviction(entry: Entry, reason: str, is_on_disk: bool) -> str:
    fields: dict[str, object] = {"role": entry.role, "position": entry.position}
    if entry.unmatchable:  # it may be a KV file or a damaged file, which have no role
        fields = {"unmatchable": repr(entry.unmatchable)}
    if entry.rank_class:
        fields["rank"] = entry.rank_class
    if not entry.stale:  # the `used_at` of a stale entry is a marker, not a time
        fields["unused"] = f"{max(0.0, time.time() - entry.used_at):.0f}s"
    if entry.tier == "memory":
        fields["on_disk"] = "yes" if is_on_disk else "no"
    description = " ".join(f"{name}={value}" for name, value in fields.items())
    return f"evicted from {entry.tier}: {description}; reason: {reason}"
