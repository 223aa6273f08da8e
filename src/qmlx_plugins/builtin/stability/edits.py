"""Edits to a request's system prompt and tools. Each returns a copy."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from qmlx_plugins.builtin.stability.patterns import LineMatcher
from qmlx_plugins.chat.messages import SYSTEM_ROLES, get_tool_name
from qmlx_plugins.types import Message

LineEdit = Callable[[str], str | None]


def drop_system_lines(messages: list[Message], patterns: LineMatcher) -> list[Message]:
    return edit_system_lines(
        messages, lambda line: line if patterns.find_pattern(line) is None else None
    )


def edit_system_lines(messages: list[Message], edit: LineEdit) -> list[Message]:
    """Pass each line of the leading system messages through `edit`. None removes the line."""
    system = takewhile(lambda message: message.get("role") in SYSTEM_ROLES, messages)
    edited = [_edit_field(message, "content", edit) for message in system]
    return [*edited, *messages[len(edited) :]]


def sort_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not all(isinstance(tool, dict) for tool in tools):
        return tools  # the host rejects them
    return sorted(tools, key=get_tool_name)


def _edit_field(container: Any, key: str, edit: LineEdit) -> Any:
    """Edit the text in `container[key]`, where `container` is a message or a content part."""
    match container.get(key) if isinstance(container, dict) else None:
        case str(text):
            return container | {key: _edit_text(text, edit)}
        case list(parts):
            return container | {key: [_edit_field(part, "text", edit) for part in parts]}
    return container


def _edit_text(text: str, edit: LineEdit) -> str:
    lines = zip(text.splitlines(), text.splitlines(keepends=True), strict=True)
    return "".join(
        edited + full_line[len(line) :]
        for line, full_line in lines
        if (edited := edit(line)) is not None
    )
