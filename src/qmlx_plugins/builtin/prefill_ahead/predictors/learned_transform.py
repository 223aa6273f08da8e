"""Applies learned transforms: summary requests, mode toggles and the turn after a summary."""

from dataclasses import replace

from qmlx_plugins.builtin.prefill_ahead.conversation import Conversation, count_characters
from qmlx_plugins.builtin.prefill_ahead.predictors.next_turn import (
    PROBE_TEXTS,
    build_next_questions,
    expects_next_turn,
)
from qmlx_plugins.builtin.prefill_ahead.profile import ClientProfile
from qmlx_plugins.builtin.prefill_ahead.transforms.compacted_history import (
    CompactedHistory,
    Summary,
)
from qmlx_plugins.builtin.prefill_ahead.transforms.preamble_change import PreambleChange
from qmlx_plugins.builtin.prefill_ahead.transforms.record import TransformRecord
from qmlx_plugins.builtin.prefill_ahead.transforms.transcript_request import TranscriptRequest
from qmlx_plugins.config.schema import StabilityConfig
from qmlx_plugins.types import Guess, Message, Turn

DELAY_SECONDS = 1.25  # most tools return sooner, and each start reads the predicted prompt's KV
MIN_HISTORY_SIZE = 1024  # characters
SPLIT_TEXT_LENGTH = 80


class LearnedTransformPredictor:
    def __init__(self, settings: StabilityConfig) -> None:
        self._settings = settings

    def predict_prompts(self, turn: Turn, profile: ClientProfile) -> list[Guess]:
        predictions = []
        for record, source in self.select_transforms(turn, profile):
            rule = record.rule
            if isinstance(rule, PreambleChange):
                found = _predict_preamble_change(rule, source, turn, profile)
            elif isinstance(rule, TranscriptRequest):
                found = _predict_transcripts(rule, source, turn, profile)
            else:
                found = [_predict_compacted_history(rule, profile.summaries[-1])]
            predictions += [replace(prediction, transform=record.id) for prediction in found]
        return predictions

    def select_transforms(
        self, turn: Turn, profile: ClientProfile
    ) -> list[tuple[TransformRecord, Conversation]]:
        """Return each transform to apply after `turn` with its conversation, the best first."""
        records = sorted(profile.transforms, key=lambda record: -record.expected_saving)
        for summary in profile.summaries[-1:]:
            if summary.turn_uid == turn.uid and (record := profile.find_compaction(summary)):
                return [] if record.is_retired else [(record, summary.source)]
        source = profile.find_conversation(turn.uid)
        if not (records and source and expects_next_turn(turn)):
            return []
        if source.is_side_request or count_characters(source.history) < MIN_HISTORY_SIZE:
            return []
        return [
            (record, source)
            for record in records
            if record.applies_to(source) and self._is_applicable(record, source, profile)
        ]

    def _is_applicable(
        self, record: TransformRecord, source: Conversation, profile: ClientProfile
    ) -> bool:
        if isinstance(rule := record.rule, TranscriptRequest):
            return bool(rule.list_starts(source, profile.find_summary_end(source)))
        if isinstance(rule, CompactedHistory):
            return False
        if self._settings.append_only and rule.system is None:  # the frozen preamble is rendered
            return False
        system, tools = rule.build_system(source), rule.build_tools(source)
        return system is not None and tools is not None


def _predict_preamble_change(
    rule: PreambleChange, source: Conversation, turn: Turn, profile: ClientProfile
) -> list[Guess]:
    system, tools = rule.build_system(source), rule.build_tools(source)
    if system is None or tools is None:
        return []
    requests = build_next_questions(turn, profile.behavior, source.messages)
    first, second = ([*system, *rule.build_history(messages)] for messages in requests)
    questions = (message.text for message in source.history if message.role == "user")
    splits = [text.strip()[:SPLIT_TEXT_LENGTH] for text in questions]
    return [Guess(first, second, DELAY_SECONDS, tools=tools, split_before=splits)]


def _predict_transcripts(
    rule: TranscriptRequest, source: Conversation, turn: Turn, profile: ClientProfile
) -> list[Guess]:
    # A client serialises a reply's tool calls in its own way, which only its next request shows.
    history = source.request_history if turn.reply_tool_calls else source.history
    predictions = []
    for start in rule.list_starts(source, profile.find_summary_end(source)):
        text, offsets = rule.format.render_transcript(history, start)
        first, second = (
            [*rule.leading_messages, {"role": rule.role, "content": text + ending}]
            for ending in ("\nA", " ?")
        )
        splits = [text[offset : offset + SPLIT_TEXT_LENGTH] for offset in offsets]
        predictions.append(
            Guess(first, second, DELAY_SECONDS, tools=rule.tools, split_before=splits)
        )
    return predictions


def _predict_compacted_history(rule: CompactedHistory, summary: Summary) -> Guess:
    source = summary.source

    def build_request(text: str) -> list[Message]:
        question = {"role": "user", "content": text}
        if rule.suffix is None:
            return [*source.system, *rule.build_messages(summary, text), question]
        wrapped = [*rule.build_messages(summary, rule.suffix), *rule.trailing_messages]
        return [*source.system, *wrapped, *source.list_messages()[summary.end :], question]

    first, second = map(build_request, PROBE_TEXTS)
    return Guess(first, second, tools=source.tools)
