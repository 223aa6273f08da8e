"""Builds the change notices that tell a model how its preamble has changed."""

import json
from collections import Counter
from typing import Any

from qmlx_plugins.chat.line_changes import describe_line_changes
from qmlx_plugins.chat.messages import get_tool_name
from qmlx_plugins.chat.notice_rendering import USER_NOTICE_PREFIX
from qmlx_plugins.chat.preamble import Preamble

# A shorter shared history is cheap to prefill again, and could be a coincidence.
MIN_SHARED_CHARACTERS = 1000
MAX_NOTICE_CHARACTERS = 32_000  # for the notices of one turn
MAX_NOTICE_FRACTION = 0.25  # of the prompt, for all of a conversation's notices
END_OF_CHANGES = "End of changes."
NO_TOOLS = "No tool can be called now. Answer in text."


def describe_changes(frozen: Preamble, previous: Preamble, current: Preamble) -> list[str]:
    """Return the notices that update `previous` to `current`, for `create_notice_message`.

    `frozen` is the preamble in the prompt, and `previous` is `frozen` with the earlier notices
    applied. The opening context is user text, so its changes get a separate user-role notice.
    """
    instructions = describe_line_changes("instructions", previous.system_text, current.system_text)
    tools = _describe_tool_changes(*map(_index_tools, (frozen, previous, current)))
    context = describe_line_changes("opening context", previous.context_text, current.context_text)
    notices = (("", instructions + tools), (USER_NOTICE_PREFIX, context))
    return [prefix + _join_sections(sections) for prefix, sections in notices if sections]


def _join_sections(sections: list[str]) -> str:
    """Join `sections`. Templates trim a message, so trailing whitespace needs a line after it."""
    text = "\n\n".join(sections)
    return text if text == text.rstrip() else f"{text}\n\n{END_OF_CHANGES}"


def is_similar_preamble(old: Preamble, new: Preamble) -> bool:
    """Return whether the system prompts share half of their lines, or of their words if short."""
    split = str.splitlines if old.system_text.count("\n") > 3 else str.split
    old_counts, new_counts = Counter(split(old.system_text)), Counter(split(new.system_text))
    max_length = max(_count_characters(old_counts), _count_characters(new_counts))
    return 2 * _count_characters(old_counts & new_counts) >= max_length


def _count_characters(segments: Counter[str]) -> int:
    return sum(len(segment) * count for segment, count in segments.items())


def _index_tools(preamble: Preamble) -> dict[str, Any]:
    """Return the tools by name, so that a comparison ignores the order of tools and keys."""
    return {get_tool_name(tool): tool for tool in preamble.tools}


def _describe_tool_changes(
    frozen: dict[str, Any], previous: dict[str, Any], current: dict[str, Any]
) -> list[str]:
    if previous and not current:
        return [NO_TOOLS]
    changed = [name for name in current if previous.get(name) != current[name]]
    restored = [name for name in changed if frozen.get(name) == current[name]]
    definitions = [
        json.dumps(current[name], ensure_ascii=False) for name in changed if name not in restored
    ]
    sections = (
        (
            "These tools can no longer be called: ",
            ", ".join(name for name in previous if name not in current),
        ),
        ("These tools can be called as first defined: ", ", ".join(restored)),
        ("These tools are new or have a new definition:\n", "\n".join(definitions)),
    )
    return [heading + text for heading, text in sections if text]
