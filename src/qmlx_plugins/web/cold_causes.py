"""Groups cold turns by cause and client, with the suggested setting for each group."""

import threading
import tomllib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace

from qmlx_plugins.chat.dialects import Json
from qmlx_plugins.chat.divergence.patterns import format_toml_list
from qmlx_plugins.chat.rules import APPEND_ONLY, RULES
from qmlx_plugins.config.schema import StabilityConfig
from qmlx_plugins.types import Cold

MAX_COLD_TURNS = 50
MAX_CAUSES = 200
SUMMED_FIELDS = ("lost_tokens", "lost_seconds", "append_only_tokens")
CLIENT_ONLY_FIX = "Only the client's authors can fix this. `qmlx-plugins why --verbose` says how."


class ColdCauseTracker:
    """The cold turns and their causes. Thread-safe. `settings` returns the current settings."""

    def __init__(self, settings: Callable[[], StabilityConfig]) -> None:
        self._get_settings = settings
        self._turns: deque[Json] = deque(maxlen=MAX_COLD_TURNS)
        self._causes: dict[tuple[str | None, ...], Json] = {}
        self._lock = threading.Lock()

    def record_turn(self, cold: Cold, summary: Json) -> None:
        """Add a turn with the diagnosis `cold`. `summary` is its result from `summarize_turn`."""
        if self._get_settings().append_only:  # it was on and did not help, so do not suggest it
            setting = None if cold.setting == APPEND_ONLY else cold.setting
            cold = replace(cold, setting=setting, append_only_tokens=0)
        entry = summary | asdict(cold) | {"user_fix": _get_user_fix(cold)}
        patterns = None if cold.setting == APPEND_ONLY else cold.setting
        key = cold.kind, cold.code or cold.summary, patterns or cold.subject, summary.get("client")
        with self._lock:
            self._turns.appendleft(entry)
            self._causes[key] = _merge_cause(self._causes.get(key, {}), entry)
            if len(self._causes) > MAX_CAUSES:
                del self._causes[
                    min(self._causes, key=lambda cause_key: self._causes[cause_key]["lost_tokens"])
                ]

    def build_report(self, is_plugin_enabled: bool = True) -> Json:
        """Return `turns`, newest first, and `causes`, costliest first. Both quote prompts.

        No setting is `in_force` unless the stability plugin is enabled (`is_plugin_enabled`).
        """
        with self._lock:
            turns, causes = list(self._turns), list(self._causes.values())
        settings = self._get_settings()
        causes.sort(key=lambda cause: -cause["lost_tokens"])
        avoidable_tokens = sum(cause["append_only_tokens"] for cause in causes)
        overrides = {} if is_plugin_enabled else {"in_force": False}
        return {
            "turns": [
                turn | merge_setting(turn["setting"], settings) | overrides for turn in turns
            ],
            "causes": [cause | overrides for cause in _merge_settings(causes, settings)],
            "append_only": merge_setting(APPEND_ONLY, settings)
            | overrides
            | {"tokens": avoidable_tokens},
        }


def _get_user_fix(cold: Cold) -> str:
    """Return the advice for the user, or "" if the suggested setting is the only advice."""
    if cold.user_fix:
        return cold.user_fix
    if cold.kind != "prompt" or cold.code not in RULES:  # a plugin's advice is shown as it is
        return cold.fix
    return "" if cold.setting else CLIENT_ONLY_FIX


def _merge_settings(causes: list[Json], settings: StabilityConfig) -> Iterator[Json]:
    """Yield each cause with a `merged_setting` that includes the patterns of earlier causes.

    `replaced_key` names the key if `settings` or an earlier cause sets it already.
    """
    accumulated = settings
    for cause in causes:
        own_setting = merge_setting(cause["setting"], settings)
        merged_setting, replaced_key = own_setting["setting"], None
        if merged_setting and not own_setting["in_force"]:
            merged_setting = merge_setting(merged_setting, accumulated)["setting"]
            update = tomllib.loads(merged_setting)
            replaced_key = next(iter(accumulated.model_fields_set & update.keys()), None)
            accumulated = accumulated.model_copy(update=update)
        yield cause | own_setting | {"merged_setting": merged_setting, "replaced_key": replaced_key}


def _merge_cause(cause: Json, turn: Json) -> Json:
    """Return the fields of `turn`, with `SUMMED_FIELDS` and `count` added to those of `cause`."""
    sums = {name: cause.get(name, 0) + turn.get(name, 0) for name in SUMMED_FIELDS}
    setting = turn["setting"] or cause.get("setting")
    return turn | sums | {"count": cause.get("count", 0) + 1, "setting": setting}


def merge_setting(setting: str | None, settings: StabilityConfig) -> Json:
    """Add the patterns in `settings` to the line `setting`, since TOML allows a key only once."""
    try:
        ((key, suggested),) = tomllib.loads(setting or "").items()
        current = getattr(settings, key)
        if isinstance(suggested, list):
            suggested = [*current, *(pattern for pattern in suggested if pattern not in current)]
            setting = format_toml_list(key, suggested)
    except (ValueError, AttributeError, TypeError):  # no setting, or a plugin's invalid one
        return {"setting": None, "in_force": False}
    return {"setting": setting, "in_force": suggested == current}
