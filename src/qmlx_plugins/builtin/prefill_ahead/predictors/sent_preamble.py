"""Predicts the preamble as sent while `append_only` renders an older one.

A compaction starts a new history, which is rendered with the preamble as sent.
"""

from qmlx_plugins.builtin.prefill_ahead.predictors.next_turn import PROBE_TEXTS
from qmlx_plugins.builtin.prefill_ahead.profile import ClientProfile
from qmlx_plugins.chat.preamble import iterate_preamble_splits
from qmlx_plugins.types import Guess, Turn

TRANSFORM_ID = "sent-preamble"
MAX_CONSECUTIVE_CHANGES = 2  # a preamble that changes on more turns in a row will change again


class SentPreamblePredictor:
    def predict_prompts(self, turn: Turn, profile: ClientProfile) -> list[Guess]:
        request, tools = turn.request, turn.request.tools or []
        sent = request.sent_messages
        if sent is None or profile.preamble_change_count > MAX_CONSECUTIVE_CHANGES:
            return []
        if any(summary.turn_uid == turn.uid for summary in profile.summaries) and not tools:
            return []
        if (split := next(iterate_preamble_splits(sent, tools), None)) is None:
            return []
        preamble, history = split
        end = len(sent) - len(history) + 1
        if request.rendered_tools is None and request.messages[:end] == sent[:end]:
            return []
        first, second = (
            preamble.prepend_to([{"role": "user", "content": text}]) for text in PROBE_TEXTS
        )
        return [Guess(first, second, tools=tools, transform=TRANSFORM_ID)]
