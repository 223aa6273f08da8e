"""Tracks the lifecycle of each turn, and links it to the previous turn of its conversation."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from qmlx_plugins.chat.conversations.index import ConversationIndex
from qmlx_plugins.chat.conversations.matching import ConversationMatch
from qmlx_plugins.engine.labels import create_label
from qmlx_plugins.plugins.manager import PluginRegistry
from qmlx_plugins.store.clear_log import compute_conversation_tag
from qmlx_plugins.store.record_files import RecordFiles, collect_writes
from qmlx_plugins.support.errors import log, log_exceptions
from qmlx_plugins.types import Outcome, Request, Turn

MAX_CONVERSATIONS = 32
# The number of clear events before each turn began. The engines of all models share it.
_clear_counts: WeakKeyDictionary[Turn, int] = WeakKeyDictionary()


class TurnTracker:
    """Holds the open turns and the recent conversations, and calls the turn hooks.

    Any thread may call `begin_turn` and `end_turn`. Only the generation thread may call
    `link_previous_turn`.
    """

    def __init__(self, plugins: PluginRegistry, records: RecordFiles | None = None) -> None:
        self.open_turns: dict[int, Turn] = {}
        # The idle scheduler consumes this queue.
        self.ended_turns: deque[Turn] = deque(maxlen=MAX_CONVERSATIONS)
        self.listeners: list[Callable[[Turn], None]] = []  # called when a turn has ended
        self._plugins, self._records = plugins, records
        self._conversations: ConversationIndex[Turn] = ConversationIndex()
        self._matches: WeakKeyDictionary[Turn, ConversationMatch[Turn]] = WeakKeyDictionary()
        self._uids = itertools.count(1)
        self._lock = threading.Lock()

    def begin_turn(self, request: Request) -> Turn:
        turn = Turn(next(self._uids), request)
        if self._records:
            self._records.clear_log.poll_events()
            _clear_counts[turn] = self._records.clear_log.event_count
        with self._attribute_records(turn):
            self._plugins.get_turn_hooks(turn).qmlx_prepare_request(request=request)
        _ = turn.chat  # parsed here, to keep that work off the generation thread
        self.open_turns[turn.uid] = turn
        return turn

    def end_turn(self, turn: Turn, outcome: Outcome) -> None:
        """Log `turn` and call its end hooks. Only the first call for a turn has an effect."""
        with self._lock:  # held throughout, so that a shutdown waits for the hooks
            if turn.uid not in self.open_turns:
                return
            turn.outcome = outcome
            log.info(_format_summary(turn))
            with self._attribute_records(turn):
                self._plugins.get_turn_hooks(turn).qmlx_turn_ended(turn=turn)
            for listener in self.listeners:
                with log_exceptions("recording a turn"):
                    listener(turn)
            self.add_ended_turn(turn)
            del self.open_turns[turn.uid]  # last, so that status always lists the turn

    def add_ended_turn(self, turn: Turn) -> None:
        """Queue `turn` for the idle scheduler, unless its conversation was cleared."""
        if not self.is_cleared(turn):
            self.ended_turns.append(turn)

    def is_cleared(self, turn: Turn) -> bool:
        """Whether `cache clear` has deleted the turn's conversation since the turn arrived."""
        if self._records is None or turn not in _clear_counts:
            return False
        events = self._records.clear_log.events[_clear_counts[turn] :]
        return any(event.matches_prompt(turn.tokens, _compute_tag(turn)) for event in events)

    def clear_conversations(self) -> None:
        """Drop the earlier turns that idle work and later turns would take text from."""
        self._conversations = ConversationIndex()
        self.ended_turns.clear()

    def end_all_turns(self, outcome: Outcome) -> None:
        for turn in list(self.open_turns.values()):
            self.end_turn(turn, outcome)
        with self._lock:
            self.ended_turns.clear()

    def link_previous_turn(self, turn: Turn) -> None:
        """Set `turn.previous` to the preceding turn of its conversation, if there is one."""
        conversations = self._conversations
        if not turn.chat.history or turn in conversations.latest_turns or self.is_cleared(turn):
            return
        if match := conversations.match_request(turn):
            match.previous.previous = None  # or each turn would keep all earlier ones in memory
            self._matches.pop(match.previous, None)
            turn.previous, self._matches[turn] = match.previous, match
        conversations.add_turn(turn, match.previous if match else None)
        if len(conversations.latest_turns) > MAX_CONVERSATIONS:
            conversations.remove_turn(next(iter(conversations.latest_turns)))

    def get_superseded_turn(self, turn: Turn) -> Turn | None:
        """Return the previous turn of `turn`, if no request will return to its prompt."""
        match = self._matches.get(turn)
        if match is None or match.previous.model != turn.model:
            return None
        previous = match.previous
        return previous if match.is_superseded_by(turn.chat, previous.reply_text) else None

    @contextmanager
    def _attribute_records(self, turn: Turn) -> Iterator[None]:
        """Tag the records that hooks write with the turn's conversation, for `cache clear`."""
        if self._records is None:
            yield
            return
        with collect_writes() as writes:
            yield
        if self.is_cleared(turn):
            self._records.invalidate_copies()
        elif writes:
            tag = _compute_tag(turn)
            for write in writes:
                write.conversation_tag = tag
                self._records.submit_write(write)


def _compute_tag(turn: Turn) -> str:
    return compute_conversation_tag(create_label(turn, ""))


def has_reply(request: Request) -> bool:
    return any(message.get("role") == "assistant" for message in request.messages)


def _format_summary(turn: Turn) -> str:
    hit = "HIT" if turn.cached_tokens else "MISS"
    line = (
        f"uid={turn.uid} {hit} cached={turn.cached_tokens} "
        f"prefill={turn.prompt_tokens - turn.cached_tokens} tier={turn.tier} "
        f"restore={turn.restore_seconds:.3f}s"
    )
    if turn.first_token_seconds is not None:
        line += f" ttft={turn.first_token_seconds:.3f}s decode={turn.decode_seconds:.3f}s"
    return f"{line} {turn.outcome}"
