"""Describes the difference between two texts as an exact patch that a model can read.

Each section quotes consecutive lines. Its heading gives their line numbers, in the old text for a
removal and in the new text for an addition, and the enclosing or adjacent lines as context.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from qmlx_plugins.support.text import measure_common_prefix

MAX_LINE_PAIRS = 4_000_000  # a larger difference is reported as one replacement
MAX_QUOTE_LENGTH = 80  # characters of a line that is quoted as context
MAX_QUOTED_PARENTS = 6
SEARCH_DISTANCE = 32  # lines to search for context

HEADING = re.compile(r"(#{1,6}) ")
SECTION_NAME = re.compile(r"\[[^\]]+\]|\*\*[^*]+\*\*")
OPENING_TAG = re.compile(r"<([\w-]++)(?: [^<>]*+)?(?<!/)>")
LIST_ITEM = re.compile(r"[-*+] |\d+[.)] ")
KEY_SEPARATOR = re.compile(r"[:=>]")
NAME_KEY = re.compile(r"\W*+(?:\w*_)?(?:names?|id|title|label)\W*", re.IGNORECASE)
WORD = re.compile(r"\w")

# Of two lines with equal indentation, the one with the higher rank is nested in the other.
LABEL_RANK, TEXT_RANK = 7, 8


class _Parent(NamedTuple):
    indent: int
    rank: int
    text: str
    closing_tag: str


class _Outline:
    """The lines of a text, each with the headings, tags and list items that enclose it."""

    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")
        self.paths = list(_compute_paths(self.lines))
        self._records = list(_group_records(self.lines, self.paths))
        self._line_counts = Counter(self.lines)
        self._key_counts = Counter(zip(self.paths, map(_extract_key, self.lines), strict=True))

    def format_section(self, title: str, span: range, moved_lines: set[str]) -> str:
        first, last = span[0] + 1, span[-1] + 1
        location = [f"line {first}" if first == last else f"lines {first}-{last}"]
        if indices := [index for index in span if self.lines[index].strip()]:
            location += self._describe_context(indices[0], indices[-1], moved_lines)
        return "\n".join([f"{title} ({', '.join(location)}):", *self.lines[first - 1 : last]])

    def _describe_context(self, first: int, last: int, moved_lines: set[str]) -> Iterator[str]:
        line, path = self.lines[first], self.paths[first]
        if path:
            yield "under " + " > ".join(map(_quote_line, path))
        is_repeated = self._key_counts[path, _extract_key(line)] > 1
        if is_repeated and (name := self._find_record_name(first)):
            yield f"for {_quote_line(name)}"
        elif is_repeated or line in moved_lines:
            previous = self._find_text_line(first, -1)
            if previous is not None and self.lines[previous].strip() not in path:
                yield f"after {_quote_line(self.lines[previous])}"
        following = self._find_text_line(last, 1)
        if following is not None and self.lines[last].strip() in self.paths[following]:
            yield f"above {_quote_line(self.lines[following])}"

    def _find_text_line(self, index: int, step: int) -> int | None:
        """Return the index of the nearest line with a word, from `index` in direction `step`."""
        indices = range(index + step, -1 if step < 0 else len(self.lines), step)
        return next((i for i in indices[:SEARCH_DISTANCE] if WORD.search(self.lines[i])), None)

    def _find_record_name(self, index: int) -> str | None:
        """Return the line that identifies the record with the field at `index`, if it has one."""
        siblings = (self.lines[i] for i in self._records[index][:SEARCH_DISTANCE] if i != index)
        fields = [line for line in siblings if self._line_counts[line] == 1]
        names = (line for line in fields if NAME_KEY.fullmatch(_extract_key(line)))
        return next(names, fields[0] if fields else None)


def describe_line_changes(subject: str, old_text: str, new_text: str) -> list[str]:
    """Return the sections of the patch from `old_text` to `new_text`, which `subject` names."""
    if old_text == new_text:
        return []
    old, new = _Outline(old_text), _Outline(new_text)
    spans = list(_compare_outlines(old, new))
    removed_lines = {old.lines[index] for removed, _ in spans for index in removed}
    moved_lines = removed_lines & {new.lines[index] for _, added in spans for index in added}
    titles = f"Removed from your {subject}, and no longer true", f"Added to your {subject}"
    return [
        outline.format_section(title, span, moved_lines)
        for pair in spans
        for outline, title, span in zip((old, new), titles, pair, strict=True)
        if span
    ]


def _compare_outlines(old: _Outline, new: _Outline) -> Iterator[tuple[range, range]]:
    """Align by path first, so that a line with a new parent is the one reported as moved.

    The second pass drops the unchanged lines under a parent that was itself edited.
    """
    old_items, new_items = (list(zip(o.paths, o.lines, strict=True)) for o in (old, new))
    full_spans = range(len(old_items)), range(len(new_items))
    for spans in _find_differences(old_items, new_items, *full_spans):
        yield from _find_differences(old.lines, new.lines, *spans)


def _find_differences(
    old: Sequence[Hashable], new: Sequence[Hashable], old_span: range, new_span: range
) -> Iterator[tuple[range, range]]:
    """Yield the pairs of index ranges in which `old[old_span]` and `new[new_span]` differ."""
    old, new = old[old_span.start : old_span.stop], new[new_span.start : new_span.stop]
    start = measure_common_prefix(old, new)
    end = measure_common_prefix(old[start:][::-1], new[start:][::-1])
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    old_span, new_span = old_span[start:][: len(old)], new_span[start:][: len(new)]
    if len(old) * len(new) > MAX_LINE_PAIRS:
        yield old_span, new_span
        return
    opcodes = SequenceMatcher(None, old, new).get_opcodes()
    for tag, old_start, old_end, new_start, new_end in opcodes:
        if tag != "equal":
            yield old_span[old_start:old_end], new_span[new_start:new_end]


def _compute_paths(lines: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield the enclosing lines of each line, outermost first."""
    parents: list[_Parent] = []
    closing_tags = {text for line in lines if (text := line.strip()).startswith("</")}
    follows_blank = False
    for line in lines:
        if not (text := line.strip()):
            follows_blank = True
            yield ()
            continue
        indent, rank = _measure_indent(line), _rank_line(text)
        # A paragraph after a blank line is not part of the preceding label's list.
        min_closed_rank = (
            min(rank, LABEL_RANK) if follows_blank and not LIST_ITEM.match(text) else rank
        )
        while (
            parents and not parents[-1].closing_tag and parents[-1][:2] >= (indent, min_closed_rank)
        ):
            parents.pop()
        if any(parent.closing_tag == text for parent in parents[-MAX_QUOTED_PARENTS:]):
            while parents.pop().closing_tag != text:
                pass
        yield tuple(p.text for p in parents[-MAX_QUOTED_PARENTS:] if WORD.search(p.text))
        tag = OPENING_TAG.fullmatch(text)
        closing_tag = f"</{tag[1]}>" if tag and f"</{tag[1]}>" in closing_tags else ""
        parents.append(_Parent(indent, rank, text, closing_tag))
        follows_blank = False


