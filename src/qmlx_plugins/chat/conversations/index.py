"""The in-memory index of the latest turn of each conversation."""

from collections.abc import Hashable, Iterator
from itertools import chain, islice

from qmlx_plugins.chat.conversations.matcher import (
    LOOKBACK_KEY_COUNT,
    ConversationMatcher,
    RequestT,
)
from qmlx_plugins.chat.conversations.matching import is_history_prefix, is_same_conversation
from qmlx_plugins.chat.messages import Chat

MAX_CANDIDATES = 24
MAX_CANDIDATES_PER_KEY = 8


class ConversationIndex(ConversationMatcher[RequestT, RequestT]):
    """Matches requests against the turns added to it. It is not thread-safe."""

    def __init__(self) -> None:
        self.latest_turns: dict[RequestT, Chat] = {}  # oldest first
        self._turns_by_key: dict[Hashable, dict[RequestT, Chat]] = {}
        # The previous turn of each turn that changed the preamble or the first message.
        self._parents: dict[RequestT, RequestT] = {}

    def add_turn(self, turn: RequestT, previous: RequestT | None) -> RequestT | None:
        """Add `turn`, and remove and return the turn that it makes obsolete, if there is one.

        After a branch, `previous` stays in the index. If the preamble or the first message
        changed, it stays for one more turn, because `turn` may belong to a sub-agent.
        """
        new, obsolete = turn.chat, None
        if previous is not None:
            old = self.latest_turns[previous]
            if is_history_prefix(old.history[1:], new.history[1:]):
                if old.preamble == new.preamble and is_history_prefix(old.history[:1], new.history):
                    obsolete = previous
                else:
                    obsolete = self._parents.get(previous)
                    self._parents[turn] = previous
        if obsolete is not None and obsolete in self.latest_turns:
            self.remove_turn(obsolete)
        else:
            obsolete = None
        self.latest_turns[turn] = new
        for key in _get_index_keys(new):
            self._turns_by_key.setdefault(key, {})[turn] = new
        return obsolete

    def remove_turn(self, turn: RequestT) -> None:
        self._parents.pop(turn, None)
        for key in _get_index_keys(self.latest_turns.pop(turn)):
            del self._turns_by_key[key][turn]
            if not self._turns_by_key[key]:
                del self._turns_by_key[key]

    def _iterate_candidates(self, request: RequestT) -> Iterator[tuple[RequestT, Chat]]:
        chat = request.chat
        # Single messages are keys too, so that a history with a changed start is found.
        keys = chain(reversed(chat.keys), [chat.preamble], reversed(chat.history))
        buckets = filter(None, map(self._turns_by_key.get, keys))
        candidates: set[RequestT] = set()
        for bucket in chain(buckets, [self.latest_turns]):
            for turn, previous_chat in islice(reversed(bucket.items()), MAX_CANDIDATES_PER_KEY):
                candidates.add(turn)
                yield turn, previous_chat
            if len(candidates) >= MAX_CANDIDATES:
                return

    def _is_certain_match(self, old: Chat, new: Chat) -> bool:
        """Also accept a changed preamble, unless an indexed turn has the preamble of `new`."""
        if new.preamble == old.preamble or new.preamble in self._turns_by_key:
            return new.extends(old)
        return new.history[: len(old.history)] == old.history and is_same_conversation(old, new)


def _get_index_keys(chat: Chat) -> set[Hashable]:
    return {*chat.keys[1:2], *chat.keys[-LOOKBACK_KEY_COUNT:], chat.preamble, *chat.history[-2:]}
