"""Classifies changes to the system prompt, and suggests the setting that removes them."""

import re
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from qmlx_plugins.chat import rules
from qmlx_plugins.chat.divergence import patterns
from qmlx_plugins.chat.divergence.cost import count_retained_history, count_retained_suffix
from qmlx_plugins.chat.divergence.result import Divergence
from qmlx_plugins.chat.messages import Chat
from qmlx_plugins.chat.rules import Cadence, Rule
from qmlx_plugins.support.text import (
    extract_excerpt,
    find_differing_lines,
    is_reordered,
    is_respaced,
    measure_common_prefix,
    split_words,
)

_BILLING_HEADER = "x-anthropic-billing-header:"
_MAX_VOLATILE_LINES = 8
_MAX_VALUE_LENGTH = 200
_TIME_PATTERNS = [
    (re.compile(r"(?<!\d)\d\d?:\d\d:\d\d|\b1[5-9]\d{8}(\d{3})?\b|\d{8}T\d{6}"), Cadence.SECOND),
    (re.compile(r"(?<!\d)\d\d?(:\d\d|[时時]\d\d?分)"), Cadence.MINUTE),
    (re.compile(r"\b\d\d? ?[AaPp][Mm]\b"), Cadence.HOUR),
    (
        re.compile(
            rf"\b({patterns.CALENDAR_WORD})\b|(?<!\d)\d{{4}}[-/.年]\d\d?[-/.月]\d\d?(?![\dA-Fa-f])"
            r"|\b\d\d?[-/.]\d\d?[-/.]\d{4}\b|\b\d\d?/\d\d?/\d\d\b"
        ),
        Cadence.DAY,
    ),
]
_ID_WORDS = {"id", "uuid", "nonce", "hash"}
_BARE_LABEL = re.compile(r"\W*\w+([ -]\w+){0,2}\W*[:=>]\W*")
_HEADING = re.compile(r"\s*(#{1,6} .{1,80}|<[A-Za-z][^<>]{0,80}>|[^-*\s].{0,100}:)\s*")
_BLOCK_PATTERNS = [
    (re.compile(r"memor|recall|retriev|knowledge|\bsources?\b|context", re.I), "retrieved text"),
    (re.compile(r"files|folder|director|workspace|tree\b|git status", re.I), "a folder listing"),
]


class _LineChange(NamedTuple):
    """The kind of a changed value. `is_bare` means that the line has only a label and a value."""

    rule: Rule
    cadence: Cadence
    description: str
    is_bare: bool = False


def find_system_change(old: Chat, new: Chat) -> Divergence | None:
    if old.system == new.system or old.system_text == new.system_text:
        return None
    texts = old.system_text, new.system_text
    lost_characters = count_retained_suffix(*texts) + count_retained_history(
        old.history, new.history
    )
    if old.moved_up != new.moved_up and _strip_late_system(old) == _strip_late_system(new):
        summary = "A system message came mid-conversation, and the server moved it to the top."
        return Divergence(
            rules.LATE_SYSTEM, 0, "system", *find_differing_lines(*texts), summary, lost_characters
        )
    before, after = (text.splitlines() for text in texts)
    line_index = measure_common_prefix(before, after)
    subject = setting = None
    if is_respaced(*texts):
        line_index = texts[0].count("\n", 0, measure_common_prefix(*texts))
        change = _LineChange(rules.RESPACED, Cadence.SOMETIMES, "The white space")
    elif is_reordered(*texts):
        change = _LineChange(rules.REORDERED, Cadence.SOMETIMES, "The order of a list")
    else:
        change, subject, setting = _classify_change(before, after, line_index)
    return Divergence(
        change.rule,
        measure_common_prefix(old.system, new.system),
        (new.system or old.system)[0].role,
        *find_differing_lines(*texts),
        summary=f"{change.description} changed at line {line_index + 1} of the system prompt.",
        lost_characters=lost_characters,
        cadence=change.cadence,
        subject=subject,
        setting=setting,
    )


def _strip_late_system(chat: Chat) -> str:
    text = chat.system_text.rstrip()
    for late_text in reversed(chat.moved_up):
        text = text.removesuffix(late_text.rstrip()).rstrip()
    return text