def _group_records(lines: list[str], paths: list[tuple[str, ...]]) -> Iterator[list[int]]:
    """Yield for each line the indices of the sibling lines that form one record with it.

    A record ends at a line without words, at the end of its parent, and where a key repeats.
    """
    open_records: dict[int, tuple[set[str], list[int]]] = {}  # keys and indices, by depth
    for index, (line, path) in enumerate(zip(lines, paths, strict=True)):
        if not WORD.search(line):
            open_records.clear()
            yield []
            continue
        key = _extract_key(line) if KEY_SEPARATOR.search(line) else ""
        open_records = {depth: r for depth, r in open_records.items() if depth <= len(path)}
        if len(path) not in open_records or key in open_records[len(path)][0]:
            open_records[len(path)] = set(), []
        keys, indices = open_records[len(path)]
        keys.add(key)
        indices.append(index)
        yield indices


def _rank_line(text: str) -> int:
    if heading := HEADING.match(text):
        return len(heading[1])
    is_label = text.endswith(":") and not LIST_ITEM.match(text)
    return LABEL_RANK if is_label or SECTION_NAME.fullmatch(text) else TEXT_RANK


def _measure_indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _extract_key(line: str) -> str:
    """Return the field name of `key: value`, `key = value` or `<key>value`, or else the line."""
    return KEY_SEPARATOR.split(line, maxsplit=1)[0].strip()


def _quote_line(line: str) -> str:
    text = line.strip()
    if len(text) > MAX_QUOTE_LENGTH:
        text = f"{text[:MAX_QUOTE_LENGTH]}..."
    return f'"{text}"'
