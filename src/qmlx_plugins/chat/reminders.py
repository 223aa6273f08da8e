"""Detects reminders: text that a client adds to its newest message and removes a turn later."""

import re
from typing import NamedTuple

_TAGGED_TEXT = re.compile(r"(\s*+<([\w-]++)[^>]*+>).*(</\2>\s*+)", re.DOTALL)


class Reminder(NamedTuple):
    """The pattern of a reminder.

    `prefix` and `suffix` are each an opening and a closing tag with any text between them, or a
    fixed text and "".
    """

    prefix: tuple[str, str]
    suffix: tuple[str, str]

    @classmethod
    def from_difference(cls, before: str, after: str) -> "Reminder | None":
        """Return the reminder whose removal turns `before` into `after`, if there is one."""
        if not after or after == before or after not in before:
            return None
        partition = before.rpartition if before.endswith(after) else before.partition
        leading, _, trailing = partition(after)
        return cls(_extract_delimiters(leading), _extract_delimiters(trailing))

    def remove_from(self, text: str) -> str | None:
        """Return `text` without a reminder of this pattern, or None if it has none."""
        prefix_opening, prefix_closing = self.prefix
        suffix_opening, suffix_closing = self.suffix
        if not (
            text.startswith(prefix_opening) and text.endswith(suffix_closing or suffix_opening)
        ):
            return None
        find = text.find if suffix_closing and not prefix_closing else text.rfind
        end = find(suffix_opening, len(prefix_opening))
        start = len(prefix_opening)
        if prefix_closing:
            start = text.rfind(prefix_closing, start, end)
        return text[start + len(prefix_closing) : end] if min(start, end) >= 0 else None

    @property
    def is_delimited(self) -> bool:
        """Whether a line break or punctuation separates the reminder from the message."""
        leading = "".join(self.prefix).rstrip(" ")
        trailing = "".join(self.suffix).lstrip(" ")
        return (
            bool((leading + trailing).strip())
            and leading[-1:] in "\n>]):"
            and trailing[:1] in "\n<[("
        )


def _extract_delimiters(text: str) -> tuple[str, str]:
    return (match[1], match[3]) if (match := _TAGGED_TEXT.fullmatch(text)) else (text, "")
