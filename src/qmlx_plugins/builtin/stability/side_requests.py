"""Diagnoses requests that continue no conversation: summary requests and one-shot requests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from qmlx_plugins.builtin.prefill_ahead.learning import (
    MAX_TRANSCRIPT_MESSAGES,
    MAX_TRANSCRIPT_SOURCES,
)
from qmlx_plugins.builtin.prefill_ahead.transforms.transcript_alignment import align_transcript
from qmlx_plugins.builtin.stability.diagnosis import (
    MIN_LOST_TOKENS,
    count_repeated_tokens,
    describe_divergence,
)
from qmlx_plugins.chat import rules
from qmlx_plugins.chat.conversations.matching import is_new_conversation
from qmlx_plugins.chat.divergence.history import find_first_difference, is_summary_request
from qmlx_plugins.chat.divergence.system import find_system_change
from qmlx_plugins.chat.messages import Chat
from qmlx_plugins.support.text import is_similar_text
from qmlx_plugins.types import Cold, Turn

MAX_ONE_SHOT_CANDIDATES = 4
VOLATILE_VALUE_RULES = (rules.SYSTEM_CLOCK, rules.SYSTEM_ID, rules.BILLING_HEADER)
SUMMARY_FIX = "Request a summary with the conversation's own system prompt, tools and messages."
SUMMARY_USER_FIX = (
    "Leave the `prefill_ahead` plugin on: it learns this client's summary request and prefills "
    "later ones while the server is idle. `qmlx-plugins status` lists it under Transform."
)
ONE_SHOT_FIX = "Send the value in the user message, so that all requests share one system prompt."
ONE_SHOT_USER_FIX = (
    "Move this line from the system prompt to the user message in the client's prompt settings. "
    "If the model does not need it, match it with `drop_lines` under [stability]."
)


def diagnose_summary_request(
    turn: Turn, recent_turns: Sequence[Turn], cold: Cold | None
) -> Cold | None:
    """Return a diagnosis if `turn` requests a summary of one of `recent_turns` (newest first).

    `cold` is the diagnosis of `turn` as a continuation, whose code and setting are retained.
    """
    if not is_summary_request(turn.chat):
        return None
    source, form = next(_iterate_summary_sources(turn, recent_turns), (None, ""))
    if source is None:
        return None
    lost_tokens = count_repeated_tokens(source, turn, 0)
    if lost_tokens <= MIN_LOST_TOKENS:
        return None
    summary = f"The client requested a summary of the conversation, and sent its history {form}."
    diagnosis = Cold("summary", lost_tokens, summary, SUMMARY_FIX, user_fix=SUMMARY_USER_FIX)
    if cold is None:
        return diagnosis
    return replace(
        diagnosis,
        code=cold.code,
        setting=rules.APPEND_ONLY if cold.append_only_tokens else None,
        append_only_tokens=min(cold.append_only_tokens, lost_tokens),
    )


def diagnose_one_shot_request(turn: Turn, recent_turns: Sequence[Turn]) -> Cold | None:
    """Return a diagnosis if `turn` has a recent system prompt, but with another clock or id."""
    if not is_new_conversation(turn.request.messages):
        return None
    candidates = (other for other in recent_turns if other.chat.tools == turn.chat.tools)
    for other in islice(candidates, MAX_ONE_SHOT_CANDIDATES):
        divergence = find_system_change(other.chat, turn.chat)
        if divergence is None or divergence.rule not in VOLATILE_VALUE_RULES:
            continue
        lost_tokens = count_repeated_tokens(other, turn, 0)
        if lost_tokens <= MIN_LOST_TOKENS:
            continue
        cold = describe_divergence(divergence, lost_tokens)
        # A pin belongs to one conversation, so only `drop_lines` can apply.
        can_drop = (cold.setting or "").startswith("drop_lines")
        return replace(
            cold,
            summary=f"Separate requests share a system prompt. {cold.summary}",
            fix=ONE_SHOT_FIX,
            setting=cold.setting if can_drop else None,
            user_fix=cold.user_fix or ONE_SHOT_USER_FIX,
        )
    return None


def _iterate_summary_sources(
    turn: Turn, recent_turns: Sequence[Turn]
) -> Iterator[tuple[Turn, str]]:
    """Yield each turn whose history `turn` repeats, and a phrase for the form that it has."""
    chat = turn.chat
    sources = [other for other in recent_turns if not is_new_conversation(other.request.messages)]
    for source in sources:
        history = source.chat.history
        if 2 * find_first_difference(history, chat.history) > len(history):
            if form := _describe_preamble_change(source.chat, chat):
                yield source, form
            return
    if len(chat.history) <= MAX_TRANSCRIPT_MESSAGES:
        text = max((message.text for message in chat.history), key=len)
        for source in sources[:MAX_TRANSCRIPT_SOURCES]:
            if align_transcript(text, source.chat.history):
                yield source, "as a transcript in one message"


def _describe_preamble_change(old: Chat, new: Chat) -> str:
    """Return "" for a small change, which may only coincide with a question about a summary."""
    if not is_similar_text(old.system_text, new.system_text):
        return "with another system prompt"
    return "without the tools" if old.tools and not new.tools else ""
