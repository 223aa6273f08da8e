"""Finds the date in a preamble, and formats another date in the same way."""

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime
from itertools import islice, takewhile
from typing import NamedTuple

from qmlx_plugins.chat.messages import Chat

# Where two give the same text on some days, the more common one is first.
DATE_FORMATS = (
    "{d:%Y-%m-%d}",
    "{d:%B} {d.day}, {d.year}",
    "{d:%b %d %Y}",
    "{d:%d %b %Y}",
    "{d.day} {d:%B %Y}",
    "{d:%b} {d.day}, {d.year}",
    "{d:%B %d, %Y}",
    "{d:%b %d, %Y}",
    "{d:%d %B %Y}",
    "{d.day} {d:%b %Y}",
    "{d:%B} {d.day}{th}, {d.year}",
    "{d.day}{th} {d:%B %Y}",
    "{d.month}/{d.day}/{d.year}",
    "{d:%m/%d/%Y}",
    "{d:%d/%m/%Y}",
    "{d.day}/{d.month}/{d.year}",
    "{d:%d.%m.%Y}",
    "{d.day}.{d.month}.{d.year}",
    "{d:%Y/%m/%d}",
    "{d.year}/{d.month}/{d.day}",
    "{d.year}年{d.month}月{d.day}日",
    "{d:%B %Y}",
)
WEEKDAY_FORMATS = ("{d:%A}", "{d:%a}", "星期{chinese}")
DATE_LABEL = re.compile(r"today|current|(?<![a-z])date\b|今天|日期", re.IGNORECASE)
TIME_OF_DAY = re.compile(r"[\s,T]{1,3}(?:at )?\d\d?:\d\d")
# A template may escape these characters, as it does in JSON.
CONTEXT_DELIMITER = re.compile(r'[\n"]|\\.')
CONTEXT_LENGTH = 40  # characters on each side of a date that distinguish it from others
MAX_LINE_RADIUS = 1000  # the most characters on each side that count as its line
MAX_DATES = 32  # examined in one text


class DateChange(NamedTuple):
    """A date with the words around it, as it was and as it will be."""

    old: str
    new: str
    line: str
    is_labeled: bool
    has_clock: bool


def get_local_and_utc_dates(timestamp: float) -> tuple[date, date]:
    """Return the local date and the UTC date. JavaScript's `toISOString` prints the second."""
    utc = datetime.fromtimestamp(timestamp, UTC)
    return utc.astimezone().date(), utc.date()


def list_preamble_texts(chat: Chat) -> list[str]:
    """The system text, then the tools and the messages before the first reply."""
    opening = takewhile(lambda message: message.role != "assistant", chat.history)
    return [
        chat.system_text,
        *(tool.definition for tool in chat.tools),
        *(message.text for message in opening),
    ]


def find_date_changes(chat: Chat, then: float, now: float) -> list[DateChange]:
    """Return how the dates in `chat`, sent at time `then`, would differ at time `now`.

    The result is empty if the client also prints the time of day, which cannot be predicted.
    """
    if get_local_and_utc_dates(then) == get_local_and_utc_dates(now):
        return []
    system, *others = list_preamble_texts(chat)
    for old, new in zip(get_local_and_utc_dates(then), get_local_and_utc_dates(now), strict=True):
        in_system = list(_find_dates(system, old, new))
        all_dates = [
            *in_system,
            *(match for text in others for match in _find_dates(text, old, new)),
        ]
        # A bare date may be a commit's or a file's, so it counts only if none has a label.
        labeled = [match for match in all_dates if match.is_labeled]
        if dated := labeled or [match for match in in_system if not match.has_clock]:
            has_clock = any(match.has_clock for match in dated)
            return [] if has_clock else [match for match in dated if match.old != match.new]
    return []


def _find_dates(text: str, old: date, new: date) -> Iterator[DateChange]:
    dates, weekdays = (
        _build_replacements(DATE_FORMATS, old, new),
        _build_replacements(WEEKDAY_FORMATS, old, new),
    )
    words = dates | weekdays
    any_word, consumed_end = _compile_alternatives(words), 0
    for match in islice(
        _compile_alternatives(dates).finditer(text), MAX_DATES if str(old.year) in text else 0
    ):
        start, end = match.span()
        if start >= consumed_end:
            before = CONTEXT_DELIMITER.split(
                text[max(consumed_end, start - CONTEXT_LENGTH) : start]
            )[-1].lstrip()
            after = CONTEXT_DELIMITER.split(text[end : end + CONTEXT_LENGTH])[0].rstrip()
            context, consumed_end = before + match[0] + after, end + len(after)
            lead, trail = (
                text[max(0, start - MAX_LINE_RADIUS) : end],
                text[end : end + MAX_LINE_RADIUS],
            )
            line = lead.rpartition("\n")[2] + trail.partition("\n")[0]
            changed = any_word.sub(lambda word: words[word[0]], context)
            has_clock = bool(TIME_OF_DAY.match(after))
            yield DateChange(context, changed, line, bool(DATE_LABEL.search(before)), has_clock)


def _build_replacements(formats: tuple[str, ...], old: date, new: date) -> dict[str, str]:
    return {_format_date(form, old): _format_date(form, new) for form in reversed(formats)}


def _format_date(form: str, day: date) -> str:
    th = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd", 31: "st"}.get(day.day, "th")
    return form.format(d=day, th=th, chinese="一二三四五六日"[day.weekday()])


def _compile_alternatives(words: dict[str, str]) -> re.Pattern[str]:
    """Match any of `words`, where it is not part of a longer word or number."""
    patterns = (
        (r"(?<![A-Za-z\d])" if word[0].isascii() else "") + re.escape(word) + r"(?![a-z\d])"
        for word in sorted(words, key=len, reverse=True)
    )
    return re.compile("|".join(patterns))
