"""Counts the requests that were answered without the store, by reason."""

import threading
from collections import Counter
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from qmlx_plugins.chat.dialects import Json
from qmlx_plugins.types import Turn

if TYPE_CHECKING:
    from qmlx_plugins.engine.engine import Engine

HOOK_DISABLED = "no hook plans checkpoints"
MODEL_UNSUPPORTED = "the store does not support the model or the server's mode; see `status`"
NOT_LOOKED_UP = "the host answered without a cache lookup, as from its response cache"
LOOKUP_FAILED = "the store's lookup failed; the server's log has the error"
COMPRESSED = "PFlash compressed the prompt; pass --pflash off"
IMPORTED = "the host's own cache held more of the prompt"
UNSUPPORTED_MEDIA = "the store cannot resume its images or video"
_reasons: WeakKeyDictionary[Turn, str] = WeakKeyDictionary()


def set_bypass_reason(turn: Turn | None, reason: str) -> None:
    """Record why `turn` is left to the host. `reason` is one of the constants above."""
    if turn:
        _reasons[turn] = reason


class BypassCounter:
    """Counts ended turns by bypass reason. Thread-safe."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def record_turn(self, turn: Turn) -> None:
        if reason := self._get_reason(turn):
            with self._lock:
                self._counts[reason] += 1

    def create_report(self) -> list[Json]:
        """Return the counts since the server started, the most frequent reason first."""
        with self._lock:
            return [{"reason": key, "count": count} for key, count in self._counts.most_common()]

    def _get_reason(self, turn: Turn) -> str:
        """Return "" if the store served `turn`, or if `turn` ended before any lookup."""
        if reason := _reasons.get(turn):
            return reason
        if turn.tier != "host" and (turn.tokens is not None or turn.outcome != "finished"):
            return ""
        if not self._engine.policy.plans_checkpoints:
            return HOOK_DISABLED
        if not self._engine.is_caching:
            return MODEL_UNSUPPORTED
        return NOT_LOOKED_UP if turn.tokens is None else LOOKUP_FAILED
