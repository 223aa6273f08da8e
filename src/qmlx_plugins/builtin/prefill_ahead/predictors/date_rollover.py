"""Predicts the next turn with today's date, if the preamble has an earlier one."""

import time
from contextlib import suppress
from dataclasses import replace

import regex

from qmlx_plugins.builtin.prefill_ahead import dates
from qmlx_plugins.builtin.prefill_ahead.predictors.next_turn import (
    MISSES_TO_STOP,
    expects_next_turn,
    predict_next_turn,
)
from qmlx_plugins.builtin.prefill_ahead.profile import ClientBehavior, ClientProfile
from qmlx_plugins.config.schema import StabilityConfig
from qmlx_plugins.types import Guess, Turn

PATTERN_TIMEOUT_SECONDS = 0.05


class DateRolloverPredictor:
    def __init__(self, settings: StabilityConfig) -> None:
        self._settings = settings

    def predict_prompts(self, turn: Turn, profile: ClientProfile) -> list[Guess]:
        is_enabled = profile.behavior.refreshes_date and profile.miss_count < MISSES_TO_STOP
        changes = self._find_date_changes(turn, time.time()) if is_enabled else []
        if not (changes and expects_next_turn(turn)):
            return []
        prediction = predict_next_turn(turn, profile.behavior)[0]
        return [replace(prediction, edits=[(change.old, change.new) for change in changes])]

    def learn_behavior(
        self, behavior: ClientBehavior, previous: Turn, turn: Turn
    ) -> ClientBehavior:
        """`turn` continues `previous` with more messages."""
        if not (changes := self._find_date_changes(previous, turn.started_at)):
            return behavior
        preamble = "\n".join(dates.list_preamble_texts(turn.chat))
        return replace(behavior, refreshes_date=any(each.old not in preamble for each in changes))

    def _find_date_changes(self, turn: Turn, now: float) -> list[dates.DateChange]:
        """Return how the dates in the preamble change by `now`, unless a setting freezes them."""
        if self._settings.append_only:
            return []
        changes = dates.find_date_changes(turn.chat, turn.started_at, now)
        return [change for change in changes if not self._is_pinned(change.line)]

    def _is_pinned(self, line: str) -> bool:
        with suppress(TimeoutError):  # the stability plugin disables such a pattern, and logs it
            return any(
                regex.search(pattern, line, timeout=PATTERN_TIMEOUT_SECONDS)
                for pattern in self._settings.pin_lines
            )
        return False
