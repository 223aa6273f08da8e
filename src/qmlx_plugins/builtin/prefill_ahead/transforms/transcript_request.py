"""A summary request that holds the history as one text."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from qmlx_plugins.builtin.prefill_ahead.conversation import Conversation, count_characters
from qmlx_plugins.builtin.prefill_ahead.transforms.transcript_alignment import (
    MAX_SKIPPED_MESSAGES,
    Alignment,
    regenerates_text,
)
from qmlx_plugins.builtin.prefill_ahead.transforms.transcript_format import TranscriptFormat
from qmlx_plugins.types import Message


@dataclass(frozen=True)
class TranscriptRequest:
    """The request is `leading_messages`, then a message that starts with the transcript."""

    leading_messages: list[Message]
    tools: list[dict[str, Any]]
    role: str
    format: TranscriptFormat
    # The index of the first message in the transcript, or None until it has been observed.
    start: int | None = None
    start_after_compaction: int | None = None  # the same, if the history opens with a summary
    # If not None, the transcript starts at the last user message and omits this many characters.
    recent_size: int | None = None
    kind: Literal["transcript"] = "transcript"

    @property
    def description(self) -> str:
        scope = "history" if self.recent_size is None else "latest turn"
        return f"a transcript of the {scope}"

    def list_starts(self, source: Conversation, summary_end: int | None) -> list[int]:
        """`summary_end` is the index after the summary with which `source` opens, if it does."""
        history = source.history
        if self.recent_size is not None:
            questions = [index for index, message in enumerate(history) if message.role == "user"]
            size = count_characters(history[questions[-1] :]) if questions else 0
            return questions[-1:] if size > self.recent_size else []
        if summary_end is None:
            return [self.start or 0]
        if self.start_after_compaction is not None:
            return [self.start_after_compaction]
        return list(dict.fromkeys([summary_end, self.start or 0]))


def build_transcript_request(
    source: Conversation,
    observed: Conversation,
    index: int,
    alignment: Alignment,
    summary_end: int | None,
) -> TranscriptRequest | None:
    """Generalise `alignment`, which is that of `observed.history[index]` with `source`."""
    request = TranscriptRequest(
        [*observed.system, *observed.messages[:index]],
        observed.tools,
        observed.history[index].role,
        alignment.format,
    )
    start, history = alignment.start, source.history
    if summary_end is not None and start <= summary_end:
        return replace(request, start_after_compaction=start)
    questions = [
        at for at, message in enumerate(history[: alignment.end]) if message.role == "user"
    ]
    if questions[-1:] == [start] and any(
        message.role == "assistant" for message in history[:start]
    ):
        return replace(request, recent_size=count_characters(history[alignment.end :]))
    return replace(request, start=start) if start <= MAX_SKIPPED_MESSAGES else None


def merge_transcript_requests(
    old: TranscriptRequest,
    new: TranscriptRequest,
    alignment: Alignment,
    text: str,
    source: Conversation,
) -> TranscriptRequest:
    """Keep what `old` knows and `new` could not show, if the result still regenerates `text`."""
    delimiters = old.format.delimiters | new.format.delimiters
    limits = old.format.limits | new.format.limits
    candidates = [
        TranscriptFormat(options, delimiters, limits)
        for options in (old.format.options, new.format.options)
    ]
    valid_formats = (
        candidate
        for candidate in candidates
        if regenerates_text(alignment._replace(format=candidate), text, source.history)
    )
    merged = replace(new, format=next(valid_formats, new.format))
    if new.start is None:
        merged = replace(merged, start=old.start)
    if new.start_after_compaction is None:
        merged = replace(merged, start_after_compaction=old.start_after_compaction)
    return merged
