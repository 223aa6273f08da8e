"""Aggregates ended turns. It stores summaries, because a `Turn` holds its whole prompt."""

import copy
import threading
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from qmlx_plugins.chat.dialects import Json
from qmlx_plugins.types import Cold, Turn
from qmlx_plugins.web.cold_causes import ColdCauseTracker
from qmlx_plugins.web.waits import describe_wait

MAX_RECENT_TURNS = 50
MAX_CLIENT_LENGTH = 60
MIN_TIMED_TOKENS = 128  # a shorter prefill measures the fixed cost of a request, not speed


@dataclass
class Totals:
    """The sums over all turns since the server started."""

    outcomes: Counter[str] = field(default_factory=Counter)
    cold_turns: Counter[str] = field(default_factory=Counter)  # by kind
    lost_tokens: Counter[str] = field(default_factory=Counter)
    cached_tokens: int = 0
    prefilled_tokens: int = 0
    timed_tokens: int = 0
    prefill_seconds: float = 0.0  # of the timed tokens
    decoded_tokens: int = 0
    decode_seconds: float = 0.0
    first_token_count: int = 0
    first_token_seconds: float = 0.0
    prediction_count: int = 0
    correct_prediction_count: int = 0

    def add_turn(self, turn: Turn) -> None:
        prefilled = count_prefilled_tokens(turn)
        self.outcomes[str(turn.outcome)] += 1
        self.cached_tokens += turn.cached_tokens
        self.prefilled_tokens += prefilled
        self.prediction_count += turn.guessed is not None
        self.correct_prediction_count += bool(turn.guessed)
        if cold := get_final_diagnosis(turn):
            self.cold_turns[cold.kind] += 1
            self.lost_tokens[cold.kind] += cold.lost_tokens
        if prefilled >= MIN_TIMED_TOKENS and turn.prefill_seconds:
            self.timed_tokens += prefilled
            self.prefill_seconds += turn.prefill_seconds
        if turn.first_token_seconds is None:
            return
        self.first_token_count += 1
        self.first_token_seconds += turn.first_token_seconds
        self.decoded_tokens += max(0, turn.reply_tokens - 1)  # the prefill yields the first
        self.decode_seconds += turn.decode_seconds

    @property
    def prefill_speed(self) -> float | None:
        return _divide_or_none(self.timed_tokens, self.prefill_seconds)

    def build_report(self, stored_speed: float | None = None) -> Json:
        """Return the figures, with None if unmeasured. `stored_speed` is from the last run."""
        speed = self.prefill_speed or stored_speed
        return {
            "turns": self.outcomes.total(),
            "cold_turns": self.cold_turns.total(),
            "cached_tokens": self.cached_tokens,
            "prefilled_tokens": self.prefilled_tokens,
            "cached_share": _divide_or_none(
                self.cached_tokens, self.cached_tokens + self.prefilled_tokens
            ),
            "prefill_tokens_per_second": speed,
            "decode_tokens_per_second": _divide_or_none(self.decoded_tokens, self.decode_seconds),
            "estimated_seconds_saved": _divide_or_none(self.cached_tokens, speed or 0),
        }


class TurnHistory:
    """The totals, the latest turns and the latest long waits. Thread-safe."""

    def __init__(self, causes: ColdCauseTracker) -> None:
        self._totals = Totals()
        self._recent: deque[Json] = deque(maxlen=MAX_RECENT_TURNS)
        self._waits: deque[Json] = deque(maxlen=MAX_RECENT_TURNS)
        self.causes = causes
        self._lock = threading.Lock()

    def record_turn(self, turn: Turn, open_turns: Iterable[Turn] = ()) -> None:
        """Add the ended `turn`. It may have waited for one of `open_turns`."""
        summary, cold = summarize_turn(turn), get_final_diagnosis(turn)
        clients = {other.uid: get_client_name(other) for other in open_turns}
        with self._lock:
            clients |= {other["uid"]: other["client"] for other in self._recent}
            if wait := describe_wait(turn, summary, cold, clients.get(turn.waited_for or 0, "")):
                self._waits.appendleft(wait)
            self._totals.add_turn(turn)
            self._recent.appendleft(summary)
        if cold:
            self.causes.record_turn(cold, summary)

    def get_totals(self) -> Totals:
        with self._lock:
            return copy.deepcopy(self._totals)

    def list_recent_turns(self) -> list[Json]:
        """Return the summaries of the latest turns, newest first. They have no prompt text."""
        with self._lock:
            return list(self._recent)

    def list_long_waits(self) -> list[Json]:
        """Return the latest results of `describe_wait`, newest first."""
        with self._lock:
            return list(self._waits)


def count_prefilled_tokens(turn: Turn) -> int:
    """Count the uncached tokens that `turn` processed, which is not all if it was interrupted."""
    has_replied = turn.reply_tokens or turn.outcome == "finished"
    return max(0, (turn.prompt_tokens if has_replied else turn.read_tokens) - turn.cached_tokens)


def get_final_diagnosis(turn: Turn) -> Cold | None:
    """Return `turn.cold`, which assumes a complete prefill, limited to the prefilled tokens."""
    cold, token_count = turn.cold, count_prefilled_tokens(turn)
    if cold is None or turn.outcome == "finished" or cold.lost_tokens <= token_count:
        return cold
    saved_count = cold.append_only_tokens * token_count // cold.lost_tokens
    return replace(cold, lost_tokens=token_count, append_only_tokens=saved_count)


def estimate_lost_seconds(turn: Turn) -> float:
    """Return the part of the prefill time of `turn` that its lost tokens account for."""
    cold, token_count = get_final_diagnosis(turn), count_prefilled_tokens(turn)
    if cold is None or not token_count:
        return 0.0
    return turn.prefill_seconds * min(1.0, cold.lost_tokens / token_count)


def get_client_name(turn: Turn) -> str:
    """Return the first product in the User-Agent header, without its version."""
    return turn.request.client.partition(" ")[0].partition("/")[0][:MAX_CLIENT_LENGTH]


def summarize_turn(turn: Turn) -> Json:
    return {
        "uid": turn.uid,
        "started_at": turn.started_at,
        "outcome": turn.outcome,
        "tier": turn.tier,
        "cached_tokens": turn.cached_tokens,
        "prefilled_tokens": count_prefilled_tokens(turn),
        "prompt_tokens": turn.prompt_tokens,
        "reply_tokens": turn.reply_tokens,
        "first_token_seconds": turn.first_token_seconds,
        "guessed": turn.guessed,
        "cause": str(turn.cause),
        "client": get_client_name(turn),
        "lost_seconds": estimate_lost_seconds(turn),
    }


def _divide_or_none(dividend: float, divisor: float) -> float | None:
    return dividend / divisor if divisor > 0 else None
