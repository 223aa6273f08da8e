"""Serialises a history as one text.

A history is a sequence of **segments**, the texts that come from its messages. Everything between
two segments, such as a separator and a role label, is a **delimiter** that depends only on their
kinds. A truncated segment has a kind of its own, so its marker is part of the next delimiter.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from qmlx_plugins.builtin.prefill_ahead.conversation import History
from qmlx_plugins.chat.messages import SYSTEM_ROLES, dump_json, parse_arguments
from qmlx_plugins.support.text import measure_common_prefix

TRUNCATED = "-truncated"  # the suffix of a truncated segment's kind
OPENING_CALL = "opening-name"
START = "start"  # the delimiter after this kind is all the text before the first segment
# Placeholders in delimiters, from Unicode's private use area.
OMITTED_COUNT, TOTAL_COUNT, TOOL_NAME = "\ue000", "\ue001", "\ue002"
_LABEL_START = re.compile(r"\n(?=[^\n]+\n*\Z)")


def _format_pairs(arguments: Any, format_value: Callable[[Any], str]) -> str:
    if not isinstance(arguments, dict):
        return dump_json(arguments)
    return ", ".join(f"{key}={format_value(value)}" for key, value in arguments.items())


# The keys are stored in profiles. "raw" is the arguments as the request has them.
ARGUMENT_STYLES: dict[str, Callable[[Any], str] | None] = {
    "raw": None,
    "compact": dump_json,
    "spaced": lambda arguments: json.dumps(arguments, ensure_ascii=False),
    "ascii": json.dumps,
    "indented": lambda arguments: json.dumps(arguments, ensure_ascii=False, indent=2),
    "repr": repr,
    "json_pairs": lambda arguments: _format_pairs(arguments, dump_json),
    "repr_pairs": lambda arguments: _format_pairs(arguments, repr),
}


def format_arguments(arguments: str, style: str) -> str:
    formatter = ARGUMENT_STYLES.get(style)
    return formatter(parse_arguments(arguments)) if formatter else arguments


class Segment(NamedTuple):
    kind: str  # system, user, reasoning, assistant, name, arguments or tool
    text: str
    message_index: int
    tool_name: str = ""  # of a tool result
    omitted_count: str = ""  # of a truncated segment, as its marker would print it
    total_count: str = ""


START_SEGMENT = Segment(START, "", -1)


@dataclass(frozen=True)
class SegmentOptions:
    argument_style: str = "raw"
    omitted_kinds: tuple[str, ...] = ()
    strips_text: bool = False
    interleaves_results: bool = False  # each result follows its own call, not the last call
    keeps_empty_results: bool = False
    counts_utf16: bool = True  # lengths are in UTF-16 code units, as in JavaScript
    groups_digits: bool = False  # a truncation marker prints 1,000

    def iterate_segments(self, history: History, start: int) -> Iterator[Segment]:
        for segment in self._iterate_all_segments(history, start):
            text = segment.text.strip() if self.strips_text else segment.text
            is_result = segment.kind == "tool"
            keeps_empty = self.keeps_empty_results if is_result else segment.kind == "arguments"
            if segment.kind not in self.omitted_kinds and (text or keeps_empty):
                yield segment if text is segment.text else segment._replace(text=text)

    def measure_text(self, text: str) -> int:
        if self.counts_utf16 and not text.isascii():
            return len(text.encode("utf-16-le", "surrogatepass")) // 2
        return len(text)

    def truncate_segment(self, segment: Segment, limit: int | None) -> Segment:
        if limit is None or (total := self.measure_text(segment.text)) <= limit:
            return segment
        text = segment.text[:limit]
        if total != len(segment.text):
            units = text.encode("utf-16-le", "surrogatepass")[: 2 * limit]
            text = units.decode("utf-16-le", "ignore")
        kind = segment.kind + TRUNCATED
        counts = (
            format(count, "," if self.groups_digits else "") for count in (total - limit, total)
        )
        return Segment(kind, text, segment.message_index, segment.tool_name, *counts)

    def _iterate_all_segments(self, history: History, index: int) -> Iterator[Segment]:
        while index < len(history):
            message = history[index]
            following = history[index + 1 : index + 1 + len(message.calls)]
            results = list(takewhile(lambda result: result.role == "tool", following))
            if message.reasoning:
                yield Segment("reasoning", message.reasoning, index)
            yield Segment(
                "system" if message.role in SYSTEM_ROLES else message.role, message.text, index
            )
            result_segments = [
                Segment("tool", result.text, index + offset, call.name)
                for offset, (call, result) in enumerate(
                    zip(message.calls, results, strict=False), 1
                )
            ]
            for call in message.calls:
                yield Segment("name", call.name, index)
                arguments = format_arguments(call.arguments, self.argument_style)
                yield Segment("arguments", arguments, index)
                if self.interleaves_results and len(result_segments) > 1:
                    yield result_segments.pop(0)._replace(message_index=index)
            yield from result_segments
            index += 1 + len(results)


class Transcript(NamedTuple):
    text: str
    question_offsets: list[int]  # where the delimiter before each user message starts


@dataclass(frozen=True)
class TranscriptFormat:
    options: SegmentOptions = SegmentOptions()
    delimiters: dict[str, str] = field(default_factory=dict)  # see `get_delimiter_key`
    limits: dict[str, int] = field(default_factory=dict)  # the truncation length of each kind

    @property
    def header(self) -> str:
        """The text before the first label."""
        prefixes = (text for key, text in self.delimiters.items() if key.startswith(START))
        return _split_label(next(prefixes, ""))[0]

    def render_transcript(self, history: History, start: int) -> Transcript:
        """Render `history[start:]`, or as much of it as the known delimiters allow."""
        pieces: list[str] = []
        question_offsets, length, previous = [], 0, START_SEGMENT
        delimiters: dict[str, str | None] = dict(self.delimiters)
        for whole in self.options.iterate_segments(history, start):
            segment = self.options.truncate_segment(whole, self.limits.get(whole.kind))
            if (key := get_delimiter_key(previous, whole)) not in delimiters:
                delimiters[key] = self._infer_delimiter(*key.split(">"))
            if (delimiter := delimiters[key]) is None:
                break
            piece = fill_placeholders(delimiter, previous, segment) + segment.text
            if segment.kind == "user" and pieces:
                question_offsets.append(length)
            pieces.append(piece)
            length, previous = length + len(piece), segment
        return Transcript("".join(pieces), question_offsets)

    def _infer_delimiter(self, left: str, right: str) -> str | None:
        """Derive the delimiter of two kinds that were never observed next to each other."""
        known = {tuple(key.split(">")): text for key, text in self.delimiters.items()}
        after_left = {pair[1]: text for pair, text in known.items() if pair[0] == left}
        before_right = {pair[0]: text for pair, text in known.items() if pair[1] == right}
        # If another kind precedes both `right` and a successor of `left`, the point at which its
        # two delimiters differ shows where their labels start.
        for other_left, model in before_right.items():
            for other_right, text in after_left.items():
                if (sibling := known.get((other_left, other_right))) is not None:
                    common = measure_common_prefix(model, sibling)
                    if text.endswith(sibling[common:]):
                        return text.removesuffix(sibling[common:]) + model[common:]
        if not before_right and right == OPENING_CALL:
            return self.delimiters.get(f"{left}>name") or self._infer_delimiter(left, "name")
        if not before_right and right == "name":
            before_right = {pair[0]: known[pair] for pair in known if pair[1] == OPENING_CALL}
        if not before_right or (left.endswith(TRUNCATED) and not after_left):
            return None
        model = before_right[
            min(before_right, key=lambda kind: (kind == START, len(before_right[kind])))
        ]
        model_end, label = _split_label(model)
        separator = model_end[len(model_end.rstrip("\n")) :]
        # A delimiter can have two labels: that of an empty text, and that of the call after it.
        labels = {parts[1] for parts in map(_split_label, known.values()) if parts[0]}
        ends = [_split_label(text)[0] for text in after_left.values()]
        ends += [end[: end.index(each)] for end in ends for each in labels if each in end]
        return min(ends, key=len, default=separator) + label


def get_delimiter_key(previous: Segment, segment: Segment) -> str:
    """A call that opens a message can have another delimiter than a later call of a message."""
    opens_message = segment.kind == "name" and segment.message_index != previous.message_index
    return f"{previous.kind}>{OPENING_CALL if opens_message else segment.kind}"


def get_placeholder_values(previous: Segment, segment: Segment) -> dict[str, str]:
    values = {TOOL_NAME: segment.tool_name} if segment.tool_name else {}
    if previous.total_count:
        values |= {OMITTED_COUNT: previous.omitted_count, TOTAL_COUNT: previous.total_count}
    return values


def fill_placeholders(delimiter: str, previous: Segment, segment: Segment) -> str:
    if not delimiter.isascii():
        for placeholder, value in get_placeholder_values(previous, segment).items():
            delimiter = delimiter.replace(placeholder, value)
    return delimiter


def _split_label(delimiter: str) -> tuple[str, str]:
    """Split `delimiter` before its last non-empty line."""
    start = match.end() if (match := _LABEL_START.search(delimiter)) else 0
    return delimiter[:start], delimiter[start:]
