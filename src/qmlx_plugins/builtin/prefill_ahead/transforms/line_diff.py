"""A line diff that can be applied to another text with the same lines around each change."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from qmlx_plugins.support.text import measure_common_prefix

MAX_COMPARED_LINES = 400  # SequenceMatcher is superlinear; a longer change becomes one hunk


@dataclass(frozen=True)
class Hunk:
    """A context line is None at the start or the end of the text."""

    old_lines: tuple[str, ...]
    new_lines: tuple[str, ...]
    line_before: str | None
    line_after: str | None


def compute_hunks(old: Sequence[str], new: Sequence[str]) -> tuple[Hunk, ...]:
    old, new = tuple(old), tuple(new)
    start = measure_common_prefix(old, new)
    suffix_length = measure_common_prefix(old[start:][::-1], new[start:][::-1])
    old_part, new_part = (lines[start : len(lines) - suffix_length] for lines in (old, new))
    ranges = [(0, len(old_part), 0, len(new_part))]
    if max(len(old_part), len(new_part)) <= MAX_COMPARED_LINES:
        opcodes = SequenceMatcher(None, old_part, new_part).get_opcodes()
        ranges = [opcode[1:] for opcode in opcodes if opcode[0] != "equal"]
    return tuple(
        Hunk(
            old_part[old_start:old_end],
            new_part[new_start:new_end],
            _get_line(old, start + old_start - 1),
            _get_line(old, start + old_end),
        )
        for old_start, old_end, new_start, new_end in ranges
    )


def apply_hunks(hunks: Sequence[Hunk], lines: Sequence[str]) -> list[str] | None:
    """Return the edited `lines`, or None if a hunk does not apply or is applied already."""
    lines, position = tuple(lines), 0
    edited: list[str] = []
    for hunk in hunks:
        index = _locate_hunk(hunk, lines, position)
        if index is None:
            return None
        edited += [*lines[position:index], *hunk.new_lines]
        position = index + len(hunk.old_lines)
    return [*edited, *lines[position:]]


def _locate_hunk(hunk: Hunk, lines: tuple[str, ...], start: int) -> int | None:
    """Return the first index from `start` with the most matching context."""

    def score_context(index: int) -> int:
        before, after = _get_line(lines, index - 1), _get_line(lines, index + len(hunk.old_lines))
        # A blank line occurs too often to locate an insertion by itself.
        pairs = (before, hunk.line_before), (after, hunk.line_after)
        return sum(1 if actual == "" else 2 for actual, expected in pairs if actual == expected)

    indices = _find_lines(lines, hunk.old_lines, start)
    index = max(indices, key=score_context, default=None)
    if index is None or hunk.old_lines:
        return index
    is_applied = any(hunk.new_lines) and any(
        start_index + len(hunk.new_lines) >= index >= start_index
        for start_index in _find_lines(lines, hunk.new_lines, 0)
    )
    return None if is_applied or score_context(index) < 2 else index


def _find_lines(lines: tuple[str, ...], block: tuple[str, ...], start: int) -> list[int]:
    return [
        index
        for index in range(start, len(lines) - len(block) + 1)
        if not block or (lines[index] == block[0] and lines[index : index + len(block)] == block)
    ]


def _get_line(lines: Sequence[str], index: int) -> str | None:
    return lines[index] if 0 <= index < len(lines) else None
