"""Classifies changes to the history: the messages after the system prompt."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qmlx_plugins.chat import rules
from qmlx_plugins.chat.divergence.cost import count_retained_history
from qmlx_plugins.chat.divergence.result import Divergence
from qmlx_plugins.chat.messages import SYSTEM_ROLES, Chat, ParsedMessage, dump_json, parse_arguments
from qmlx_plugins.chat.reminders import Reminder
from qmlx_plugins.chat.rules import Cadence, Rule
from qmlx_plugins.support.text import (
    find_differing_lines,
    format_count,
    is_reordered,
    is_similar_text,
    measure_common_prefix,
)

_SUMMARY_REQUEST = re.compile(r"\b(summar|sum up|compact)", re.IGNORECASE)
_SUMMARY_MARKER = re.compile(
    r"\b(summary|summari[sz]ed|compacted|(previous|earlier) conversation|state_snapshot)\b",
    re.IGNORECASE,
)
_OPENING_TAG = re.compile(r"\s*+<([\w-]++)[^>]{0,200}+>")
_CLOSING_TAG = re.compile(r"</([\w-]{1,80})>\s*+\Z")
_INSTRUCTION_LENGTH = 8192  # characters at each end of a message that may hold an instruction


class _Cause(NamedTuple):
    rule: Rule
    description: str
    old: str
    new: str
    cadence: Cadence = Cadence.SOMETIMES
    is_branch: bool = False


def find_history_change(old: Chat, new: Chat) -> Divergence | None:
    """Return the first change to the history of `old`, or None if `new` only extends or cuts it."""
    before, after = old.history, new.history
    index = find_first_difference(before, after)
    if index == len(after):
        return None
    if index < len(before):
        common_length = measure_common_prefix(before[index].full_text, after[index].full_text)
        lost_characters = max(
            0, count_retained_history(before[index:], after[index:]) - common_length
        )
        cause = _classify_change(before, after, index)
        if is_summarized(old, new):
            cause = _Cause(rules.HISTORY_TRIMMED, "begins a summary", cause.old, cause.new)
            lost_characters = sum(message.size for message in before[index:] if message in after)
        return _create_divergence(cause, new, index, lost_characters)
    if late_system := find_late_system(old, new):
        return late_system
    if before and before[-1].role == after[index].role == "user":
        return _create_divergence(_describe_missing_reply("", after[index]), new, index, 0)
    return None


def find_late_system(old: Chat, new: Chat) -> Divergence | None:
    """Return the divergence for a system message that `new` adds mid-conversation, if any."""
    for index, message in enumerate(() if new.system_in_place else new.history):
        if message.role in SYSTEM_ROLES and message not in old.history[index:]:
            description = (
                "is a system message added mid-conversation, which servers may move to the top"
            )
            cause = _Cause(rules.LATE_SYSTEM, description, "", message.text)
            return _create_divergence(
                cause, new, index, count_retained_history(old.history, new.history)
            )
    return None


def find_reply_change(reply: ParsedMessage, new: Chat, index: int) -> Divergence | None:
    """Compare `reply` with the client's copy at `new.history[index]`, if a tool result follows."""
    if [message.role for message in new.history[index : index + 2]] != ["assistant", "tool"]:
        return None
    resent_reply = new.history[index]
    if resent_reply.reasoning:  # a server may answer under one field and expect another
        resent_reply = resent_reply._replace(reasoning_field=reply.reasoning_field)
    cause = _classify_reply_change(reply, resent_reply)
    return cause and _create_divergence(cause, new, index, reply.size)


def find_first_difference(before: Sequence[ParsedMessage], after: Sequence[ParsedMessage]) -> int:
    """Return the first index whose messages render differently, or the shorter length."""
    start = measure_common_prefix(before, after)
    end = min(len(before), len(after))
    return next((i for i in range(start, end) if not _is_equivalent(before[i], after[i])), end)


def is_reminder_removed(old: ParsedMessage, new: ParsedMessage) -> bool:
    """Return whether `new` is `old` without a delimited reminder or wrapper."""
    reminder = Reminder.from_difference(old.text, new.text.strip())
    return old.role == new.role != "assistant" and reminder is not None and reminder.is_delimited


def is_history_trimmed(before: Sequence[ParsedMessage], after: Sequence[ParsedMessage]) -> bool:
    """Return whether `after` has the last two messages of `before` at a lower index."""
    last = before[-2:]
    if len(last) < 2 or last[0] not in after:
        return False
    indices = range(min(len(before) - 2, len(after)))
    return any(after[i] == last[0] and after[i : i + 2] == last for i in indices)


