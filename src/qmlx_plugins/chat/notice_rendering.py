"""Renders change notices and system messages mid-conversation, which many templates reject."""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

from qmlx_plugins.chat.messages import SYSTEM_ROLES, extract_text, find_history_start

Message = dict[str, Any]
Render = Callable[[list[Message]], str]

CHATML_START, CHATML_END = "<|im_start|>", "<|im_end|>\n"
# Marks a user message that is a change notice. It is part of the content because hosts drop
# unknown message fields. It is stored in records, and never rendered.
USER_NOTICE_PREFIX = "<qmlx-note>"
# Templates distinguish a tool result from a question by its start, so text is inserted after this.
MESSAGE_OPENING = re.compile(r"\s*(<tool_response>\s*)?")
NOTICE_MARKER = secrets.token_hex(16)  # unknown to clients, so they cannot forge a frame
_PROBE_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
PROBE_MESSAGES: list[Message] = [
    {"role": "system", "content": "probe-1"},
    {"role": "user", "content": "probe-2"},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "system", "content": "probe-3"},
    {"role": "tool", "tool_call_id": _PROBE_CALL["id"], "name": "f", "content": "probe-4"},
    {"role": "assistant", "content": "probe-5"},
    {"role": "system", "content": "probe-6"},
    {"role": "user", "content": "probe-7"},
]


def create_notice_message(text: str) -> Message:
    return {"role": "user" if text.startswith(USER_NOTICE_PREFIX) else "system", "content": text}


def render_in_place(render: Render, messages: list[Message]) -> str:
    """Render the prompt with each late system message at its position, or as near as possible."""
    return expand_notice_frames(render(adapt_messages(render, messages)))


def adapt_messages(render: Render, messages: list[Message]) -> list[Message]:
    """Return `messages` in a form that the template accepts.

    Pass the rendered text to `expand_notice_frames`. A template that renders late system messages
    in order keeps them. Otherwise a ChatML template gets a system frame, which it does not count as
    a turn, and any other template gets the text inside a user message.
    """
    history_start = find_history_start(messages)
    history = messages[history_start:]
    embed_system = any(map(_is_system, history)) and not _preserves_system_order(render)
    if not (embed_system or any(map(_is_user_notice, history[1:]))):
        return messages
    is_chatml = f"{CHATML_START}user" in render(PROBE_MESSAGES[1:2])
    return [*messages[:history_start], *_embed_notices(history, is_chatml, embed_system)]


def _is_user_notice(message: Message) -> bool:
    is_user = message.get("role") == "user"
    return is_user and extract_text(message.get("content")).startswith(USER_NOTICE_PREFIX)


def _is_system(message: Message) -> bool:
    return message.get("role") in SYSTEM_ROLES


def _preserves_system_order(render: Render) -> bool:
    with suppress(Exception):  # a template may raise anything
        return "".join(re.findall(r"probe-(\d)", render(PROBE_MESSAGES))) == "1234567"
    return False


def _embed_notices(history: list[Message], is_chatml: bool, embed_system: bool) -> list[Message]:
    """Move each notice into the next message, or else into the last user message.

    If `embed_system` is false, the template renders system messages itself and they stay.
    """
    result: list[Message] = []
    pending: list[tuple[str, str]] = []  # role and text
    for message in [*history, {}]:  # the sentinel flushes the notices at the end
        if (embed_system and _is_system(message)) or (result and _is_user_notice(message)):
            text = extract_text(message.get("content")).removeprefix(USER_NOTICE_PREFIX).strip()
            pending.append(("system" if _is_system(message) else "user", text))
            continue
        groups = [
            (role, "\n\n".join(text for _, text in group))
            for role, group in groupby(pending, itemgetter(0))
        ]
        pending = []
        notice = "\n\n".join(text for _, text in groups)
        if notice and is_chatml and message.get("role") in ("user", "tool"):
            frames = (f"{NOTICE_MARKER}{role}\n{text}{NOTICE_MARKER}" for role, text in groups)
            message = _insert_text(message, "".join(frames), at_start=True)
        elif notice and message.get("role") == "user":
            message = _insert_text(message, f"{notice}\n\n", at_start=True)
        elif notice:  # never inside a tool result, whose text the model should not obey
            index = max(
                position
                for position, previous in enumerate(result)
                if previous.get("role") == "user"
            )
            result[index] = _insert_text(result[index], f"\n\n{notice}", at_start=False)
        result.append(message)
    return result[:-1]


def _insert_text(message: Message, text: str, *, at_start: bool) -> Message:
    content = message.get("content") or ""
    if isinstance(content, list):
        part = {"type": "text", "text": text}
        return message | {"content": [part, *content] if at_start else [*content, part]}
    opening = MESSAGE_OPENING.match(content) if at_start else None
    index = opening.end() if opening else len(content)
    return message | {"content": f"{content[:index]}{text}{content[index:]}"}


def expand_notice_frames(text: str) -> str:
    """Move each marked notice in `text` to its own ChatML frame, before the one that has it."""
    remainder, *segments = text.split(NOTICE_MARKER)
    output = []
    for notice, following in zip(segments[::2], segments[1::2], strict=True):
        preceding, frame_start, frame_text = remainder.rpartition(CHATML_START)
        output += [preceding, CHATML_START, notice, CHATML_END]
        remainder = frame_start + frame_text + following
    return "".join([*output, remainder])
