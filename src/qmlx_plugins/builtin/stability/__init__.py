"""The `stability` plugin: diagnoses cold turns, and applies the `[stability]` settings."""

import logging
from contextlib import suppress
from weakref import WeakKeyDictionary

from qmlx_plugins import hookimpl
from qmlx_plugins.builtin.stability import edits
from qmlx_plugins.builtin.stability.append_only import AppendOnly
from qmlx_plugins.builtin.stability.diagnosis import (
    MIN_LOST_TOKENS,
    PreviousTurn,
    diagnose_cold_turn,
)
from qmlx_plugins.builtin.stability.patterns import PatternSetting
from qmlx_plugins.builtin.stability.pins import LinePinner
from qmlx_plugins.builtin.stability.side_requests import (
    diagnose_one_shot_request,
    diagnose_summary_request,
)
from qmlx_plugins.builtin.stability.turn_records import TurnRecordStore
from qmlx_plugins.config import Config
from qmlx_plugins.config.schema import StabilityConfig
from qmlx_plugins.support.errors import InputError, log
from qmlx_plugins.types import Cold, Request, Turn


class Plugin:
    """The hooks run on several threads. A config change replaces attributes, never mutates them."""

    def __init__(self) -> None:
        self._settings = StabilityConfig()
        # The turns that the engine still holds, oldest first, with the settings of each. Only the
        # generation thread uses it.
        self._turn_settings: WeakKeyDictionary[Turn, StabilityConfig] = WeakKeyDictionary()
        self._drop_patterns = PatternSetting("drop_lines", [])
        self._pin_patterns = PatternSetting("pin_lines", [])
        self._pins = LinePinner(None)
        self._append_only = AppendOnly(None)
        self._turn_records: TurnRecordStore | None = None

    @hookimpl
    def qmlx_config_changed(self, config: Config) -> None:
        # `store.restore` and `store.dir` change only with a restart.
        if config.store.restore and self._turn_records is None:
            self._pins = LinePinner(config.store.dir)
            self._turn_records = TurnRecordStore(config.store.dir)
            self._append_only = AppendOnly(config.store.dir)
        if config.stability != self._settings:
            self._drop_patterns = PatternSetting("drop_lines", config.stability.drop_lines)
            self._pin_patterns = PatternSetting("pin_lines", config.stability.pin_lines)
            self._settings = config.stability

    @hookimpl
    def qmlx_prepare_request(self, request: Request) -> None:
        if drop_matcher := self._drop_patterns.create_matcher():
            request.messages = edits.drop_system_lines(request.messages, drop_matcher)
        if pin_matcher := self._pin_patterns.create_matcher():
            with suppress(InputError):  # the host rejects the malformed request
                self._pins.rewrite_request(request, pin_matcher)
        if self._settings.sort_tools and isinstance(request.tools, list):
            request.tools = edits.sort_tools(request.tools)
        if self._settings.append_only:
            with suppress(InputError):
                self._append_only.rewrite_request(request)

    @hookimpl
    def qmlx_turn_started(self, turn: Turn) -> None:
        self._pins.turns.start_turn(turn)
        self._append_only.turns.start_turn(turn)
        self._turn_settings[turn] = self._settings
        # A `qmlx_pin` request prefills its prompt again on purpose.
        if turn.request.pin or turn.prompt_tokens - turn.cached_tokens <= MIN_LOST_TOKENS:
            return
        if cold := self._diagnose_turn(turn):
            turn.cold = cold
            turn.cause = turn.cause or f"{cold.code} {cold.summary}".strip()
            _log_cold_turn(turn.uid, cold)

    @hookimpl
    def qmlx_turn_ended(self, turn: Turn) -> None:
        self._pins.turns.end_turn(turn)
        self._append_only.turns.end_turn(turn)
        if self._turn_records and turn.prompt_tokens > MIN_LOST_TOKENS:
            self._turn_records.save_turn(turn, self._settings)

    def _diagnose_turn(self, turn: Turn) -> Cold | None:
        previous = self._find_previous_turn(turn)
        cold = diagnose_cold_turn(previous, turn, self._settings) if previous else None
        recent_turns = [
            other
            for other in reversed(list(self._turn_settings))
            if other is not turn
            and other.model == turn.model
            and other.request.client == turn.request.client
        ]
        return (
            diagnose_summary_request(turn, recent_turns, cold)
            or cold
            or diagnose_one_shot_request(turn, recent_turns)
        )

    def _find_previous_turn(self, turn: Turn) -> PreviousTurn | None:
        if previous := turn.previous:
            settings = self._turn_settings.get(previous, self._settings)
            return PreviousTurn.from_turns(previous, turn, settings)
        if self._turn_records is None:
            return None
        return self._turn_records.find_previous_turn(turn)


def _log_cold_turn(uid: int, cold: Cold) -> None:
    rule = f" rule={cold.code}" if cold.code else ""
    message = "" if cold.message is None else f" message={cold.message}"
    log.log(
        logging.WARNING if cold.kind == "prompt" else logging.INFO,
        "uid=%d COLD lost=%d cause=%s%s%s: %s See `qmlx-plugins why`.",
        *(uid, cold.lost_tokens, cold.kind, rule, message, cold.summary),
    )
