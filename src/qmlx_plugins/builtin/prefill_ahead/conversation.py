"""A finished turn as its client holds it: the request as sent, and the reply."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import xxhash

from qmlx_plugins.chat.messages import (
    ParsedMessage,
    dump_json,
    extract_text,
    find_history_start,
    get_tool_name,
    parse_message,
)
from qmlx_plugins.chat.reminders import Reminder
from qmlx_plugins.support.text import encode_utf8, is_reordered, measure_common_prefix
from qmlx_plugins.types import Message, Request, Turn

History = Sequence[ParsedMessage]


@dataclass(frozen=True, eq=False)
class Conversation:
    """`history` is `messages` parsed, followed by the reply if the turn finished."""

    turn_uid: int
    tools: list[dict[str, Any]]
    system: list[Message]  # the leading system messages
    messages: list[Message]  # the other messages of the request
    history: tuple[ParsedMessage, ...]
    # Another conversation's history under another system prompt or without tools.
    is_side_request: bool = False

    @classmethod
    def from_turn(cls, turn: Turn, opening: Message | None) -> "Conversation":
        """`opening` is the result of `copy_opening_message` before the host saw the request."""
        request, chat = turn.request, turn.chat
        messages = get_sent_messages(request)
        start = find_history_start(messages)
        # mlx-lm rewrites the messages in place, and `turn.chat` was parsed before that.
        parsed = dict(zip(map(id, request.messages), chat.system + chat.history, strict=False))
        history = [
            parsed.get(id(message)) or parse_message(message) for message in messages[start:]
        ]
        if turn.outcome == "finished":
            reply = {"role": "assistant", "content": turn.reply_text}
            extras = {"tool_calls": turn.reply_tool_calls, "reasoning": turn.reply_reasoning}
            history.append(parse_message(reply | extras))
        tools = request.tools or []
        rest = [opening, *messages[start + 1 :]] if opening else messages[start:]
        return cls(turn.uid, tools, messages[:start], rest, tuple(history))

    @property
    def request_history(self) -> History:
        return self.history[: len(self.messages)]

    @property
    def system_texts(self) -> list[str]:
        return [extract_text(message.get("content"), "") for message in self.system]

    @property
    def tool_names(self) -> list[str]:
        return [get_tool_name(tool) for tool in self.tools]

    @property
    def key(self) -> str:
        """A hash of the messages before the first reply, which later turns repeat."""
        opening = takewhile(lambda message: message.role != "assistant", self.history)
        return xxhash.xxh3_64_hexdigest(
            encode_utf8(dump_json([message.text for message in opening]))
        )

    def list_messages(self) -> list[Message]:
        """Return `messages`, and the reply if it is a final answer."""
        replies = [reply for reply in self.history[len(self.messages) :] if not reply.calls]
        return [
            *self.messages,
            *({"role": "assistant", "content": reply.text} for reply in replies),
        ]

    def has_same_preamble(self, other: "Conversation") -> bool:
        return self.tools == other.tools and self.system_texts == other.system_texts


def get_sent_messages(request: Request) -> list[Message]:
    return request.messages if request.sent_messages is None else request.sent_messages


def copy_opening_message(request: Request) -> Message | None:
    """Return the first message after the system messages if it has parts, which mlx-lm joins."""
    with suppress(AttributeError, IndexError, TypeError):  # the host will refuse such a request
        messages = get_sent_messages(request)
        if isinstance((opening := messages[find_history_start(messages)]).get("content"), list):
            return dict(opening)
    return None


def count_characters(history: History) -> int:
    return sum(message.size for message in history)


def count_shared_messages(old: History, new: History) -> int:
    """Return how many leading messages of `old` are repeated at the start of `new`."""
    count = measure_common_prefix(old, new)
    if not count and old and new and is_reordered(old[0].text, new[0].text):
        count = 1
    while count < min(len(old), len(new)) and _is_repeated(old[count], new[count]):
        count += 1
    return count


def _is_repeated(old: ParsedMessage, new: ParsedMessage) -> bool:
    """Clients drop reasoning, serialise arguments again and remove reminders."""
    old_names, new_names = ([call.name for call in message.calls] for message in (old, new))
    if old.role != new.role or old_names != new_names:
        return False
    if old.text.strip() == new.text.strip():
        return True
    reminder = Reminder.from_difference(old.text, new.text) if old.role == "user" else None
    return reminder is not None and reminder.is_delimited
