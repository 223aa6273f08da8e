"""Matches a request to the most probable previous turn of its conversation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from qmlx_plugins.chat.conversations.matching import (
    ConversationMatch,
    create_prefix_match,
    find_best_match,
)
from qmlx_plugins.chat.messages import Chat

LOOKBACK_KEY_COUNT = 4  # prefix keys to look up; older ones would match a client's fixed opening


class ParsedRequest(Protocol):
    @property
    def chat(self) -> Chat: ...


RequestT = TypeVar("RequestT", bound=ParsedRequest)
TurnT = TypeVar("TurnT")


class ConversationMatcher(ABC, Generic[RequestT, TurnT]):
    """The matching algorithm. A subclass supplies the candidates, from memory or from disk."""

    def match_request(self, request: RequestT) -> ConversationMatch[TurnT] | None:
        """Return the match with the previous turn, or None if `request` starts a conversation."""
        chat = request.chat
        if not chat.history:
            return None
        candidates: dict[TurnT, Chat] = {}
        for turn, previous_chat in self._iterate_candidates(request):
            if not candidates and self._is_certain_match(previous_chat, chat):
                return create_prefix_match(turn, previous_chat, chat)
            candidates[turn] = previous_chat
        return find_best_match(candidates, chat)

    @abstractmethod
    def _iterate_candidates(self, request: RequestT) -> Iterator[tuple[TurnT, Chat]]:
        """Yield the turns that `request` may follow with their chats, the most probable first."""

    def _is_certain_match(self, old: Chat, new: Chat) -> bool:
        """Return whether `new` has the whole history of `old`, and no candidate can rank higher."""
        return bool(old.history) and new.extends(old)
