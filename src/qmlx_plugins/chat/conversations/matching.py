"""Classifies the relation between two requests, and ranks the candidates for a previous turn."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from operator import eq
from typing import Any, Generic, NamedTuple, TypeVar

from qmlx_plugins.chat.divergence.history import (
    find_first_difference,
    is_history_trimmed,
    is_reminder_removed,
    is_summarized,
)
from qmlx_plugins.chat.messages import Chat, ParsedMessage
from qmlx_plugins.chat.reminders import Reminder
from qmlx_plugins.support.text import is_similar_text, measure_common_prefix

T = TypeVar("T")
History = Sequence[ParsedMessage]


class Relation(Enum):
    """How a request relates to the previous turn of its conversation."""

    CONTINUATION = auto()  # the previous request, unchanged, with messages appended
    RETRY = auto()  # the previous request, unchanged
    EDIT = auto()  # continues or repeats it, with a change to the preamble or to a message
    BRANCH = auto()  # continues from an earlier message
    SUMMARY = auto()  # replaces the history with a summary


@dataclass(frozen=True)
class ConversationMatch(Generic[T]):
    """The previous turn of a request."""

    previous: T
    previous_chat: Chat
    relation: Relation
    shared_message_count: int  # the length of the common prefix of the two histories

    def is_superseded_by(self, new: Chat, previous_reply: str) -> bool:
        """Return whether the matched request `new` makes the previous prompt obsolete.

        That holds if `new` contains the previous request unchanged. It also holds if the only
        change removes a reminder from the last user message, and `previous_reply` follows.
        """
        if self.relation in (Relation.CONTINUATION, Relation.RETRY):
            return True
        before, after = self.previous_chat.history, new.history
        index = self.shared_message_count
        if self.previous_chat.preamble != new.preamble or not index < len(before) < len(after):
            return False
        remainder = before[index + 1 :]
        return (
            before[index].role == "user"
            and all(message.role != "user" for message in remainder)
            and remainder == after[index + 1 : len(before)]
            and after[len(before)].text.strip() == previous_reply.strip()
            and Reminder.from_difference(before[index].text, after[index].text) is not None
        )


class _Rank(NamedTuple):
    is_history_prefix: bool
    equal_message_count: int  # messages that are equal and have the same index
    has_same_preamble: bool


def classify_relation(old: Chat, new: Chat) -> Relation | None:
    """Return the relation of `new` to `old`, or None if they are different conversations.

    A shared system prompt or opening message is not sufficient. Neither is the same history under
    an unrelated system prompt, which is what a title request looks like.
    """
    if not (old.history and new.history):
        return None
    if _continues_from_end(old, new):
        relation = _classify_prefix(old, new) if new.extends(old) else Relation.EDIT
    elif _is_branch(old, new):
        relation = Relation.BRANCH
    elif is_summarized(old, new):
        relation = Relation.SUMMARY
    else:
        return None
    return relation if _is_same_agent(old.system_text, new.system_text) else None


def is_same_conversation(old: Chat, new: Chat) -> bool:
    return classify_relation(old, new) is not None


def is_new_conversation(messages: Iterable[Mapping[str, Any]]) -> bool:
    """Return whether no assistant message follows a user message."""
    roles = (message.get("role") for message in messages)
    return not ("user" in roles and "assistant" in roles)  # the second search resumes the first


def create_prefix_match(previous: T, old: Chat, new: Chat) -> ConversationMatch[T]:
    """Return the match for a request `new` whose history starts with the history of `old`."""
    return ConversationMatch(previous, old, _classify_prefix(old, new), len(old.history))


def find_best_match(candidates: Mapping[T, Chat], new: Chat) -> ConversationMatch[T] | None:
    """Return the match with the candidate that `new` most probably follows. The first wins ties."""
    relations = {
        turn: relation
        for turn, old in candidates.items()
        if (relation := classify_relation(old, new))
    }
    if not relations:
        return None
    ranks = {turn: _rank_candidate(candidates[turn], new) for turn in relations}
    best = max(ranks, key=ranks.__getitem__)
    if same_preamble_turns := [turn for turn in ranks if ranks[turn].has_same_preamble]:
        # A sub-agent that is sent the main agent's history follows its own last request. With
        # equal tools, two equal messages may be only a client's fixed opening.
        alternative = max(same_preamble_turns, key=ranks.__getitem__)
        min_equal_count = 3 if candidates[best].tools == new.tools else 2
        rank = ranks[alternative]
        if not rank.is_history_prefix and rank.equal_message_count >= min_equal_count:
            best = alternative
    old = candidates[best]
    shared_count = measure_common_prefix(old.history, new.history)
    return ConversationMatch(best, old, relations[best], shared_count)


def is_history_prefix(before: History, after: History) -> bool:
    """Return whether `after` starts with `before`, apart from changes made in resending it."""
    start = measure_common_prefix(before, after)
    return len(after) >= len(before) and all(map(_is_equivalent, before[start:], after[start:]))


def _classify_prefix(old: Chat, new: Chat) -> Relation:
    if old.preamble != new.preamble:
        return Relation.EDIT
    return Relation.CONTINUATION if len(new.history) > len(old.history) else Relation.RETRY


def _rank_candidate(old: Chat, new: Chat) -> _Rank:
    return _Rank(
        is_history_prefix(old.history, new.history),
        sum(map(eq, old.history, new.history)),
        old.preamble == new.preamble,
    )


def _continues_from_end(old: Chat, new: Chat) -> bool:
    """Return whether `new` repeats or continues the end of `old`, whatever changed before it."""
    before, after = old.history, new.history
    if len(after) == len(before) and is_history_prefix(before[:-1], after):
        old_last, new_last = before[-1], after[-1]
        is_extended = bool(old_last.text) and new_last.text.startswith(old_last.text)
        has_reply = any(message.role == "assistant" for message in before[1:])
        if (is_extended or _is_equivalent(old_last, new_last)) and (
            has_reply or old.system == new.system
        ):
            return True
    if len(after) > len(before):
        end = len(before)
        if end > 1 and before[-1].role != "assistant" and after[end - 1].role == "assistant":
            end -= 1  # the client appended a temporary message, and the reply has replaced it
        if is_history_prefix(before[1:end], after[1:]) and _has_same_opening(before, after):
            return True
    if len(before) > 3 and after[len(before) - 2 : len(before)] == before[-2:]:
        return True
    return is_history_trimmed(before, after)


def _has_same_opening(before: History, after: History) -> bool:
    """Compare the first messages, in which a client may update a date or a directory listing."""
    old, new = before[0], after[0]
    if _is_equivalent(old, new):
        return True
    has_later_question = any(message.role == "user" for message in before[2:])
    may_be_listing = "\n" in old.text or len(old.text) > 200
    return old.role == new.role and (
        has_later_question or (may_be_listing and is_similar_text(old.text, new.text))
    )


def _is_branch(old: Chat, new: Chat) -> bool:
    before, after = old.history, new.history
    shared_count = find_first_difference(before, after)
    # A sub-agent or a new conversation may open with the same two messages.
    if old.preamble != new.preamble and shared_count <= 2:
        return False
    # The first message does not count: some clients open every conversation with one greeting.
    if any(message.role == "assistant" for message in before[1:shared_count]):
        return True
    return (
        len(before) > 1 and before[1].role == "assistant" and is_history_prefix(before[:2], after)
    )


def _is_equivalent(old: ParsedMessage, new: ParsedMessage) -> bool:
    """Return whether a client that resends `old` could produce `new`."""
    if old.role != new.role:
        return False
    if old.role == "assistant":
        names = [[call.name for call in message.calls] for message in (old, new)]
        texts = [message.text.rpartition("</think>")[2].strip() for message in (old, new)]
        return names[0] == names[1] and texts[0] == texts[1]
    return (
        old.role == "tool" or old.text.strip() == new.text.strip() or is_reminder_removed(old, new)
    )


def _is_same_agent(old: str, new: str) -> bool:
    """Return whether the system prompts `old` and `new` are versions of one text."""
    common_length = max(
        measure_common_prefix(old, new), measure_common_prefix(old[::-1], new[::-1])
    )
    has_same_first_line = old.partition("\n")[0] == new.partition("\n")[0]
    if has_same_first_line or 2 * common_length > min(len(old), len(new), 400):
        return True
    old_words, new_words = (
        {word for word in text.split() if word[0].isalpha()} for text in (old, new)
    )
    return 2 * len(old_words & new_words) >= min(len(old_words), len(new_words))
