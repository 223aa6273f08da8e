"""Tracks which conversations to predict again after the date changes."""

import time
from collections import deque
from typing import Any

from qmlx_plugins.engine.prompt_layout import Rendering
from qmlx_plugins.engine.tokenization import IncrementalEncoder
from qmlx_plugins.store.disk import DiskTier
from qmlx_plugins.store.file_format import ModelId
from qmlx_plugins.types import Request, Turn
from qmlx_plugins.types.roles import get_role_properties

MAX_CONVERSATIONS = 16
MAX_PREDICTIONS = 3  # conversations that are prefilled for a new date
RECENT_SECONDS = 4 * 24 * 3600  # a long weekend
OPENING_TOKENS = 2048  # after the system prompt, where a client's own first message may be


class DateRolloverTracker:
    """Owned by the generation thread. Uses the wall clock, which also advances during sleep."""

    def __init__(self) -> None:
        # One turn per conversation, newest last.
        self._latest_turns: deque[Turn] = deque(maxlen=MAX_CONVERSATIONS)
        self._due_turns: list[Turn] = []
        self._today: tuple[int, int] | None = None
        self._remaining_count = MAX_PREDICTIONS

    def add_turn(self, turn: Turn) -> None:
        self._latest_turns.append(turn)

    def poll_date_change(self) -> bool:
        """Whether the date has changed since the last call. The first call counts as a change."""
        before, self._today = self._today, _get_day_numbers(time.time())
        return before != self._today

    def begin_rollover(self) -> None:
        """Queue the latest turn of every conversation for `pop_due_turn`."""
        self._due_turns, self._remaining_count = list(self._latest_turns), MAX_PREDICTIONS

    def discard_turn(self, turn: Turn) -> None:
        self._due_turns = [other for other in self._due_turns if other is not turn]
        if turn in self._latest_turns:
            self._latest_turns.remove(turn)

    def pop_due_turn(self) -> Turn | None:
        """Return the next queued turn that is recent, or None after `MAX_PREDICTIONS`."""
        while self._due_turns and self._remaining_count:
            if time.time() - (turn := self._due_turns.pop()).started_at < RECENT_SECONDS:
                return turn
        return None

    def record_prediction(self) -> None:
        """Count a turn from `pop_due_turn` that resulted in a job."""
        self._remaining_count -= 1


def _get_day_numbers(timestamp: float) -> tuple[int, int]:
    return time.localtime(timestamp).tm_yday, time.gmtime(timestamp).tm_yday


def load_last_conversation(
    disk: DiskTier, model_id: ModelId, tokenizer: Any, before: float
) -> tuple[Turn, Rendering] | None:
    """Rebuild the latest stored conversation, if it was saved before `before` and not today.

    Its one user message is the rendered preamble, and any messages render as the stored prompt.
    """
    tokens = disk.get_latest_prompt(model_id)
    states = disk.match_prefix(model_id, tokens).states if tokens is not None else []
    if tokens is None or not states or tokens.min() < 0:
        return None
    saved_at = states[-1].created_at
    if saved_at >= before or _get_day_numbers(saved_at) == _get_day_numbers(time.time()):
        return None
    encoder = IncrementalEncoder(tokenizer)
    system_end = max(
        (state.end for state in states if get_role_properties(state.role).is_shared), default=0
    )
    preamble = encoder.decode(tokens[: system_end + OPENING_TOKENS])
    messages = [{"role": "user", "content": preamble}, {"role": "assistant", "content": ""}]
    turn = Turn(0, Request(messages), saved_at, "finished", tokens=tokens)
    text = encoder.decode(tokens)
    return turn, Rendering(encoder, encoder.encode(text), len(text), lambda *_: text)