def is_summarized(old: Chat, new: Chat) -> bool:
    """Return whether `new` replaces the history of `old` with a summary.

    Only its wording distinguishes such a request from a new conversation.
    """
    before, after = old.history, new.history
    if len(after) >= len(before):
        return False
    reply_counts = [
        sum(message.role == "assistant" for message in history) for history in (before, after)
    ]
    if not reply_counts[0] or reply_counts[1] > 1:
        return False
    new_lines = {
        line for message in after if message not in before for line in message.text.split("\n")
    }
    has_summary_request = before[-1].role == "user" and _SUMMARY_REQUEST.search(before[-1].text)
    added_text = "\n".join(new_lines.difference(before[0].text.split("\n")))
    return bool(added_text and (has_summary_request or _SUMMARY_MARKER.search(added_text)))


def is_summary_request(chat: Chat) -> bool:
    """Return whether the last message or the start of the system prompt mentions a summary."""
    if not chat.history or chat.history[-1].role != "user":
        return False
    text = chat.history[-1].text
    parts = text[:_INSTRUCTION_LENGTH], text[-_INSTRUCTION_LENGTH:], chat.system_text[:512]
    return any(map(_SUMMARY_REQUEST.search, parts))


def _create_divergence(cause: _Cause, new: Chat, index: int, lost_characters: int) -> Divergence:
    position = len(new.system) + index
    return Divergence(
        cause.rule,
        position,
        new.history[index].role,
        *find_differing_lines(cause.old, cause.new),
        summary=f"Message {position} {cause.description}.",
        lost_characters=lost_characters,
        cadence=cause.cadence,
        is_branch=cause.is_branch,
    )


def _is_equivalent(old: ParsedMessage, new: ParsedMessage) -> bool:
    """Ignore white space that servers normalize in tool arguments and around replies."""
    if old == new or old.role != "assistant" or new.role != "assistant":
        return old == new
    return _normalize_message(old) == _normalize_message(new)


def _normalize_message(message: ParsedMessage) -> tuple[str, str, str, str]:
    return (
        message.text.strip(),
        message.reasoning.strip(),
        message.reasoning_field,
        _serialize_calls(message),
    )


def _serialize_calls(message: ParsedMessage) -> str:
    return "\n".join(
        call.name + dump_json(parse_arguments(call.arguments)) for call in message.calls
    )


def _classify_change(
    before: Sequence[ParsedMessage], after: Sequence[ParsedMessage], index: int
) -> _Cause:
    old, new = before[index], after[index]
    texts = (
        (old.text, new.text)
        if old.text != new.text
        else (_serialize_calls(old), _serialize_calls(new))
    )
    is_replaced_by_reply = index == len(before) - 1 and new.role == "assistant" != old.role
    is_reminder = is_replaced_by_reply or (old.role != "tool" and is_reminder_removed(old, new))
    if _has_moved_block(before[index:], after[index:]):
        rule = rules.REMINDER if is_reminder else rules.MESSAGE_MOVED
        description = "had a context block, which moved to a newer message"
        return _Cause(rule, description, *texts, Cadence.TURN)
    if is_reminder:
        return _Cause(rules.REMINDER, "lost a reminder or wrapper", *texts, Cadence.TURN)
    if old.role == new.role == "assistant" and (cause := _classify_reply_change(old, new)):
        return cause
    if old.role == new.role and old.text != new.text:
        if old.text.split() == new.text.split():
            return _Cause(rules.RESPACED, "has different white space", *texts)
        if is_reordered(*texts):
            return _Cause(rules.REORDERED, "has a list in another order", *texts)
    if dropped_count := _count_dropped_messages(before[index:], after[index:]):
        noun = "oldest message" if index <= 1 else "earlier message"
        description = f"is where the client dropped {format_count(dropped_count, noun)}"
        return _Cause(rules.HISTORY_TRIMMED, description, *texts)
    if _is_moved(before[index:], after[index:]):
        return _Cause(rules.MESSAGE_MOVED, "moved to a later position", *texts, Cadence.TURN)
    if is_history_trimmed(before, after):
        return _Cause(rules.HISTORY_TRIMMED, "is where earlier messages were removed", *texts)
    if new.role in SYSTEM_ROLES and old.role not in SYSTEM_ROLES:
        return _Cause(rules.LATE_SYSTEM, "is a system message inserted into the history", *texts)
    if old.role == new.role == "tool":
        return _Cause(rules.RESULT_REPLACED, "is a tool result that was replaced", *texts)
    if (old.role, new.role) == ("assistant", "user") and index == len(before) - 1:
        return _describe_missing_reply(old.text, new)
    return _classify_edit(before[index:], after[index:], texts)


