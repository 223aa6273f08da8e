"""Finds and classifies the first difference between consecutive requests of a conversation."""

from dataclasses import replace

from qmlx_plugins.chat import rules
from qmlx_plugins.chat.divergence.append_only import estimate_avoidable_fraction
from qmlx_plugins.chat.divergence.cost import count_retained_history
from qmlx_plugins.chat.divergence.history import (
    find_history_change,
    find_late_system,
    is_summarized,
)
from qmlx_plugins.chat.divergence.result import Divergence
from qmlx_plugins.chat.divergence.system import find_system_change
from qmlx_plugins.chat.divergence.tools import find_tools_change
from qmlx_plugins.chat.messages import Chat
from qmlx_plugins.support.text import extract_excerpt

__all__ = ["Divergence", "find_argument_change", "find_divergence", "is_tail_after_message"]

_MAX_FRAMING_TOKENS = 64  # more than any template adds around a message or a tool call


def find_divergence(old: Chat, new: Chat, tail_tokens: int = 0) -> Divergence | None:
    """Return the first difference in the tools, the system prompt or the history, or None.

    `old` may end with the model's reply, which is then compared with the client's copy.
    `tail_tokens` is the number of tokens of the old prompt after the first difference, if known.
    """
    divergence = find_tools_change(old, new) or find_system_change(old, new)
    if divergence and is_summarized(old, new):  # a summary resets the pins
        setting = None if (divergence.setting or "").startswith("pin_lines") else divergence.setting
        return replace(
            divergence, summary=f"{divergence.summary[:-1]}, after a summary.", setting=setting
        )
    if divergence is None and (divergence := find_history_change(old, new)):
        start = (divergence.message or 0) - len(new.system)
        if not is_tail_after_message(old, start, tail_tokens):  # the prompts diverge earlier
            divergence = find_late_system(old, new) or find_argument_change(old, new) or divergence
    return divergence and replace(
        divergence, append_only_fraction=estimate_avoidable_fraction(old, new, divergence)
    )


def is_tail_after_message(chat: Chat, start: int, tail_tokens: int) -> bool:
    """Return whether the last `tail_tokens` of the prompt can all lie in `history[start:]`."""
    later_messages = chat.history[start:]
    frame_count = 1 + sum(1 + len(message.calls) for message in later_messages)
    return (
        tail_tokens
        <= sum(message.size for message in later_messages) + _MAX_FRAMING_TOKENS * frame_count
    )


def find_argument_change(old: Chat, new: Chat) -> Divergence | None:
    """Return the change of template arguments, if any. The template may not render them."""
    before, after = dict(old.arguments), dict(new.arguments)
    changed_names = [name for name in before | after if before.get(name) != after.get(name)]
    if not changed_names:
        return None
    old_text, new_text = (
        extract_excerpt(
            ", ".join(f"{name} = {values.get(name, '(not set)')}" for name in changed_names), 0
        )[0]
        for values in (before, after)
    )
    summary = "A template argument changed."
    lost_characters = count_retained_history(old.history, new.history)
    subject = extract_excerpt(", ".join(changed_names), 0)[0]
    return Divergence(
        rules.TEMPLATE_ARGUMENT,
        None,
        "template",
        old_text,
        new_text,
        summary,
        lost_characters,
        subject=subject,
    )
