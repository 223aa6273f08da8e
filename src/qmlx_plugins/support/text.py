"""Text helpers: the first difference of two strings, excerpts, and escaping for output."""

import re
from collections import Counter
from collections.abc import Sequence

EXCERPT_WIDTH = 160
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ITEM = re.compile(r"""[^\s,;.{}\[\]()"']+""")
_UNSAFE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]|^(\\s*:)(?=:)|#(?=#\\[)"
)


def measure_common_prefix(old: Sequence[object], new: Sequence[object]) -> int:
    """Return the length of the common prefix. Compares growing slices, so the loop runs in C."""
    low, high, step = 0, min(len(old), len(new)), 256
    while low < high:
        end = min(low + step, high)
        if old[low:end] == new[low:end]:
            low, step = end, step * 4
        else:
            high, step = end - 1, max(1, (end - low) // 4)
    return low


def extract_excerpt(text: str, offset: int) -> tuple[str, int]:
    """Return the line at `offset`, truncated to EXCERPT_WIDTH, and the offset within it."""
    min_start = max(0, offset - EXCERPT_WIDTH)
    start = max(min_start, text.rfind("\n", min_start, offset) + 1)
    line = text[start : offset + EXCERPT_WIDTH].partition("\n")[0]
    window_start = max(0, min(offset - start - EXCERPT_WIDTH // 2, len(line) - EXCERPT_WIDTH))
    return line[window_start : window_start + EXCERPT_WIDTH], offset - start - window_start


def find_differing_lines(old: str, new: str) -> tuple[str, str]:
    """Return an excerpt of each text at their first difference; "" opposite an added line."""
    offset = measure_common_prefix(old, new)
    if old != new and is_respaced(old, new):
        return _quote_context(old, offset), _quote_context(new, offset)
    start = old.rfind("\n", 0, offset) + 1
    if offset > start and not (old[offset : offset + 1] + new[offset : offset + 1]).strip("\n"):
        start = offset
    before, after = old[start:].lstrip("\n"), new[start:].lstrip("\n")
    added, removed = _occurs_later(before, after), _occurs_later(after, before)
    if added != removed:
        return ("", extract_excerpt(after, 0)[0]) if added else (extract_excerpt(before, 0)[0], "")
    offset = measure_common_prefix(before, after)
    return extract_excerpt(before, offset)[0], extract_excerpt(after, offset)[0]


def is_respaced(old: str, new: str) -> bool:
    """Whether only white space differs, up to the end of the line that follows the difference."""
    offset = measure_common_prefix(old, new)
    before, after = (text[offset:].lstrip().partition("\n")[0].split() for text in (old, new))
    return before == after


def is_reordered(old: str, new: str) -> bool:
    """Whether the texts have the same lines or list items."""
    if len(old) != len(new):
        return False
    start = old.rfind("\n", 0, measure_common_prefix(old, new)) + 1
    end = f"{old}\n".find("\n", len(old) - measure_common_prefix(old[::-1], new[::-1]))
    return Counter(_ITEM.findall(old, start, end)) == Counter(_ITEM.findall(new, start, end))


def is_similar_text(old: str, new: str) -> bool:
    """Return whether more than half of the longer text also occurs in the other."""
    suffix_length = measure_common_prefix(old[::-1], new[::-1])
    common_end_length = measure_common_prefix(old, new) + suffix_length
    common_line_length = sum(map(len, set(old.splitlines()).intersection(new.splitlines())))
    return 2 * max(common_end_length, common_line_length) > max(len(old), len(new))


def _occurs_later(text: str, other: str) -> bool:
    return f"\n{text[:EXCERPT_WIDTH]}" in other


def _quote_context(text: str, offset: int) -> str:
    """Return the repr of the text on both sides of `offset`, which shows its white space."""
    preceding, following = text[:offset][-EXCERPT_WIDTH // 4 :], text[offset:][: EXCERPT_WIDTH // 4]
    end = following.find("\n", len(following) - len(following.lstrip()))
    return repr(
        preceding[preceding.rstrip().rfind("\n") + 1 :]
        + (following if end < 0 else following[:end])
    )


def encode_utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a snake_case, camelCase or dotted name."""
    return [word.lower() for word in _WORD.findall(name)]


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def escape_unprintable(text: str) -> str:
    """Escape control characters, and the `::` and `##[` that start a CI runner's commands."""
    return _UNSAFE.sub(lambda match: _escape_character(match[0]), text.replace("\t", " "))


def _escape_character(text: str) -> str:
    code = ord(text[-1])
    return text[:-1] + (f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}")
