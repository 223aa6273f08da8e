"""Learns a `TranscriptFormat` by aligning a text with the messages that it was made from."""

import re
from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

from qmlx_plugins.builtin.prefill_ahead.conversation import History
from qmlx_plugins.builtin.prefill_ahead.transforms.transcript_format import (
    ARGUMENT_STYLES,
    START_SEGMENT,
    TOOL_NAME,
    Segment,
    SegmentOptions,
    TranscriptFormat,
    fill_placeholders,
    format_arguments,
    get_delimiter_key,
    get_placeholder_values,
)
from qmlx_plugins.chat.messages import SYSTEM_ROLES
from qmlx_plugins.support.text import measure_common_prefix

MAX_TEXT_LENGTH = 8_000_000  # characters
MAX_PREFIX_LENGTH = 8192
MAX_DELIMITER_LENGTH = 160
MAX_SKIPPED_MESSAGES = 4  # before the first message of a transcript, unless that is a user message
MAX_START_COUNT = 4  # start indices that are tried
SAMPLE_LENGTH = 32  # characters by which a segment is searched for; also the smallest limit
MIN_SAMPLE_LENGTH = 16  # a shorter text can occur by chance
SAMPLED_COUNT = 8  # segments or calls that are searched for in a whole text
MAX_MARKER_OVERLAP = 4  # characters that a truncation marker can share with the text it replaces
DEAD_END_LIMITS = (1, 16)  # all options are tried without backtracking before any is tried with it
GROUPED_NUMBER = re.compile(r",(?<=\d,)\d{3}")
TRUNCATED_KINDS = ("tool", "arguments")
# A step compares one segment, or `STEP_CHARACTERS` of a long one.
BASE_STEP_COUNT, STEPS_PER_MESSAGE, STEP_CHARACTERS = 20_000, 32, 4096


class Alignment(NamedTuple):
    """The text is the transcript of `history[start:end]`, and then an instruction."""

    format: TranscriptFormat
    start: int
    end: int


class StepLimitError(Exception):
    """The search has used all its steps."""


class StepBudget:
    def __init__(self, step_count: int) -> None:
        self.remaining_count = step_count

    def spend_step(self, character_count: int = 0) -> None:
        self.remaining_count -= 1 + character_count // STEP_CHARACTERS
        if self.remaining_count < 0:
            raise StepLimitError


