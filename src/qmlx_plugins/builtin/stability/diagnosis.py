"""Diagnoses why a turn prefills tokens that an earlier turn had already processed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from qmlx_plugins.builtin.stability.settings_effect import remove_settings_effect
from qmlx_plugins.chat import rules
from qmlx_plugins.chat.divergence import (
    Divergence,
    find_argument_change,
    find_divergence,
    is_tail_after_message,
)
from qmlx_plugins.chat.divergence.append_only import get_opening_context
from qmlx_plugins.chat.divergence.history import is_summarized
from qmlx_plugins.chat.divergence.token_overlap import count_retained_tokens
from qmlx_plugins.chat.messages import SYSTEM_ROLES, Chat
from qmlx_plugins.config.schema import StabilityConfig
from qmlx_plugins.types import Cold, ColdKind, Turn

MIN_LOST_TOKENS = 256
MAX_GENERATION_PROMPT_TOKENS = 12  # the suffix of a prompt that the next prompt may lack

COLD_MESSAGES: dict[ColdKind, tuple[str, str]] = {  # the summary and the fix
    "model": (
        "The model changed: its weights, config or adapter differ from those of the last turn.",
        "Use one model for a whole conversation. A checkpoint is valid only for its own model.",
    ),
    "eviction": (
        "The prompt is unchanged, but its checkpoint was evicted or never saved.",
        "Raise `memory_limit` or `disk_limit` under [store], leave `restore` on, and stop the "
        "server with Ctrl-C or SIGTERM so that it can save.",
    ),
    "branch": (
        "The conversation went back to an earlier message, which has no checkpoint.",
        "No action is needed. Recurrent state is stored for only some of the older messages.",
    ),
    "settings": (
        "The [stability] settings changed, which changed the prompt.",
        "No action is needed. This happens once in each conversation.",
    ),
}
UNEXPLAINED_FIX = "Run `qmlx-lint` on the chat template, which may print the date or time."
AFTER_SUMMARY_MESSAGE = (
    "The history was summarized. The system prompt and tools are unchanged, but their checkpoint "
    "was evicted or never saved."
)
NO_CONTINUATION_REASON = "the request did not continue a reply that it had recorded"
RESTART_FIX = (
    "No action is needed: `append_only` continues from the new prompt. To avoid the wait, make "
    "large changes to rules or tools between conversations."
)


@dataclass
class PreviousTurn:
    """The previous turn of a conversation, compared with the current turn."""

    chat: Chat
    model: str
    message_count: int
    prompt_tokens: int
    processed_tokens: int  # fewer than `prompt_tokens` if the prefill did not finish
    shared_tokens: int
    settings: StabilityConfig  # those under which it was rendered
    find_divergence: Callable[[], Divergence | None]
    count_retained_tokens: Callable[[], int]  # prefilled after the divergence, and in both prompts
    may_be_frozen: bool = True  # False if `append_only` is known not to have replaced its preamble

    @classmethod
    def from_turns(cls, previous: Turn, turn: Turn, settings: StabilityConfig) -> "PreviousTurn":
        """Compare `turn` with `previous`, which was rendered under `settings`."""
        return cls(
            previous.chat,
            previous.model,
            len(previous.request.messages),
            previous.prompt_tokens,
            count_processed_tokens(previous),
            turn.shared_tokens,
            settings,
            lambda: find_divergence(
                previous.chat, turn.chat, previous.prompt_tokens - turn.shared_tokens
            ),
            lambda: count_repeated_tokens(previous, turn, turn.shared_tokens),
            previous.request.sent_messages is not None,
        )


def count_processed_tokens(turn: Turn) -> int:
    return turn.cached_tokens if turn.first_token_seconds is None else turn.prompt_tokens


def count_repeated_tokens(previous: Turn, turn: Turn, start: int) -> int:
    """Count the uncached tokens of `turn` that `previous` also has, from position `start`."""
    if previous.tokens is None or turn.tokens is None:
        return 0
    uncached = turn.tokens[max(start, turn.cached_tokens) :]
    return count_retained_tokens(previous.tokens[start:], uncached)


def diagnose_cold_turn(
    previous: PreviousTurn, turn: Turn, settings: StabilityConfig
) -> Cold | None:
    """Return the costliest cause, or None if `turn` lost at most `MIN_LOST_TOKENS`.

    `settings` are those under which `turn` was rendered.
    """
    shorter_length = min(previous.prompt_tokens, turn.prompt_tokens)
    shared_tokens = previous.shared_tokens
    if shorter_length - turn.cached_tokens <= MIN_LOST_TOKENS:
        return None
    if previous.model != turn.model:
        return _create_cold("model", shorter_length - turn.cached_tokens)
    divergence = previous.find_divergence()
    rule = divergence.rule if divergence else None
    has_diverged = shorter_length - shared_tokens > MAX_GENERATION_PROMPT_TOKENS
    # A sub-agent's instruction recurs after newer messages, so no checkpoint could include it.
    is_side_request = (
        divergence and divergence.is_branch and divergence.message != len(turn.request.messages) - 1
    )
    retained_tokens = 0
    if has_diverged and not is_side_request:
        retained_tokens = previous.count_retained_tokens()
    lost_tokens = max(0, shared_tokens - turn.cached_tokens) + retained_tokens
    if lost_tokens <= MIN_LOST_TOKENS:
        return None
    if (
        rule is rules.HISTORY_TRIMMED
        and 2 * retained_tokens < lost_tokens
        and is_summarized(previous.chat, turn.chat)
    ):
        return replace(_create_cold("eviction", lost_tokens), summary=AFTER_SUMMARY_MESSAGE)
    # A host's own cache does not report how much it stores.
    stored_tokens = shared_tokens if turn.tier == "host" else turn.stored_tokens
    evicted_tokens = min(shared_tokens, previous.processed_tokens) - stored_tokens
    is_edited = rule not in (None, rules.REPLY_MISSING, rules.LATE_SYSTEM)
    if (has_diverged or is_edited) and evicted_tokens <= max(retained_tokens, MIN_LOST_TOKENS):
        return _explain_prompt_change(previous, turn, divergence, lost_tokens, settings)
    # Tokens that an interrupted prefill never processed are not lost.
    lost_tokens -= max(0, shared_tokens - max(previous.processed_tokens, turn.cached_tokens))
    if lost_tokens <= MIN_LOST_TOKENS:
        return None
    is_shorter = len(turn.request.messages) < previous.message_count
    is_branch = is_shorter and evicted_tokens <= MIN_LOST_TOKENS
    return _create_cold("branch" if is_branch else "eviction", lost_tokens)


def describe_divergence(divergence: Divergence, lost_tokens: int) -> Cold:
    """Return the diagnosis of a turn that lost `lost_tokens` because of `divergence`."""
    avoidable_tokens = int(lost_tokens * divergence.append_only_fraction)
    if avoidable_tokens <= MIN_LOST_TOKENS:
        avoidable_tokens = 0
    return Cold(
        "prompt",
        lost_tokens,
        divergence.summary,
        divergence.fix,
        divergence.code,
        divergence.message,
        divergence.subject,
        divergence.old_text,
        divergence.new_text,
        divergence.setting or (rules.APPEND_ONLY if avoidable_tokens else None),
        avoidable_tokens,
        divergence.rule.user_fix,
    )


def _create_cold(kind: ColdKind, lost_tokens: int) -> Cold:
    return Cold(kind, lost_tokens, *COLD_MESSAGES[kind])


def _explain_prompt_change(
    previous: PreviousTurn,
    turn: Turn,
    divergence: Divergence | None,
    lost_tokens: int,
    settings: StabilityConfig,
) -> Cold:
    if divergence is None or divergence.rule is rules.REPLY_MISSING:
        if _drops_reasoning(previous, turn.chat):
            return _explain_template_change(previous, lost_tokens, rules.TEMPLATE_REWRITE.fix)
        divergence = find_argument_change(previous.chat, turn.chat)
        if divergence is None:
            return _explain_template_change(previous, lost_tokens, UNEXPLAINED_FIX)
    is_in_preamble = _is_in_preamble(divergence, turn.chat)
    was_append_only = previous.settings.append_only
    if previous.settings != settings:
        if was_append_only and not settings.append_only and previous.may_be_frozen:
            return _create_cold("settings", lost_tokens)
        if is_in_preamble or divergence.role == "template":
            divergence = remove_settings_effect(
                divergence, previous.chat, turn.chat, previous.settings, settings
            )
            if divergence is None:
                return _create_cold("settings", lost_tokens)
    cold = describe_divergence(divergence, lost_tokens)
    if was_append_only and settings.append_only and is_in_preamble:
        reason = turn.request.append_only_restart or NO_CONTINUATION_REASON
        summary = f"`append_only` restarted, because {reason}. {cold.summary}"
        return replace(cold, kind="append_only", summary=summary, user_fix=RESTART_FIX)
    return cold


def _is_in_preamble(divergence: Divergence, chat: Chat) -> bool:
    """Return whether `divergence` is in the tools, the system prompt or the opening context."""
    if divergence.message is None:
        return divergence.role == "tools"
    if divergence.message == 0 and divergence.role in SYSTEM_ROLES:
        return True
    return divergence.message < len(chat.system) + len(get_opening_context(chat))


def _drops_reasoning(previous: PreviousTurn, new: Chat) -> bool:
    """Return whether a user message follows a tool loop, and the prompts diverge in that loop."""
    history = previous.chat.history
    start = max(
        (index + 1 for index, message in enumerate(history) if message.role == "user"), default=0
    )
    has_question = any(message.role == "user" for message in new.history[len(history) :])
    tail_tokens = previous.prompt_tokens - previous.shared_tokens
    return (
        has_question
        and start < len(history)
        and is_tail_after_message(previous.chat, start, tail_tokens)
    )


def _explain_template_change(previous: PreviousTurn, lost_tokens: int, fix: str) -> Cold:
    summary = (
        "The client changed no message, but the chat template renders them differently "
        f"after token {previous.shared_tokens:,}."
    )
    return Cold("template", lost_tokens, summary, fix, rules.TEMPLATE_REWRITE.code)
