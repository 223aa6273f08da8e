"""Divides the time of a prefill among the turns that were prefilled together."""

import time

from qmlx_plugins.types import Turn


class PrefillTimer:
    """Adds to `Turn.prefill_seconds`, so that its sum over turns is the time that passed.

    A host reports each prompt of a batch after their common pass. A round is the reports until a
    turn reports again, and its time is divided by tokens. For each turn, the other turns' part of
    the round is added to `Turn.wait_seconds`.
    """

    def __init__(self) -> None:
        self._round: dict[Turn, tuple[int, float]] = {}  # tokens, and seconds before this round
        self._round_waits: dict[Turn, float] = {}  # added to `wait_seconds` in this round
        self._seconds = self._reported_at = 0.0

    def record_chunk(self, turn: Turn, tokens: int, began: float) -> None:
        """Record `tokens` more tokens of `turn`, whose prefill started at monotonic `began`."""
        now = time.monotonic()
        if turn in self._round or began > self._reported_at:
            self._round, self._round_waits, self._seconds = {}, {}, 0.0
        self._seconds += now - max(began, self._reported_at)
        self._round[turn], self._reported_at = (max(1, tokens), turn.prefill_seconds), now
        total_tokens = sum(count for count, _ in self._round.values())
        for member, (count, previous_seconds) in self._round.items():
            own_seconds = self._seconds * count / total_tokens
            member.prefill_seconds = previous_seconds + own_seconds
            if other := next((other for other in self._round if other is not member), None):
                wait_seconds = self._seconds - own_seconds
                member.wait_seconds += wait_seconds - self._round_waits.get(member, 0.0)
                member.waited_for, self._round_waits[member] = other.uid, wait_seconds
