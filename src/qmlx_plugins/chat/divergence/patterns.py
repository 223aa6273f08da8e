"""Builds regular expressions that match a volatile line with any future value."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from qmlx_plugins.support.text import measure_common_prefix

CALENDAR_WORD = (
    r"(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?"
    r"|Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?"
)
_TOKEN = re.compile(r"[A-Za-z0-9_]+|.", re.DOTALL)
_VALUE = re.compile(rf"[A-Za-z_]*[0-9]\w*|{CALENDAR_WORD}|[AaPp][Mm]|[a-f]{{8,}}")
_JOINERS = {*" -/:.,+()年月日时分秒時", "at", "of"}
_SPECIAL = re.compile(r"[\\.^$*+?{}\[\]|()]")
_MAX_ANCHOR_LENGTH = 40


def tokenize_line(line: str) -> list[str]:
    return _TOKEN.findall(line)


def is_value(token: str) -> bool:
    """Return whether `token` looks like part of a number, date, time or hash."""
    return _VALUE.fullmatch(token) is not None


def split_change(old: str, new: str) -> tuple[list[str], str, str, list[str]]:
    """Return the common prefix tokens, the old value, the new value and the common suffix tokens.

    A value includes adjacent value tokens that are equal in both lines, such as a timestamp's year.
    """
    before, after = tokenize_line(old), tokenize_line(new)
    start = _measure_anchor(before[: measure_common_prefix(before, after)])
    old_reversed, new_reversed = before[start:][::-1], after[start:][::-1]
    end = _measure_anchor(old_reversed[: measure_common_prefix(old_reversed, new_reversed)])
    return (
        before[:start],
        "".join(before[start : len(before) - end]),
        "".join(after[start : len(after) - end]),
        before[len(before) - end :],
    )


def _measure_anchor(shared: Sequence[str]) -> int:
    """Return the number of tokens in `shared` before its trailing sequence of values."""
    length = len(shared)
    for index in reversed(range(len(shared))):
        if is_value(shared[index]):
            length = index
        elif shared[index] not in _JOINERS:
            break
    return length


def build_line_pattern(old: str, new: str, others: Iterable[str]) -> str | None:
    """Return a pattern that matches `old` and `new` and none of `others`, or None."""
    for candidate in _generate_candidates(old, new):
        search = re.compile(candidate).search
        if search(old) and search(new) and not any(map(search, others)):
            return candidate
    return None


def _generate_candidates(old: str, new: str) -> Iterator[str]:
    prefix, _, _, suffix = split_change(old, new)
    start = _generalize_tokens(tuple(prefix[:_MAX_ANCHOR_LENGTH]))
    end = _generalize_tokens(tuple(suffix[-_MAX_ANCHOR_LENGTH:]))
    if any(map(str.isalpha, "".join(prefix))):
        yield f"^{start}.*$"
    if any(map(str.isalpha, "".join(suffix))):
        yield f"^{start}.*{end}$"
    if len(all_tokens := tokenize_line(new)) <= _MAX_ANCHOR_LENGTH:
        yield f"^(?=.*\\d){_generalize_tokens(tuple(all_tokens))}$"


@lru_cache(maxsize=256)
def _generalize_tokens(parts: tuple[str, ...]) -> str:
    return "".join(r"\w+" if is_value(part) else _escape_literal(part) for part in parts)


def _escape_literal(text: str) -> str:
    """Escape `text` for a pattern, leaving spaces as they are and encoding unprintable text."""
    if not text.isprintable():
        return text.encode("unicode_escape").decode()
    return _SPECIAL.sub(r"\\\g<0>", text)


def format_toml_list(key: str, patterns: Iterable[str]) -> str:
    quoted = (
        json.dumps(pattern, ensure_ascii=False) if "'" in pattern else f"'{pattern}'"
        for pattern in patterns
    )
    return f"{key} = [{', '.join(quoted)}]"
