"""Splits a request into a preamble (tools, system prompt, opening context) and a history."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from qmlx_plugins.chat.messages import extract_text, find_history_start, parse_message

Message = dict[str, Any]

MAX_CONTEXT_MESSAGES = 32
HEADING_START = re.compile(r"\s*+(<[\w-]+[ >]|#+ )")
ACKNOWLEDGMENT = re.compile(r"\s*+(ok|okay|got it|noted|understood|thanks)\b.{0,120}\s*", re.I)
CONTEXT_BLOCK = re.compile(
    r"\s*+<([\w-]{0,40}(?:reminder|context|instructions|environment)[\w-]{0,40})>.*?</\1>\s*+",
    re.I | re.DOTALL,
)


class Preamble(NamedTuple):
    """What a client sends before the first question. The fields are stored in this order."""

    tools: list[dict[str, Any]]
    system: list[Message]
    context: list[Message]  # such as a directory listing, with the client's scripted acknowledgment
    leading_blocks: list[str]  # tagged blocks at the start of the first question

    @property
    def system_text(self) -> str:
        return "\n".join(extract_text(message.get("content")) for message in self.system)

    @property
    def context_text(self) -> str:
        return "\n".join(
            [
                *(extract_text(message.get("content")) for message in self.context),
                *self.leading_blocks,
            ]
        )

    def prepend_to(self, history: list[Message]) -> list[Message]:
        """Return the full message list for `history`, the inverse of `iterate_preamble_splits`."""
        first, *rest = history
        if self.leading_blocks and isinstance(content := first["content"], str):
            first = first | {"content": "".join(self.leading_blocks) + content}
        elif self.leading_blocks:
            parts = [{"type": "text", "text": block} for block in self.leading_blocks]
            first = first | {"content": [*parts, *first["content"]]}
        return [*self.system, *self.context, first, *rest]


def iterate_preamble_splits(
    messages: list[Message], tools: list[dict[str, Any]]
) -> Iterator[tuple[Preamble, list[Message]]]:
    """Yield each possible split into a preamble and a history, the most probable first.

    A user's first question can look like opening context. Only a previous turn resolves that.
    """
    system_end = find_history_start(messages)
    starts_with_user = system_end < len(messages) and messages[system_end].get("role") == "user"
    if not starts_with_user or not all(map(_is_plain_text, messages[:system_end])):
        return
    starts = [system_end]
    while starts[-1] < system_end + MAX_CONTEXT_MESSAGES and (
        count := _count_context_messages(messages, starts[-1])
    ):
        starts.append(starts[-1] + count)
    for start in reversed(starts):
        blocks, question = _split_leading_blocks(messages[start])
        preamble = Preamble(tools, messages[:system_end], messages[system_end:start], blocks)
        yield preamble, [question, *messages[start + 1 :]]


def _is_plain_text(message: Message) -> bool:
    parsed = parse_message(message)
    return not (parsed.attachments or parsed.calls or parsed.reasoning)


def _count_context_messages(messages: list[Message], start: int) -> int:
    """Count the opening-context messages (0, 1 or 2) that start at the user message `start`."""
    window = messages[start : start + 3]
    roles = [message.get("role") for message in window]
    texts = [extract_text(message.get("content")) for message in window]
    if roles[1:2] == ["user"] and HEADING_START.match(texts[0]):
        return 1 if _is_plain_text(window[0]) else 0
    is_acknowledged = roles[1:] == ["assistant", "user"] and ACKNOWLEDGMENT.fullmatch(texts[1])
    is_multiline = "\n" in texts[0].strip()
    return 2 if is_acknowledged and is_multiline and all(map(_is_plain_text, window[:2])) else 0


def _split_leading_blocks(question: Message) -> tuple[list[str], Message]:
    """Return the context blocks that start `question`, and the remainder, which is never empty."""
    content = question.get("content")
    blocks: list[str] = []
    if isinstance(content, list):
        for part in content[:-1]:
            if not CONTEXT_BLOCK.fullmatch(text := extract_text([part])):
                break
            blocks.append(text)
        return blocks, question | {"content": content[len(blocks) :]}
    text, end = extract_text(content), 0
    while (block := CONTEXT_BLOCK.match(text, end)) and block.end() < len(text):
        blocks.append(block[0])
        end = block.end()
    return blocks, question | {"content": text[end:]}
