"""`pin_lines`: matching system lines keep the values from the start of their conversation."""

from pathlib import Path

from qmlx_plugins.builtin.records import RecordStore
from qmlx_plugins.builtin.stability.edits import edit_system_lines
from qmlx_plugins.builtin.stability.patterns import LineMatcher
from qmlx_plugins.builtin.stability.released_records import find_released_pins
from qmlx_plugins.builtin.stability.turn_states import TurnStates
from qmlx_plugins.chat.conversations.continuations import Candidate, HistoryKeys
from qmlx_plugins.chat.messages import dump_json, find_history_start
from qmlx_plugins.types import Message, Request

MAX_RECORDS = 4096
LinesByPattern = dict[str, list[str]]


class LinePinner:
    """Applies `pin_lines` to requests. Thread-safe."""

    def __init__(self, store_directory: Path | None) -> None:
        self.turns = TurnStates(
            RecordStore(list[Candidate[LinesByPattern]], store_directory, "pins", MAX_RECORDS)
        )
        self._released_records = RecordStore(LinesByPattern, store_directory, "pins", MAX_RECORDS)

    def rewrite_request(self, request: Request, patterns: LineMatcher) -> None:
        messages = request.messages
        lines, agent = _collect_lines(messages, patterns)
        if not lines:
            return
        keys = HistoryKeys(messages[find_history_start(messages) :], [agent, request.identity])
        if match := self.turns.match_request(keys):
            pinned = match.state or {}
        else:
            pinned = find_released_pins(self._released_records, messages, agent, request.identity)
        for pattern, pinned_lines in pinned.items():
            if len(pinned_lines) == len(lines.get(pattern, ())):
                lines[pattern] = pinned_lines
        self.turns.record_request(request, keys, Candidate(lines, dump_json(lines), bool(pinned)))
        request.messages = _replace_lines(messages, patterns, lines)


def _collect_lines(messages: list[Message], patterns: LineMatcher) -> tuple[LinesByPattern, str]:
    """Return the matching lines, and the first other non-blank line, which identifies the agent."""
    lines: LinesByPattern = {}
    other_lines: list[str] = []

    def collect_line(line: str) -> None:
        pattern = patterns.find_pattern(line)
        if pattern is None:
            other_lines.append(line)
        else:
            lines.setdefault(pattern, []).append(line)

    edit_system_lines(messages, collect_line)
    return lines, next(filter(str.strip, other_lines), "")


def _replace_lines(
    messages: list[Message], patterns: LineMatcher, lines: LinesByPattern
) -> list[Message]:
    replacements = {pattern: iter(pattern_lines) for pattern, pattern_lines in lines.items()}

    def replace_line(line: str) -> str:
        pattern = patterns.find_pattern(line)
        return line if pattern is None else next(replacements[pattern])

    return edit_system_lines(messages, replace_line)
