"""Connects a `ContinuationMatcher` to the hooks of a turn."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from qmlx_plugins.chat.conversations.continuations import (
    Candidate,
    ContinuationMatcher,
    HistoryKeys,
    Index,
    Match,
)
from qmlx_plugins.types import Request, Turn

T = TypeVar("T")


@dataclass
class _OpenTurn(Generic[T]):
    history: HistoryKeys
    candidate: Candidate[T]
    turn: Turn | None = None

    def compute_reply_keys(self) -> list[str]:
        if self.turn is None:
            return []
        reply = {
            "role": "assistant",
            "content": self.turn.reply_text,
            "reasoning_content": self.turn.reply_reasoning,
            "tool_calls": self.turn.reply_tool_calls,
        }
        return self.history.compute_reply_keys(reply)


class TurnStates(Generic[T]):
    """Stores a state per turn, and finds it for the turn's continuation. Thread-safe."""

    def __init__(self, index: Index[list[Candidate[T]]]) -> None:
        self._matcher = ContinuationMatcher(index)
        self._open_turns: dict[int, _OpenTurn[T]] = {}  # by the `id` of the request

    def match_request(self, history: HistoryKeys) -> Match[T] | None:
        # A client can send its next request before `qmlx_turn_ended` has run for its reply.
        for open_turn in list(self._open_turns.values()):
            keys = open_turn.compute_reply_keys()
            if not set(keys).isdisjoint(history.lookup_keys):
                self._matcher.record_reply(keys, open_turn.candidate)
        return self._matcher.match_request(history)

    def record_request(
        self, request: Request, history: HistoryKeys, candidate: Candidate[T]
    ) -> None:
        self._matcher.record_request(history, candidate)
        self._open_turns[id(request)] = _OpenTurn(history, candidate)

    def start_turn(self, turn: Turn) -> None:
        if open_turn := self._open_turns.get(id(turn.request)):
            open_turn.turn = turn

    def end_turn(self, turn: Turn) -> None:
        if open_turn := self._open_turns.get(id(turn.request)):
            open_turn.turn = turn
            try:
                self._matcher.record_reply(open_turn.compute_reply_keys(), open_turn.candidate)
            finally:
                del self._open_turns[id(turn.request)]