def _has_moved_block(before: Sequence[ParsedMessage], after: Sequence[ParsedMessage]) -> bool:
    """Return whether `before[0]` lost a tagged block, and a later message of `after` has its tag.

    The content of the block may differ, since it typically includes the time.
    """
    old, new = before[0], after[0]
    for tag, remainder in _iterate_edge_blocks(old.text):
        if old.role == "assistant" or f"</{tag}>" in new.text:
            continue
        is_whole_message = not remainder and old.role != "tool"
        if is_whole_message or remainder == new.text.strip():
            old_count, new_count = (
                sum(f"</{tag}>" in message.text for message in messages[1:])
                for messages in (before, after)
            )
            if new_count > old_count:
                return True
    return False


def _iterate_edge_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yield the tag of each block that starts or ends `text`, and the text outside the block."""
    if (opening := _OPENING_TAG.match(text)) and f"</{opening[1]}>" in text:
        yield opening[1], text.partition(f"</{opening[1]}>")[2].strip()
    if (closing := _CLOSING_TAG.search(text)) and f"<{closing[1]}" in text:
        yield closing[1], text.rpartition(f"<{closing[1]}")[0].strip()


def _count_dropped_messages(before: Sequence[ParsedMessage], after: Sequence[ParsedMessage]) -> int:
    """Return how many leading messages of `before` were removed to give the start of `after`."""
    for count in range(1, len(before) - 1):
        if before[count : count + 2] == after[:2]:
            return count if set(before[:count]).difference(after) else 0
    return 0


def _is_moved(before: Sequence[ParsedMessage], after: Sequence[ParsedMessage]) -> bool:
    """Return whether the first message of each sequence occurs later in the other."""
    return after[0] in before and after.count(before[0]) >= before.count(before[0])


def _classify_edit(
    before: Sequence[ParsedMessage], after: Sequence[ParsedMessage], texts: tuple[str, str]
) -> _Cause:
    old, new = before[0], after[0]
    description = "was edited"
    if old.text == new.text and old.attachments != new.attachments:
        description = "has another image or attachment"
    elif old.text != new.text and new.text.startswith(old.text.rstrip()):
        description = "was sent again with text added"
    is_last_question = all(message.role != "user" for message in before[1:])
    is_replaced = len(after) == 1 or (is_last_question and not is_similar_text(old.text, new.text))
    is_branch = old.role == new.role == "user" and is_replaced
    return _Cause(rules.HISTORY_EDITED, description, *texts, is_branch=is_branch)


def _describe_missing_reply(reply: str, new: ParsedMessage) -> _Cause:
    description = "is a user message where the reply to the last request belongs"
    return _Cause(rules.REPLY_MISSING, description, reply, new.text)


def _classify_reply_change(old: ParsedMessage, new: ParsedMessage) -> _Cause | None:
    """Return the cause if `new` is the reply `old` in another form, and otherwise None."""
    parsed_calls = [
        [(call.name, parse_arguments(call.arguments)) for call in message.calls]
        for message in (old, new)
    ]
    if parsed_calls[0] != parsed_calls[1]:
        return None
    description = None
    if old.text.strip() != new.text.strip():
        if old.text.rpartition("</think>")[2].strip() == new.text.strip():
            description = "lost the reasoning in its `content`"
            return _Cause(rules.REASONING_DROPPED, description, old.text, new.text)
        return None
    if old.reasoning and not new.reasoning:
        description = f"came back without its `{old.reasoning_field}`"
    elif old.reasoning and old.reasoning_field != new.reasoning_field:
        description = f"has its `{old.reasoning_field}` under `{new.reasoning_field}` now"
    elif old.reasoning and old.reasoning.strip() != new.reasoning.strip():
        description = f"came back with another `{old.reasoning_field}`"
    if description:
        return _Cause(rules.REASONING_DROPPED, description, old.reasoning, new.reasoning)
    if _serialize_calls(old) != _serialize_calls(new):
        description = "has its tool-call arguments in another order"
        return _Cause(
            rules.ARGUMENTS_REORDERED,
            description,
            _serialize_calls(old),
            _serialize_calls(new),
            Cadence.REQUEST,
        )
    return None
