"""Counts the characters that are prefilled again, excluding those that the client discarded."""

from collections.abc import Sequence

from qmlx_plugins.chat.messages import ParsedMessage
from qmlx_plugins.support.text import measure_common_prefix


def count_retained_suffix(old: str, new: str) -> int:
    """Count the characters of `old` after the first difference that `new` also has."""
    start = measure_common_prefix(old, new)
    (first_line, *before), after = old[start:].split("\n"), new[start:].split("\n")
    new_lines = set(after)
    retained_size = min(len(first_line), len(after[0])) + sum(
        len(line) + 1 for line in before if line in new_lines
    )
    return min(retained_size, len(new) - start)


def count_retained_text(old: str, new: str) -> int:
    """Count the characters of `old` that `new` also has, including the common prefix."""
    return (
        len(old)
        if old == new
        else measure_common_prefix(old, new) + count_retained_suffix(old, new)
    )


def count_retained_history(before: Sequence[ParsedMessage], after: Sequence[ParsedMessage]) -> int:
    """Count the characters of `before` that `after` also has.

    An unchanged message counts at any index. A changed one is compared with the same index.
    """
    start = measure_common_prefix(before, after)
    new_messages = set(after[start:]) if start < len(before) else set()
    retained_size = sum(message.size for message in before[:start])
    for index, old in enumerate(before[start:], start):
        if old in new_messages:
            retained_size += old.size
        elif index < len(after) and after[index].role == old.role:
            retained_size += count_retained_text(old.full_text, after[index].full_text)
    return retained_size
