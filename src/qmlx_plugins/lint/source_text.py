"""Holds a checked file's text, and maps its prompt segments and findings to positions."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property

from qmlx_plugins.chat.rules import Cadence, Rule
from qmlx_plugins.lint.findings import Finding
from qmlx_plugins.support.text import extract_excerpt


class Source:
    """A file's text, or the part of it that starts at `first_line`."""

    def __init__(self, path: str, text: str, first_line: int = 1) -> None:
        self.path = path
        self.text = text
        self.first_line = first_line

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def get_line_number(self, offset: int) -> int:
        return bisect_right(self.line_starts, offset) - 1 + self.first_line

    def create_finding(
        self,
        rule: Rule,
        span: tuple[int, int],
        message: str,
        cadence: Cadence,
        fix: str | None = None,
    ) -> Finding:
        start, end = span
        line = self.get_line_number(start)
        column = start - self.line_starts[line - self.first_line] + 1
        excerpt_text, position = extract_excerpt(self.text, start)
        marked = (position, min(len(excerpt_text), position + end - start))
        return Finding(
            rule, self.path, line, column, message, cadence, excerpt_text, marked, fix or rule.fix
        )


@dataclass(frozen=True)
class PromptSegment:
    """A prompt's decoded text, and its span in the file, where it may contain escapes."""

    text: str
    role: str | None
    span: tuple[int, int]


@dataclass
class ScanResult:
    """The findings and prompt segments of one file."""

    findings: list[Finding] = field(default_factory=list)
    segments: list[PromptSegment] = field(default_factory=list)
    strings: list[tuple[int, int]] = field(default_factory=list)
    """Spans of string values: a suppression comment beside one covers all its lines."""
    error: str | None = None
    """The reason that part of the file could not be checked."""


class SpanLocator:
    """Maps spans of a segment to spans of its file. Spans must be requested in ascending order."""

    def __init__(self, source: Source, segment: PromptSegment) -> None:
        self._raw, self._segment = source.text, segment
        self._cursor, self._end = segment.span
        self._verbatim = source.text[self._cursor : self._end] == segment.text
        self._read = 0

    def find_span(self, start: int, end: int) -> tuple[int, int]:
        if self._verbatim:
            return self._cursor + start, self._cursor + end
        # Escapes shift the offsets but leave the match's first word as it is, so find the same
        # occurrence of that word in the file.
        text = self._segment.text
        head = re.split(r"""(?<=.)[\s"'\\]""", text[start:end], maxsplit=1)[0]
        position = self._cursor - 1
        for _ in range(text.count(head, self._read, start) + 1):
            if (position := self._raw.find(head, position + 1, self._end)) < 0:
                self._end = self._cursor
                return self._cursor, self._cursor + 1
        self._cursor, self._read = position + 1, start + 1
        return position, position + end - start
