"""The eviction order: unmatchable files first; shared prompts and the active conversation last."""

import math
import time
from enum import IntEnum, auto

from qmlx_plugins import hookimpl
from qmlx_plugins.config import Config
from qmlx_plugins.types import Entry, Write
from qmlx_plugins.types.roles import get_role_properties

MAX_SHARED_PROMPTS = 8  # the number of recently used system prompts that rank as SHARED


class RankClass(IntEnum):
    """Every entry of one class is evicted before any entry of the next."""

    UNMATCHABLE = auto()  # no prompt can match it
    STALE = auto()  # its conversation is now rendered differently
    REDUNDANT = auto()  # an old state that is close to the previous one
    NEVER_REUSED = auto()
    ORDINARY = auto()
    ACTIVE = auto()  # part of the most recently continued conversation
    SHARED = auto()  # a reused system prompt on disk
    PINNED = auto()  # a pinned prefix on disk


class Plugin:
    def __init__(self) -> None:
        self._is_restore_enabled = True

    @hookimpl
    def qmlx_config_changed(self, config: Config) -> None:
        self._is_restore_enabled = config.store.restore

    @hookimpl
    def qmlx_allow_write(self, write: Write) -> bool | None:
        return False if self._is_restore_enabled and not write.keyed else None

    @hookimpl
    def qmlx_rank_eviction(self, entries: list[Entry]) -> list[Entry]:
        now = time.time()
        usable = [entry for entry in entries if not entry.unmatchable]
        reused = [entry for entry in usable if entry.reused]
        active_used_at = max(
            (entry.used_at for entry in reused if entry.role != "system"), default=0.0
        )
        system_prompts = [entry for entry in reused if entry.role == "system"]
        shared = set(sorted(system_prompts, key=lambda entry: entry.used_at)[-MAX_SHARED_PROMPTS:])
        protected_timestamps = _select_protected_first_turns(usable, now)

        def classify_entry(entry: Entry) -> RankClass:
            if entry.unmatchable:
                return RankClass.UNMATCHABLE
            if entry.role == "pinned":
                return RankClass.PINNED if entry.tier == "disk" else RankClass.ORDINARY
            if entry.stale or entry.spare:
                return RankClass.STALE if entry.stale else RankClass.REDUNDANT
            if entry in shared and entry.tier == "disk":
                return RankClass.SHARED
            if entry.reused and entry.used_at >= active_used_at:
                return RankClass.ACTIVE
            is_protected = entry.used_at in protected_timestamps and entry.role != "ahead"
            return RankClass.ORDINARY if entry.reused or is_protected else RankClass.NEVER_REUSED

        classes = {entry: classify_entry(entry) for entry in entries}
        for entry, rank_class in classes.items():
            entry.rank_class = rank_class.name.lower()
        return sorted(entries, key=lambda entry: (classes[entry], _compute_sort_key(entry, now)))


def _select_protected_first_turns(entries: list[Entry], now: float) -> set[float]:
    """Return the `used_at` of the newest entry, and of the longest recent first turn.

    A first turn has had no chance of reuse, so these two do not rank as NEVER_REUSED.
    """
    newest_used_at = max((entry.used_at for entry in entries), default=0.0)
    first_turns = (
        entry for entry in entries if not (entry.reused or entry.stale or entry.role == "ahead")
    )
    costliest = max(
        first_turns,
        key=lambda entry: entry.reach / (1e-3 + _get_age_seconds(entry, now)) ** 0.25,
        default=None,
    )
    return {newest_used_at, costliest.used_at if costliest else newest_used_at}


def _compute_sort_key(entry: Entry, now: float) -> tuple[float, ...]:
    """Return the order of `entry` within its rank class; the lowest is evicted first."""
    age_seconds = _get_age_seconds(entry, now)
    if entry.tier == "memory":
        # One KV buffer serves all of a conversation's states, so the latest is evicted last.
        return -age_seconds, get_role_properties(entry.role).resume_priority, entry.position
    # Long conversations age more slowly. Within one, later checkpoints are evicted first.
    return -age_seconds / math.log2(2 + entry.reach), -entry.position


def _get_age_seconds(entry: Entry, now: float) -> float:
    return max(0.0, now - entry.used_at)
