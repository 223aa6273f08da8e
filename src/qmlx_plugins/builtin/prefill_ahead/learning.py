"""Compares each finished turn with its client's recent conversations, and learns transforms."""

from dataclasses import replace

from qmlx_plugins.builtin.prefill_ahead.conversation import (
    Conversation,
    count_characters,
    count_shared_messages,
)
from qmlx_plugins.builtin.prefill_ahead.profile import ClientProfile
from qmlx_plugins.builtin.prefill_ahead.transforms.compacted_history import (
    CompactedHistory,
    Summary,
    learn_compacted_history,
)
from qmlx_plugins.builtin.prefill_ahead.transforms.preamble_change import learn_preamble_change
from qmlx_plugins.builtin.prefill_ahead.transforms.record import (
    Rule,
    TransformRecord,
    compute_transform_id,
)
from qmlx_plugins.builtin.prefill_ahead.transforms.transcript_alignment import align_transcript
from qmlx_plugins.builtin.prefill_ahead.transforms.transcript_request import (
    TranscriptRequest,
    build_transcript_request,
    merge_transcript_requests,
)
from qmlx_plugins.support.errors import log
from qmlx_plugins.types import Turn

MAX_CONVERSATIONS = 8  # per client
MAX_SUMMARIES = 2  # a client may summarise the history in two requests
MAX_TRANSFORMS_PER_KIND = 4
MAX_TRANSCRIPT_MESSAGES = 4  # in a request that holds a transcript
MAX_TRANSCRIPT_SOURCES = 3  # recent conversations that a text is aligned with
MIN_REPEATED_SIZE = 1024  # characters of history; less is cheap to prefill and proves little
REPLACED_MESSAGE_COUNT = 2  # at the end of a conversation, that a retry or an edit may replace


class TurnObserver:
    """Updates `profile` with one finished turn."""

    def __init__(self, profile: ClientProfile, turn: Turn, observed: Conversation) -> None:
        self._profile, self._turn, self._observed = profile, turn, observed
        # A summary request has the same history as its source, but usually no tools.
        self._sources = sorted(
            profile.conversations, key=lambda each: (each.is_side_request, not each.tools)
        )

    def observe_turn(self) -> None:
        profile, observed = self._profile, self._observed
        shared_counts = {
            conversation: count_shared_messages(conversation.history, observed.request_history)
            for conversation in self._sources
        }
        continued = [
            conversation
            for conversation, count in shared_counts.items()
            if count >= max(1, len(conversation.history) - REPLACED_MESSAGE_COUNT)
            and conversation.has_same_preamble(observed)
        ]
        continued_count = max((shared_counts[each] for each in continued), default=0)
        source = max(shared_counts, key=shared_counts.__getitem__, default=None)
        is_tool_step = observed.request_history[-1].role == "tool"
        is_side_request = is_tool_step and any(each.is_side_request for each in continued)
        if source and shared_counts[source] > continued_count:
            is_side_request = self._learn_preamble_change(source, shared_counts[source])
        else:
            profile.preamble_change_count = 0
        if continued_count <= 1:
            if self._learn_transcript():
                return
            self._learn_compacted_history()
        observed = replace(observed, is_side_request=is_side_request)
        others = [each for each in profile.conversations if each not in continued]
        profile.conversations = (observed, *others)[:MAX_CONVERSATIONS]

    def _learn_preamble_change(self, source: Conversation, shared_count: int) -> bool:
        """Return whether the turn is a side request about `source`, not its next turn."""
        repeated = source.history[:shared_count]
        size = count_characters(repeated)
        if source.has_same_preamble(self._observed) or not _has_reply(source, shared_count):
            return False
        self._profile.preamble_change_count += 1
        if size < MIN_REPEATED_SIZE or 2 * size < count_characters(source.history):
            return False
        if (rule := learn_preamble_change(source, self._observed)) is None:
            return False
        transform_id = self._record_transform(rule, source)
        # After a mode switch or a changed id, the reply is an ordinary one and no summary.
        if rule.is_edit and bool(source.tools) == bool(self._observed.tools):
            return False
        self._record_summary(transform_id, source, shared_count)
        return True

    def _learn_transcript(self) -> bool:
        profile, observed = self._profile, self._observed
        history = observed.request_history
        if len(history) > MAX_TRANSCRIPT_MESSAGES:
            return False
        index = max(range(len(history)), key=lambda at: len(history[at].text))
        text = history[index].text
        sources = [each for each in self._sources if _has_reply(each, len(each.messages))]
        for source in sources[:MAX_TRANSCRIPT_SOURCES] if len(text) >= MIN_REPEATED_SIZE else ():
            if (alignment := align_transcript(text, source.history)) is None:
                continue
            summary_end = profile.find_summary_end(source)
            rule = build_transcript_request(source, observed, index, alignment, summary_end)
            size = count_characters(source.history[alignment.start : alignment.end])
            if rule is None or size < MIN_REPEATED_SIZE:
                continue
            if isinstance(known := self._find_rule(rule), TranscriptRequest):
                rule = merge_transcript_requests(known, rule, alignment, text, source)
            self._record_summary(self._record_transform(rule, source), source, alignment.end)
            return True
        return False

    def _learn_compacted_history(self) -> None:
        profile = self._profile
        for summary in profile.summaries:
            ends = (other.end for other in profile.summaries if other.source is summary.source)
            record = profile.find_compaction(summary)
            known = record.rule if record and isinstance(record.rule, CompactedHistory) else None
            rule = learn_compacted_history(summary._replace(end=max(ends)), self._observed, known)
            if rule:
                if known and known.suffix != rule.suffix:
                    rule = replace(rule, suffix=None)
                self._record_transform(rule, summary.source)
                profile.summaries = ()
                return

    def _find_rule(self, rule: Rule) -> Rule | None:
        transform_id = compute_transform_id(rule)
        return next((old.rule for old in self._profile.transforms if old.id == transform_id), None)

    def _record_transform(self, rule: Rule, source: Conversation) -> str:
        """Count an observation of `rule`, and return its id."""
        profile, turn, transform_id = self._profile, self._turn, compute_transform_id(rule)
        records = {record.id: record for record in profile.transforms}
        if (record := records.pop(transform_id, None)) is None:
            log.info("uid=%d learned transform %s: %s", turn.uid, transform_id, rule.description)
            record = TransformRecord(transform_id, rule, (), 0)
        same_kind = [other for other in records.values() if other.rule.kind == rule.kind]
        if len(same_kind) >= MAX_TRANSFORMS_PER_KIND:
            del records[min(same_kind, key=_rank_for_eviction).id]
        is_warm = 2 * turn.cached_tokens >= turn.prompt_tokens
        record = replace(record, rule=rule).record_observation(source, is_warm=is_warm)
        profile.transforms = (*records.values(), record)
        return transform_id

    def _record_summary(self, transform_id: str, source: Conversation, end: int) -> None:
        turn, profile = self._turn, self._profile
        if turn.outcome == "finished" and turn.reply_text.strip() and not turn.reply_tool_calls:
            summary = Summary(turn.uid, transform_id, source, end, turn.reply_text)
            profile.summaries = (*profile.summaries, summary)[-MAX_SUMMARIES:]


def _has_reply(conversation: Conversation, end: int) -> bool:
    return any(message.role == "assistant" for message in conversation.history[:end])


def _rank_for_eviction(record: TransformRecord) -> tuple[bool, bool, float]:
    """Edits of a preamble are frequent and often unique, so they go before a summary request."""
    is_edit = record.rule.kind == "preamble" and record.rule.is_edit
    return not record.is_retired, not is_edit, record.expected_saving