def align_transcript(text: str, history: History) -> Alignment | None:
    """Return an alignment that regenerates `text` exactly up to its last message, or None.

    The number of steps is limited to a multiple of the length of `history` and `text`.
    """
    if len(text) > MAX_TEXT_LENGTH:
        return None
    budget = StepBudget(BASE_STEP_COUNT + STEPS_PER_MESSAGE * len(history) + len(text) // 64)
    try:
        for start in islice(_find_starts(text, history), MAX_START_COUNT):
            options = list(_list_options(text, history[start:]))
            for max_dead_ends, each in product(DEAD_END_LIMITS, options):
                aligner = _Aligner(text, history, start, each, budget)
                if alignment := aligner.find_alignment(max_dead_ends):
                    return alignment
    except StepLimitError:
        pass
    return None


def regenerates_text(alignment: Alignment, text: str, history: History) -> bool:
    """Whether `text` starts with the transcript of all the aligned messages."""
    covered = history[: alignment.end]
    transcript = alignment.format.render_transcript(covered, alignment.start).text
    options, limits = alignment.format.options, alignment.format.limits
    last = [*options.iterate_segments(covered, alignment.start)][-1:]
    is_complete = all(
        transcript.endswith(options.truncate_segment(segment, limits.get(segment.kind)).text)
        for segment in last
    )
    return is_complete and text.startswith(transcript)


def _get_sample(text: str) -> str:
    return text.strip()[:SAMPLE_LENGTH]


def _find_starts(text: str, history: History) -> Iterator[int]:
    """Yield the indices of the messages with which the transcript could start."""
    head = text[:MAX_PREFIX_LENGTH]
    for index, message in enumerate(history):
        if index <= MAX_SKIPPED_MESSAGES or message.role == "user":
            candidates = (
                message.reasoning,
                message.text or "".join(call.name for call in message.calls[:1]),
            )
            if any(each.strip() and each.strip()[:256] in head for each in candidates):
                yield index


def _list_options(text: str, history: History) -> Iterator[SegmentOptions]:
    """Yield the options that give different segments for `history`, the likeliest first."""

    def list_flags(is_relevant: bool, default: bool = False) -> list[bool]:
        return [default, not default] if is_relevant else [default]

    def list_omissions(kind: str, texts: Iterator[str]) -> list[tuple[str, ...]]:
        if (first := next(filter(None, texts), None)) is None:
            return [()]
        return [(), (kind,)] if _get_sample(first) in text else [(kind,)]

    results = [message.text for message in history if message.role == "tool"]
    texts = [text for message in history for text in (message.text, message.reasoning)]
    has_calls = any(message.calls for message in history)
    omissions = product(
        [(), ("tool",), ("name", "arguments"), ("name", "arguments", "tool")]
        if has_calls
        else [()],
        list_omissions(
            "system", (message.text for message in history if message.role in SYSTEM_ROLES)
        ),
        list_omissions("reasoning", (message.reasoning for message in history)),
    )
    combinations = product(
        [sum(parts, ()) for parts in omissions],
        list_flags(any(text != text.strip() for text in texts)),
        list_flags(not all(result.isascii() for result in results), default=True),
        list_flags(GROUPED_NUMBER.search(text) is not None),
        list_flags(not all(map(str.strip, results))),
        list_flags(any(len(message.calls) > 1 for message in history)),
        _list_argument_styles(text, history),
    )
    for omitted, strips, is_utf16, groups, keeps_empty, interleaves, style in combinations:
        yield SegmentOptions(style, omitted, strips, interleaves, keeps_empty, is_utf16, groups)


def _list_argument_styles(text: str, history: History) -> list[str]:
    """Return the styles in which the most of the first calls occur in `text`."""
    calls = (call for message in history for call in message.calls if call.arguments != "{}")
    sampled = [call.arguments for call in islice(calls, SAMPLED_COUNT)]
    scores = {
        style: sum(format_arguments(each, style)[:SAMPLE_LENGTH] in text for each in sampled)
        for style in ARGUMENT_STYLES
    }
    best_score = max(scores.values())
    if not sampled:  # only `{}`, which a list of pairs renders as nothing
        return ["raw", "json_pairs"]
    return [style for style in scores if scores[style] == best_score] if best_score else ["raw"]


class _State(NamedTuple):
    """The first `segment_count` segments are aligned, and `previous` ends at `position`."""

    format: TranscriptFormat
    prefix_length: int
    segment_count: int
    position: int
    previous: Segment


class _Aligner:
    """A depth-first search. It branches only at the first use of a delimiter or a limit."""

    def __init__(
        self, text: str, history: History, start: int, options: SegmentOptions, budget: StepBudget
    ) -> None:
        self._text, self._history, self._start = text, history, start
        self._options, self._budget = options, budget
        self._unread_segments = options.iterate_segments(history, start)
        self._segments: list[Segment] = []

    def find_alignment(self, max_dead_ends: int) -> Alignment | None:
        first = self._get_segment(0)
        if first is None:
            return None
        key = get_delimiter_key(START_SEGMENT, first)
        stack = [
            (
                _State(learned, position, 1, position + len(segment.text), segment)
                for position in self._find_positions(first, 0, MAX_PREFIX_LENGTH)
                for initial in [TranscriptFormat(self._options, {key: self._text[:position]})]
                for learned, segment in self._match_segment(initial, first, position)
            )
        ]
        while stack and max_dead_ends:
            if (state := next(stack[-1], None)) is None:
                stack.pop()
            elif successors := list(self._list_successors(state)):
                stack.append(successor for successor in successors)
            elif alignment := self._accept_state(state):
                return alignment
            else:
                max_dead_ends -= 1
        return None

    def _get_segment(self, index: int) -> Segment | None:
        while len(self._segments) <= index and (segment := next(self._unread_segments, None)):
            self._budget.spend_step(len(segment.text))
            self._segments.append(segment)
        return self._segments[index] if index < len(self._segments) else None

    def _list_successors(self, state: _State) -> Iterator[_State]:
        if (whole := self._get_segment(state.segment_count)) is None:
            return
        for with_delimiter, position in self._match_delimiter(state, whole):
            for learned, segment in self._match_segment(with_delimiter, whole, position):
                end = position + len(segment.text)
                yield _State(learned, state.prefix_length, state.segment_count + 1, end, segment)

    def _match_delimiter(
        self, state: _State, segment: Segment
    ) -> Iterator[tuple[TranscriptFormat, int]]:
        """Yield each position at which `segment` can start, with the format that this implies."""
        known, key = state.format, get_delimiter_key(state.previous, segment)
        self._budget.spend_step()
        if key in known.delimiters:
            delimiter = fill_placeholders(known.delimiters[key], state.previous, segment)
            if self._text.startswith(delimiter, state.position):
                yield known, state.position + len(delimiter)
            return
        for position in self._find_positions(segment, state.position, MAX_DELIMITER_LENGTH):
            observed = self._text[state.position : position]
            for template in _list_templates(observed, state.previous, segment):
                delimiters = known.delimiters | {key: template}
                yield TranscriptFormat(known.options, delimiters, known.limits), position

    def _find_positions(self, segment: Segment, start: int, max_distance: int) -> Iterator[int]:
        sample = segment.text[:SAMPLE_LENGTH]
        end = start + max_distance + len(sample)
        while (position := self._text.find(sample, start, end)) >= 0:
            self._budget.spend_step()
            yield position
            start = position + 1

    def _match_segment(
        self, known: TranscriptFormat, whole: Segment, position: int
    ) -> Iterator[tuple[TranscriptFormat, Segment]]:
        """Yield each form of `whole` that the text has at `position`."""
        self._budget.spend_step(len(whole.text))
        segment = self._options.truncate_segment(whole, known.limits.get(whole.kind))
        if self._text.startswith(segment.text, position):
            yield known, segment
        elif whole.kind in TRUNCATED_KINDS and whole.kind not in known.limits:
            common = measure_common_prefix(
                whole.text, self._text[position : position + len(whole.text)]
            )
            longest = self._options.measure_text(whole.text[:common])
            shortest = max(SAMPLE_LENGTH, longest - MAX_MARKER_OVERLAP)
            # `longest + 1` is a limit inside a surrogate pair. Round numbers are the likeliest.
            for limit in sorted(range(longest + 1, shortest - 1, -1), key=_rank_limit):
                segment = self._options.truncate_segment(whole, limit)
                if self._text.startswith(segment.text, position):
                    limits = known.limits | {whole.kind: limit}
                    yield TranscriptFormat(known.options, known.delimiters, limits), segment

    def _accept_state(self, state: _State) -> Alignment | None:
        """Accept `state` if the transcript ends there, as opposed to continuing in another form."""
        following = self._get_segment(state.segment_count)
        end = following.message_index if following else len(self._history)
        if state.segment_count < 2 or end == state.previous.message_index:
            return None
        self._get_segment(state.segment_count + SAMPLED_COUNT)
        self._budget.spend_step(len(self._text) - state.position)
        later = self._segments[state.segment_count :][:SAMPLED_COUNT]
        earlier = self._history[: self._start][-SAMPLED_COUNT:]
        prefix, rest = self._text[: state.prefix_length], self._text[state.position :]
        samples = [(_get_sample(segment.text), rest) for segment in later]
        samples += [(_get_sample(message.text), prefix) for message in earlier]
        if any(len(sample) >= MIN_SAMPLE_LENGTH and sample in part for sample, part in samples):
            return None
        self._budget.spend_step(state.segment_count * STEP_CHARACTERS)
        alignment = Alignment(state.format, self._start, end)
        return alignment if regenerates_text(alignment, self._text, self._history) else None


def _rank_limit(limit: int) -> tuple[bool, bool]:
    return limit % 50 != 0, limit % 64 != 0


def _list_templates(delimiter: str, previous: Segment, segment: Segment) -> list[str]:
    """Return `delimiter` with placeholders for the values in it, the likeliest reading first."""
    templates = [delimiter]
    for placeholder, value in get_placeholder_values(previous, segment).items():
        boundary = r"\w" if placeholder == TOOL_NAME else r"\d"
        pattern = re.compile(rf"(?<!{boundary}){re.escape(value)}(?!{boundary})")
        templates = [*(pattern.sub(placeholder, template) for template in templates), *templates]
    if previous.total_count:  # a count that stays literal would be wrong for any other result
        templates = [each for each in templates if not GROUPED_NUMBER.search(each)]
    return list(dict.fromkeys(templates))
