"""Creates the short text excerpts that identify a stored conversation to the user."""

import re
from itertools import takewhile

from qmlx_plugins.chat.messages import Chat
from qmlx_plugins.store.file_format import Label
from qmlx_plugins.support.text import escape_unprintable
from qmlx_plugins.types import Turn

MAX_LABEL_LENGTH = 60
_OPENING_TAG = re.compile(r"\s*+<([\w-]++)[^>]{0,200}+>")
_HEADER = re.compile(r"\s*+x-[\w-]++:.*")  # some clients begin their system prompt with one


def create_label(turn: Turn, model: str) -> Label:
    chat = turn.chat
    leading_messages = [*takewhile(lambda message: message.role != "assistant", chat.history)]
    first_question, last_question = (
        next(
            (
                _extract_user_text(message.text)
                for message in reversed(messages)
                if message.role == "user"
            ),
            "",
        )
        for messages in (leading_messages, chat.history)
    )
    client = turn.request.client.partition(" ")[0]
    system = get_system_excerpt(chat) or _shorten_text(", ".join(tool.name for tool in chat.tools))
    return Label(_shorten_text(model), _shorten_text(client), system, first_question, last_question)


def get_system_excerpt(chat: Chat) -> str:
    text = chat.system_text
    return _shorten_text(text[header.end() :] if (header := _HEADER.match(text)) else text)


def _extract_user_text(text: str) -> str:
    """Return the text after a client's leading tagged blocks, or else the shortest block."""
    offset = 0
    blocks = []
    while tag := _OPENING_TAG.match(text, offset):
        closing_tag = f"</{tag[1]}>"
        end = text.find(closing_tag, offset)
        if end < tag.end():
            break
        blocks.append(text[tag.end() : end])
        offset = end + len(closing_tag)
    return _shorten_text(text[offset:]) or _shorten_text(min(blocks, key=len, default=""))


def _shorten_text(text: str) -> str:
    line = escape_unprintable(" ".join(text.lstrip()[: 8 * MAX_LABEL_LENGTH].split()))
    return line if len(line) <= MAX_LABEL_LENGTH else line[: MAX_LABEL_LENGTH - 3] + "..."
