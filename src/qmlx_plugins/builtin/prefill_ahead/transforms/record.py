"""A learned transform, with the statistics that decide where it is applied."""

from dataclasses import dataclass, replace

import xxhash

from qmlx_plugins.builtin.prefill_ahead.conversation import Conversation, count_characters
from qmlx_plugins.builtin.prefill_ahead.transforms.compacted_history import CompactedHistory
from qmlx_plugins.builtin.prefill_ahead.transforms.preamble_change import PreambleChange
from qmlx_plugins.builtin.prefill_ahead.transforms.transcript_request import TranscriptRequest
from qmlx_plugins.support.text import encode_utf8

Rule = PreambleChange | TranscriptRequest | CompactedHistory

MAX_OPEN_CONVERSATIONS = 4  # a predicted conversation is a miss once this many newer ones exist
MISSES_TO_RESTRICT = 4  # consecutive; then only conversations near the observed size are predicted
MAX_CONSECUTIVE_MISSES = 12


@dataclass(frozen=True)
class TransformRecord:
    """The field names of this class and of the rules are stored."""

    id: str
    rule: Rule
    tool_names: tuple[str, ...]  # of the conversation in which it was last observed
    history_size: int  # of that conversation, in characters
    observation_count: int = 0
    hit_count: int = 0
    miss_count: int = 0
    consecutive_miss_count: int = 0
    open_conversations: tuple[str, ...] = ()  # the keys of those predicted and not yet requested

    @property
    def is_retired(self) -> bool:
        return self.consecutive_miss_count >= MAX_CONSECUTIVE_MISSES

    @property
    def expected_saving(self) -> float:
        """Tokens saved per token of idle work. A hit saves every token that was prefilled."""
        return self.observation_count / (self.observation_count + self.miss_count + 1)

    def applies_to(self, conversation: Conversation) -> bool:
        """The tools tell an agent from its sub-agents, and from programs with the same SDK."""
        names, known_names = set(conversation.tool_names), set(self.tool_names)
        if self.is_retired or 2 * len(names & known_names) < len(names | known_names):
            return False
        is_restricted = self.consecutive_miss_count >= MISSES_TO_RESTRICT
        return not is_restricted or 2 * count_characters(conversation.history) >= self.history_size

    def record_prediction(self, conversation_key: str) -> "TransformRecord":
        others = [key for key in self.open_conversations if key != conversation_key]
        expired_count = int(len(others) >= MAX_OPEN_CONVERSATIONS)
        return replace(
            self,
            open_conversations=(*others[expired_count:], conversation_key),
            miss_count=self.miss_count + expired_count,
            consecutive_miss_count=self.consecutive_miss_count + expired_count,
        )

    def record_observation(self, source: Conversation, *, is_warm: bool) -> "TransformRecord":
        """The client has sent `source` in this form."""
        key = source.key
        was_predicted = key in self.open_conversations
        return replace(
            self,
            tool_names=tuple(source.tool_names),
            history_size=count_characters(source.history),
            observation_count=self.observation_count + 1,
            hit_count=self.hit_count + (was_predicted and is_warm),
            miss_count=self.miss_count + (was_predicted and not is_warm),
            consecutive_miss_count=0,
            open_conversations=tuple(other for other in self.open_conversations if other != key),
        )


def compute_transform_id(rule: Rule) -> str:
    """Hash the part of `rule` that later observations do not refine."""
    identity: object
    if isinstance(rule, PreambleChange):  # without context lines, which differ between projects
        diffs = (*rule.system_hunks, rule.tool_hunks)
        edits = [hunks and [(hunk.old_lines, hunk.new_lines) for hunk in hunks] for hunks in diffs]
        identity = rule.system, edits
    elif isinstance(rule, TranscriptRequest):
        identity = rule.leading_messages, rule.tools, rule.format.header
    else:
        identity = rule.summary_transform_id
    return f"{rule.kind}-{xxhash.xxh3_64_hexdigest(encode_utf8(repr(identity)))[:8]}"
