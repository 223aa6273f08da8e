"""Classifies changes to the tool list."""

from qmlx_plugins.chat import rules
from qmlx_plugins.chat.divergence.cost import count_retained_history, count_retained_text
from qmlx_plugins.chat.divergence.result import Divergence
from qmlx_plugins.chat.messages import Chat
from qmlx_plugins.chat.rules import Rule
from qmlx_plugins.support.text import find_differing_lines, is_reordered, measure_common_prefix


def find_tools_change(old: Chat, new: Chat) -> Divergence | None:
    if old.tools == new.tools:
        return None
    before, after = dict(old.tools), dict(new.tools)
    later_tools = old.tools[measure_common_prefix(old.tools, new.tools) :]
    lost_characters = sum(
        min(len(definition), len(after.get(name, ""))) for name, definition in later_tools
    )
    lost_characters += count_retained_text(
        old.system_text, new.system_text
    ) + count_retained_history(old.history, new.history)
    names = find_differing_lines(", ".join(before), ", ".join(after))

    def create_divergence(
        rule: Rule, summary: str, subject: str | None = None, texts: tuple[str, str] = names
    ) -> Divergence:
        setting = "sort_tools = true" if rule is rules.TOOLS_REORDERED else None
        return Divergence(
            rule, None, "tools", *texts, summary, lost_characters, subject=subject, setting=setting
        )

    if added := [name for name in after if name not in before]:
        return create_divergence(rules.TOOLS_ADDED, "A tool was added mid-conversation.", added[0])
    if removed := [name for name in before if name not in after]:
        return create_divergence(
            rules.TOOLS_ADDED, "A tool was removed mid-conversation.", removed[0]
        )
    for name, definition in after.items():
        if definition != before[name]:
            is_order_change = is_reordered(before[name], definition)
            description = (
                "has its keys or a list in another order"
                if is_order_change
                else "was described anew"
            )
            texts = find_differing_lines(before[name], definition)
            return create_divergence(rules.TOOL_REDEFINED, f"A tool {description}.", name, texts)
    if len(old.tools) != len(new.tools):
        return create_divergence(rules.TOOLS_ADDED, "A tool is listed a different number of times.")
    return create_divergence(rules.TOOLS_REORDERED, "The same tools came in another order.")
