"""Predicts the next turn of a conversation from how its client built earlier turns."""

from dataclasses import replace

from qmlx_plugins.builtin.prefill_ahead.profile import ClientBehavior, ClientProfile
from qmlx_plugins.chat.messages import REASONING_FIELDS, extract_text
from qmlx_plugins.chat.reminders import Reminder
from qmlx_plugins.types import Guess, Message, Turn

SLOW_TOOL_SECONDS = 1.0
RETRY_SECONDS = 2.0  # after a disconnect, a client retries sooner and a person types later
MISSES_TO_STOP = 3
RETRY_INTERVAL = 8  # turns, once stopped: a client can be fixed or replaced
MAX_REMINDERS = 8
PROBE_TEXTS = ("A", "?")  # two continuations with no token in common


class NextTurnPredictor:
    def predict_prompts(self, turn: Turn, profile: ClientProfile) -> list[Guess]:
        if turn.outcome == "interrupted" and not turn.reply_tokens:
            return [Guess()]
        if not expects_next_turn(turn):
            return []
        is_stopped = profile.miss_count >= MISSES_TO_STOP
        profile.skipped_turn_count = profile.skipped_turn_count + 1 if is_stopped else 0
        if profile.skipped_turn_count % RETRY_INTERVAL:
            return []
        return predict_next_turn(turn, profile.behavior)


def expects_next_turn(turn: Turn) -> bool:
    """False for a failed turn and for a first turn without tools, such as a title request."""
    has_reply = any(message.get("role") == "assistant" for message in turn.request.messages)
    is_answered = turn.outcome == "finished" or (
        turn.outcome == "interrupted" and turn.reply_tokens
    )
    return bool((turn.request.tools or has_reply) and is_answered)


def predict_next_turn(turn: Turn, behavior: ClientBehavior) -> list[Guess]:
    messages = turn.request.messages
    first, second = build_next_questions(turn, behavior, messages)
    if turn.outcome == "interrupted":
        return [Guess(first, second, RETRY_SECONDS)]
    if not turn.reply_tool_calls:
        return [Guess(first, second)]
    reply = _build_reply(turn, behavior)
    one, other = ([*messages, reply, *_build_results(reply, text)] for text in PROBE_TEXTS)
    return [Guess(one, other), Guess(first, second, SLOW_TOOL_SECONDS)]


def build_next_questions(
    turn: Turn, behavior: ClientBehavior, messages: list[Message]
) -> list[list[Message]]:
    """Return two ways in which `messages` and the reply can continue up to a user message."""
    history, reply = _remove_reminder(behavior, messages), _build_reply(turn, behavior)
    if turn.outcome == "finished" or behavior.keeps_interrupted:
        history = [*history, reply]
    return [
        [*history, *_build_results(reply, text), {"role": "user", "content": text}]
        for text in PROBE_TEXTS
    ]


def learn_behavior(behavior: ClientBehavior, previous: Turn, turn: Turn) -> ClientBehavior:
    """`turn` continues `previous` with more messages."""
    old, new = previous.request.messages, turn.request.messages
    echo = new[len(old)]
    is_echoed = echo.get("role") == "assistant"
    if previous.outcome == "interrupted" and previous.reply_tokens:
        behavior = replace(behavior, keeps_interrupted=is_echoed)
    if is_echoed and previous.reply_reasoning.strip():
        fields = {bool(echo.get("tool_calls")): [key for key in REASONING_FIELDS if echo.get(key)]}
        behavior = replace(behavior, reasoning_fields=behavior.reasoning_fields | fields)
    if (index := _find_last_question(old)) is not None:
        reminder = Reminder.from_difference(
            *(extract_text(messages[index].get("content"), "") for messages in (old, new))
        )
        if reminder and reminder not in behavior.reminders:
            behavior = replace(behavior, reminders=(*behavior.reminders, reminder)[-MAX_REMINDERS:])
    return behavior


def _remove_reminder(behavior: ClientBehavior, messages: list[Message]) -> list[Message]:
    if (index := _find_last_question(messages)) is not None:
        text = extract_text(messages[index].get("content"), "")
        for reminder in reversed(behavior.reminders):
            if remainder := reminder.remove_from(text):
                question = messages[index] | {"content": remainder}
                return [*messages[:index], question, *messages[index + 1 :]]
    return messages


def _find_last_question(messages: list[Message]) -> int | None:
    indices = reversed(range(len(messages)))
    return next((index for index in indices if messages[index].get("role") == "user"), None)


def _build_reply(turn: Turn, behavior: ClientBehavior) -> Message:
    """Return the reply as this client will send it back."""
    reply: Message = {"role": "assistant", "content": turn.reply_text}
    calls = turn.reply_tool_calls if turn.outcome == "finished" else []
    if calls:
        reply["tool_calls"] = calls
    if turn.reply_reasoning:
        known = behavior.reasoning_fields
        fields = known.get(bool(calls), known.get(not calls, REASONING_FIELDS[:1]))
        reply |= dict.fromkeys(fields, turn.reply_reasoning)
    return reply


def _build_results(reply: Message, text: str) -> list[Message]:
    return [
        {"role": "tool", "tool_call_id": call.get("id"), "name": call["function"]["name"]}
        | {"content": text}
        for call in reply.get("tool_calls", ())
    ]
