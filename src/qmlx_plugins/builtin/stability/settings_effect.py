"""Separates the effect of an edit of `[stability]` from the changes that the client made."""

from dataclasses import replace

from qmlx_plugins.builtin.stability.append_only import KEEP_REASONING_ARGUMENTS
from qmlx_plugins.builtin.stability.patterns import PatternSetting
from qmlx_plugins.chat.divergence import Divergence, find_argument_change, find_divergence
from qmlx_plugins.chat.messages import Chat
from qmlx_plugins.config.schema import StabilityConfig


def remove_settings_effect(
    divergence: Divergence,
    old: Chat,
    new: Chat,
    old_settings: StabilityConfig,
    new_settings: StabilityConfig,
) -> Divergence | None:
    """Return the first difference of `old` and `new` that the edit of the settings cannot explain.

    `divergence` is their first difference of any kind. None means that the edit explains them all.
    """
    patterns = set(old_settings.drop_lines) ^ set(new_settings.drop_lines)
    patterns |= set(old_settings.pin_lines) ^ set(new_settings.pin_lines)
    matcher = PatternSetting("edited [stability]", sorted(patterns)).create_matcher()

    def normalize_chat(chat: Chat) -> Chat:
        if matcher and chat.system:
            lines = (
                line for line in chat.system_text.splitlines() if not matcher.find_pattern(line)
            )
            chat = replace(chat, system=(chat.system[0]._replace(text="\n".join(lines).strip()),))
        if old_settings.sort_tools != new_settings.sort_tools:
            chat = replace(chat, tools=tuple(sorted(chat.tools)))
        if old_settings.append_only != new_settings.append_only:
            arguments = (item for item in chat.arguments if item[0] not in KEEP_REASONING_ARGUMENTS)
            chat = replace(chat, arguments=tuple(arguments))
        return chat

    normalized = normalize_chat(old), normalize_chat(new)
    if normalized == (old, new):
        return divergence
    if divergence.role == "template":
        return find_argument_change(*normalized)
    return find_divergence(*normalized)
