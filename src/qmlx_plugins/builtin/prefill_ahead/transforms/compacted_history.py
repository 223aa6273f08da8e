"""The history after a compaction: a wrapper, the summary, and the messages that it left out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from qmlx_plugins.builtin.prefill_ahead.conversation import Conversation, count_shared_messages
from qmlx_plugins.chat.messages import parse_message
from qmlx_plugins.types import Message

MAX_FIXED_MESSAGES = 4  # of the client's own, on each side of the summary


class Summary(NamedTuple):
    """The reply to a request that repeated `source.history[:end]` in another form."""

    turn_uid: int
    transform_id: str
    source: Conversation
    end: int
    text: str


@dataclass(frozen=True)
class CompactedHistory:
    """The fields are in the order of the messages that they describe."""

    summary_transform_id: str
    opening_count: int  # messages that are kept from the start of the old history
    leading_messages: list[Message]
    role: str  # of the message with the summary
    prefix: str
    strips_summary: bool
    suffix: str | None  # None if it varies, so that nothing after the summary can be predicted
    trailing_messages: list[Message]
    kind: Literal["compaction"] = "compaction"

    @property
    def description(self) -> str:
        return "the turn after a summary"

    def build_messages(self, summary: Summary, suffix: str) -> list[Message]:
        """Return the new history up to the summary message, which ends with `suffix`."""
        text = summary.text.strip() if self.strips_summary else summary.text
        return [
            *summary.source.messages[: self.opening_count],
            *self.leading_messages,
            {"role": self.role, "content": self.prefix + text + suffix},
        ]

    def find_summary_end(self, conversation: Conversation) -> int | None:
        """Return the index after the summary and its wrapper, if `conversation` has them there."""
        leading = tuple(map(parse_message, self.leading_messages))
        index = self.opening_count + len(leading)
        history = conversation.history
        is_wrapped = (
            bool(self.prefix.strip() or leading)
            and index < len(history)
            and history[self.opening_count : index] == leading
            and history[index].text.startswith(self.prefix)
        )
        return index + 1 + len(self.trailing_messages) if is_wrapped else None


def learn_compacted_history(
    summary: Summary, observed: Conversation, known: CompactedHistory | None
) -> CompactedHistory | None:
    """Return the rule that regenerates `observed` up to the end of the kept messages, or None."""
    old, new, stripped = summary.source.history, observed.request_history, summary.text.strip()
    shared_count = count_shared_messages(old, new)
    is_same_agent = bool(observed.tools) == bool(summary.source.tools)
    if not (stripped and is_same_agent) or shared_count >= summary.end:
        return None
    index = next((at for at, message in enumerate(new) if stripped in message.text), None)
    if index is None:
        return None
    opening_count = min(shared_count, index)
    if known and known.find_summary_end(summary.source):  # its old wrapper is shared too
        opening_count = min(opening_count, known.opening_count)
    leading = new[opening_count:index]
    if len(leading) > MAX_FIXED_MESSAGES or any(each in old[index:] for each in leading):
        return None
    kept = old[summary.end :]
    trailing_counts = (
        count
        for count in range(MAX_FIXED_MESSAGES + 1)
        if count_shared_messages(kept, new[index + 1 + count :]) == len(kept)
    )
    if (trailing_count := next(trailing_counts, None)) is None:
        return None
    if not kept and [message.role for message in new[index + 1 : index + 2]] == ["assistant"]:
        trailing_count = 1  # a fixed acknowledgement, since the model has not seen the summary yet
    strips_summary = summary.text not in new[index].text
    prefix, _, suffix = new[index].text.partition(stripped if strips_summary else summary.text)
    return CompactedHistory(
        summary.transform_id,
        opening_count,
        observed.messages[opening_count:index],
        new[index].role,
        prefix,
        strips_summary,
        suffix,
        observed.messages[index + 1 : index + 1 + trailing_count],
    )
