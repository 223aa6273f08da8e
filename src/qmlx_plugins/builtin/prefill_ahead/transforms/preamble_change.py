"""The same history under other tools or another system prompt."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from qmlx_plugins.builtin.prefill_ahead.conversation import Conversation
from qmlx_plugins.builtin.prefill_ahead.transforms.line_diff import Hunk, apply_hunks, compute_hunks
from qmlx_plugins.chat.messages import REASONING_FIELDS, dump_json
from qmlx_plugins.support.text import is_reordered, is_similar_text, measure_common_prefix
from qmlx_plugins.types import Message

MAX_MOVED_PARTS = 16


@dataclass(frozen=True)
class PreambleChange:
    """A near copy is stored as a diff, so that it applies to other projects' preambles too."""

    system: list[Message] | None  # replaces the system messages; with None, see `system_hunks`
    system_hunks: tuple[tuple[Hunk, ...], ...]  # for each system message
    tool_hunks: tuple[Hunk, ...] | None  # each tool is one line of JSON; None removes all tools
    drops_reasoning: bool = False
    # The new order of the last parts of the first message, as negative indices.
    opening_part_order: tuple[int, ...] = ()
    kind: Literal["preamble"] = "preamble"

    @property
    def description(self) -> str:
        parts = {
            "another system prompt": self.system is not None,
            "an edited system prompt": any(self.system_hunks),
            "no tools": self.tool_hunks is None,
            "other tools": bool(self.tool_hunks),
        }
        return f"the history with {' and '.join(part for part in parts if parts[part])}"

    @property
    def is_edit(self) -> bool:
        """Whether the result is a near copy, as after a change of mode."""
        return self.system is None and self.tool_hunks is not None

    def build_system(self, source: Conversation) -> list[Message] | None:
        """Return None if the diff does not apply to `source`."""
        if self.system is not None:
            return self.system
        if not any(self.system_hunks):
            return source.system
        if len(self.system_hunks) != len(source.system):
            return None
        system = []
        for index, text in enumerate(source.system_texts):
            if (lines := apply_hunks(self.system_hunks[index], text.split("\n"))) is None:
                return None
            system.append(source.system[index] | {"content": "\n".join(lines)})
        return system

    def build_history(self, messages: list[Message]) -> list[Message]:
        dropped = REASONING_FIELDS if self.drops_reasoning else ()
        first, *rest = (
            {key: message[key] for key in message if key not in dropped} for message in messages
        )
        parts, order = first.get("content"), self.opening_part_order
        if order and isinstance(parts, list) and len(parts) >= len(order):
            first["content"] = [*parts[: -len(order)], *(parts[index] for index in order)]
        return [first, *rest]

    def build_tools(self, source: Conversation) -> list[dict[str, Any]] | None:
        """Return None if the diff does not apply to `source`."""
        if self.tool_hunks is None:
            return []
        lines = apply_hunks(self.tool_hunks, [*map(dump_json, source.tools)])
        return None if lines is None else [*map(json.loads, lines)]


def learn_preamble_change(source: Conversation, observed: Conversation) -> PreambleChange | None:
    """Return the change that turns the preamble of `source` into exactly that of `observed`."""
    old_texts, new_texts = source.system_texts, observed.system_texts
    pairs = list(zip(old_texts, new_texts, strict=False))
    is_near_copy = len(old_texts) == len(new_texts) and all(
        old in new or is_similar_text(old, new) for old, new in pairs
    )
    system_hunks = tuple(compute_hunks(old.split("\n"), new.split("\n")) for old, new in pairs)
    if (part_order := _find_part_order(source, observed)) is None:
        return None
    change = PreambleChange(
        None if is_near_copy else observed.system,
        system_hunks if is_near_copy and any(system_hunks) else (),
        None
        if source.tools and not observed.tools
        else compute_hunks([*map(dump_json, source.tools)], [*map(dump_json, observed.tools)]),
        not is_near_copy and _has_reasoning(source) and not _has_reasoning(observed),
        part_order,
    )
    system, tools = change.build_system(source), change.build_tools(source)
    if system is None or tools is None:
        return None
    return change if observed.has_same_preamble(Conversation(0, tools, system, [], ())) else None


def _find_part_order(source: Conversation, observed: Conversation) -> tuple[int, ...] | None:
    """Return None if the first message was reordered in a way that its parts do not explain."""
    old_text, new_text = source.history[0].text, observed.history[0].text
    if old_text == new_text or not is_reordered(old_text, new_text):
        return ()
    old, new = source.messages[0].get("content"), observed.messages[0].get("content")
    if not (isinstance(old, list) and isinstance(new, list) and len(old) == len(new)):
        return None
    moved = new[measure_common_prefix(old, new) :]
    if len(moved) > MAX_MOVED_PARTS or any(part not in old[-len(moved) :] for part in moved):
        return None
    return tuple(old.index(part, -len(moved)) - len(old) for part in moved)


def _has_reasoning(conversation: Conversation) -> bool:
    return any(message.reasoning for message in conversation.request_history)
