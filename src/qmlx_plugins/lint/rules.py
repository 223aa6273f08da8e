"""Defines the file rules (QL1xx) and chat template rules (QL2xx). `RULES` lists every rule."""

from qmlx_plugins.chat.rules import (
    ERROR,
    FILL_ONCE_FIX,
    FREEZE_FIX,
    MOVE_FIX,
    NOTE,
    SYSTEM_POSITION_HINT,
    WARNING,
    register_rule,
)
from qmlx_plugins.chat.rules import RULES as RULES

CLOCK = register_rule(
    "QL101",
    "clock",
    ERROR,
    "The time of day goes into a system prompt or a tool definition." + SYSTEM_POSITION_HINT,
    FREEZE_FIX,
)
RANDOM = register_rule(
    "QL102",
    "random-value",
    ERROR,
    "A fresh random value, such as a UUID, goes into a system prompt or a tool definition.",
    MOVE_FIX,
)
MESSAGE_VALUE = register_rule(
    "QL103",
    "per-message-value",
    ERROR,
    "A message id, request id or turn counter goes into a system prompt or a tool definition.",
    MOVE_FIX,
)
DATE = register_rule(
    "QL104",
    "date",
    WARNING,
    "Today's date goes into a system prompt, so a conversation goes cold at midnight.",
    "Keep the date that the conversation began with, or pin the line with `pin_lines`.",
)
UNORDERED = register_rule(
    "QL105",
    "unordered",
    WARNING,
    "An unspecified order goes into a system prompt, a schema or the tool list. A Python set and "
    "a Rust hash map have a different order in each process, and a Go map in each iteration. "
    "Neither a directory nor an MCP server guarantees an order.",
    "Sort it.",
)
MAYBE_VOLATILE = register_rule(
    "QL106",
    "maybe-volatile",
    WARNING,
    "A value looks volatile, but the files do not show that it is, or that this text is a "
    "system prompt. In the newest user message it does no harm.",
    "If this is a system prompt and the value changes between turns, move the value to the "
    "newest user message.",
)
RETRIEVED = register_rule(
    "QL107",
    "retrieved-block",
    NOTE,
    "Retrieved memories, search results or a directory listing appear to go into a system prompt.",
    FILL_ONCE_FIX,
)
UNSAVED_REPLY = register_rule(
    "QL108",
    "unsaved-reply",
    NOTE,
    "A streaming loop can be left without reaching the line that saves its reply, so the next "
    "request's history lacks what the model wrote.",
    "Save the partial reply in a `finally` block.",
)
START_VALUE = register_rule(
    "QL109",
    "per-start-value",
    WARNING,
    "A clock or random value is read once, at start-up or in a constructor, and goes into a "
    "system prompt. Turns stay warm, but a conversation resumed after a restart is cold.",
    "Store the value with the conversation, or leave it out.",
)
TEMPLATE_DATE = register_rule(
    "QL201",
    "template-date",
    WARNING,
    "The chat template prints the date or time, so every conversation goes cold when it changes.",
    "Serve a copy of the template with a fixed date, or pass one as a template argument.",
)
REASONING_FIELD = register_rule(
    "QL203",
    "reasoning-field",
    WARNING,
    "Reasoning is sent back under a field that the chat template does not read.",
    "Send it under the field that the template reads, unless your server renames it.",
)