def _classify_change(
    before: list[str], after: list[str], line_index: int
) -> tuple[_LineChange, str | None, str | None]:
    """Return the change at `line_index`, the heading above it, and the suggested setting."""
    change = (
        _classify_line(before[line_index], after[line_index])
        if line_index < min(len(before), len(after))
        else None
    )
    heading = next((line for line in reversed(before[:line_index]) if _HEADING.fullmatch(line)), "")
    block = _classify_block(heading, next(filter(None, after[line_index:]), ""))
    is_list_item = change is not None and change.rule is rules.SYSTEM_ID and not change.is_bare
    if change and not (block and (is_list_item or len(before) != len(after))):
        return change, None, _suggest_setting(before, after)
    wording = _LineChange(rules.SYSTEM_TEXT, Cadence.SOMETIMES, "The wording")
    return block or wording, heading.strip() or None, None


def _classify_block(heading: str, line: str) -> _LineChange | None:
    """Classify by `heading`, or by `line` if that is the heading of an added or removed block."""
    label = line if _HEADING.fullmatch(line) else heading
    for pattern, description in _BLOCK_PATTERNS:
        if pattern.search(label):
            return _LineChange(rules.SYSTEM_BLOCK, Cadence.SOMETIMES, f"A block with {description}")
    return None


@lru_cache(maxsize=1)  # the first changed line is classified again for the setting
def _classify_line(old: str, new: str) -> _LineChange | None:
    if old.startswith(_BILLING_HEADER) and new.startswith(_BILLING_HEADER):
        return _LineChange(
            rules.BILLING_HEADER, Cadence.REQUEST, "The billing header", is_bare=True
        )
    offset = measure_common_prefix(old, new)
    is_whole_line = len(new) < _MAX_VALUE_LENGTH
    if not is_whole_line:
        start = offset - extract_excerpt(new, offset)[1]
        old, new = old[start : offset + _MAX_VALUE_LENGTH], new[start : offset + _MAX_VALUE_LENGTH]
    prefix, old_value, new_value, suffix = patterns.split_change(old, new)
    label = "".join(prefix)
    if not (_contains_values(old_value) and _contains_values(new_value)):
        named_id = _ID_WORDS.intersection(split_words(label)[-2:])
        if not named_id or " " in old_value + new_value:
            return None
    for pattern, cadence in _TIME_PATTERNS:
        if pattern.search(old_value) and pattern.search(new_value):
            if cadence is Cadence.DAY:
                return _LineChange(rules.SYSTEM_DATE, cadence, "The date")
            return _LineChange(rules.SYSTEM_CLOCK, cadence, "A clock")
    is_bare = is_whole_line and _BARE_LABEL.fullmatch(label[:60]) is not None and len(label) < 60
    is_bare = is_bare and " " not in new_value and not any(map(str.isalpha, "".join(suffix)))
    return _LineChange(rules.SYSTEM_ID, Cadence.REQUEST, "An id or counter", is_bare)


def _contains_values(text: str) -> bool:
    """Return whether `text` consists of numbers and dates rather than prose."""
    parts = [part for part in patterns.tokenize_line(text) if part[-1].isalnum() and part.isascii()]
    value_count = sum(map(patterns.is_value, parts))
    return value_count > 0 and (patterns.is_value(parts[0]) or 2 * value_count >= len(parts))


def _suggest_setting(before: list[str], after: list[str]) -> str | None:
    """Return one setting for all volatile lines: `drop_lines` only if every line is bare."""
    pairs = ((old, new) for old, new in zip(before, after, strict=False) if old != new)
    max_line_count = (
        _MAX_VOLATILE_LINES if len(before) == len(after) else 1
    )  # later lines may have shifted
    unchanged_lines = set(before).intersection(after)
    is_bare_by_pattern: dict[str, bool] = {}
    for old, new in islice(pairs, max_line_count):
        change = _classify_line(old, new)
        if change is None:
            continue
        is_billing = change.rule is rules.BILLING_HEADER
        pattern = (
            f"^{_BILLING_HEADER}"
            if is_billing
            else patterns.build_line_pattern(old, new, unchanged_lines)
        )
        if pattern:
            is_bare_by_pattern[pattern] = change.is_bare
    if not is_bare_by_pattern:
        return None
    return patterns.format_toml_list(
        "drop_lines" if all(is_bare_by_pattern.values()) else "pin_lines", is_bare_by_pattern
    )
