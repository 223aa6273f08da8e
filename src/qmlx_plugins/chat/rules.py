"""The lint rules for differences between consecutive requests. Their codes are stable."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class Severity(StrEnum):
    """In descending order. By default only an error fails a build."""

    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"

    @property
    def rank(self) -> int:
        return list(Severity).index(self)


class Cadence(StrEnum):
    """How often a value changes, in descending order."""

    REQUEST = "every request"
    SECOND = "every second"
    MINUTE = "every minute"
    TURN = "every user turn"
    HOUR = "every hour"
    SOMETIMES = "now and then"
    DAY = "every day"
    START = "every process start"


@dataclass(frozen=True)
class Rule:
    """A kind of problem. A plugin's rule has a `check`, which is called with every prompt."""

    code: str
    name: str
    severity: Severity
    explanation: str
    fix: str
    check: Callable[[Any], Iterable[Any]] | None = None
    user_fix: str = ""  # what a user of the client can do; `fix` is for its authors


RULES: dict[str, Rule] = {}

ERROR, WARNING, NOTE = Severity
MOVE_FIX = "Delete it, or move it to the newest user message and keep it there in later turns."
FREEZE_FIX = "Read it once per conversation, or move it to the newest user message."
FILL_ONCE_FIX = "Fill it in once per conversation, or send it with the newest user message."
APPEND_ONLY = "append_only = true"
APPEND_ONLY_HINT = (
    f" With `{APPEND_ONLY}` under [stability], the server keeps the conversation warm."
)
SYSTEM_POSITION_HINT = (
    " All history follows the system prompt, so moving it to the end does not help."
)


def register_rule(
    code: str, name: str, severity: Severity, explanation: str, fix: str, user_fix: str = ""
) -> Rule:
    RULES[code] = Rule(code, name, severity, explanation, fix, user_fix=user_fix)
    return RULES[code]


TEMPLATE_REWRITE = register_rule(
    "QL202",
    "template-rewrite",
    NOTE,
    "The messages only grew, but the chat template renders earlier ones differently, typically "
    "by dropping a tool loop's reasoning at the next user message. The client is not at fault.",
    f"Set `{APPEND_ONLY}`, which keeps that reasoning in Qwen's templates and in any with "
    "`preserve_thinking`. Otherwise `prefill_ahead` computes the new rendering while idle.",
)
SYSTEM_ID = register_rule(
    "QL301",
    "system-id-changed",
    ERROR,
    "An id or counter in the system prompt differs between two turns of a conversation.",
    MOVE_FIX,
)
SYSTEM_CLOCK = register_rule(
    "QL302",
    "system-clock-changed",
    ERROR,
    "A time of day in the system prompt differs between two turns." + SYSTEM_POSITION_HINT,
    FREEZE_FIX,
)
SYSTEM_DATE = register_rule(
    "QL303",
    "system-date-changed",
    WARNING,
    "A date in the system prompt differs between two turns.",
    "Keep the date that the conversation began with.",
)
BILLING_HEADER = register_rule(
    "QL304",
    "billing-header",
    ERROR,
    "The system prompt has an `x-anthropic-billing-header` line with a per-request hash.",
    "Set CLAUDE_CODE_ATTRIBUTION_HEADER=0 in the client's environment, or drop the line.",
    user_fix="Set CLAUDE_CODE_ATTRIBUTION_HEADER=0 in the client's environment.",
)
SYSTEM_BLOCK = register_rule(
    "QL305",
    "system-block-changed",
    ERROR,
    "Retrieved memories or a directory listing in the system prompt differ between two turns."
    + APPEND_ONLY_HINT,
    FILL_ONCE_FIX,
    user_fix="Turn off the client's memory or file-listing feature, if it has a setting for it.",
)
SYSTEM_TEXT = register_rule(
    "QL306",
    "system-text-changed",
    ERROR,
    "The wording of the system prompt differs between two turns." + APPEND_ONLY_HINT,
    "Switch modes and edit rules early in a conversation, while the history is short. "
    "A client's author can send such changes in a user message.",
    user_fix="Switch modes and edit rules files early in a conversation, while the history is "
    "short.",
)
LATE_SYSTEM = register_rule(
    "QL307",
    "late-system-message",
    WARNING,
    "A system message was added mid-conversation. Many templates allow one only at the top, so "
    "servers move it there, ahead of all history.",
    "Send it as a user message. For Anthropic's API, Rapid-MLX does so itself if started with "
    "`--relocate-mid-conversation-system`.",
    user_fix="On Rapid-MLX, start the server with `--relocate-mid-conversation-system`, or set "
    "`append_only = true` under [stability].",
)
REORDERED = register_rule(
    "QL308",
    "lines-reordered",
    ERROR,
    "The same lines or list items came in another order.",
    "Sort the list before it goes into the prompt.",
)
RESPACED = register_rule(
    "QL309",
    "spacing-changed",
    ERROR,
    "A blank line, a line ending or a space differs between two turns.",
    "Send the text with the same white space each time. An editor may have changed it in a file.",
    user_fix="If you edited a rules file, check that your editor keeps its line endings and white "
    "space.",
)
TOOLS_REORDERED = register_rule(
    "QL311",
    "tools-reordered",
    ERROR,
    "The same tools came in another order. Templates render tools at or near the top.",
    "Sort the tools by name in the client.",
)
TOOLS_ADDED = register_rule(
    "QL312",
    "tools-added-or-removed",
    WARNING,
    "A tool was added or removed mid-conversation." + APPEND_ONLY_HINT,
    "Send every tool from the first turn, and refuse calls to one that is not available.",
    user_fix="Connect MCP servers and enable tools before a conversation starts.",
)
TOOL_REDEFINED = register_rule(
    "QL313",
    "tool-redefined",
    ERROR,
    "A tool's description or schema differs between two turns." + APPEND_ONLY_HINT,
    "Keep each definition fixed, key order included, and announce modes in a user message.",
)
REMINDER = register_rule(
    "QL321",
    "transient-reminder",
    WARNING,
    "A reminder or wrapper was sent with the newest message only, and was gone a turn later.",
    "Keep the reminder in the history as it was sent.",
    user_fix="Leave the `prefill_ahead` plugin on: it prefills the history without the reminder "
    "while the server is idle.",
)
ARGUMENTS_REORDERED = register_rule(
    "QL322",
    "arguments-reordered",
    ERROR,
    "A tool call was replayed with its arguments in another order.",
    "Replay the arguments exactly as the model wrote them, in its key order.",
)
RESULT_REPLACED = register_rule(
    "QL323",
    "tool-result-replaced",
    WARNING,
    "An earlier tool result was replaced, usually by a placeholder that saves context.",
    "Shorten a result before it is first sent, or prune many at once and rarely.",
    user_fix="If the client has a setting that prunes old tool results, turn it off or raise its "
    "threshold.",
)
REASONING_DROPPED = register_rule(
    "QL324",
    "reasoning-dropped",
    WARNING,
    "Reasoning was not sent back as it was written.",
    "Send each assistant message's reasoning back unchanged, under the same field.",
    user_fix="If the client has a setting that sends reasoning back, turn it on.",
)
REPLY_MISSING = register_rule(
    "QL325",
    "reply-missing",
    NOTE,
    "Two user messages are in a row: an interrupted reply is missing from the history. Some "
    "clients do this on purpose, and only the reply itself is lost.",
    "Keep the partial reply in the history if the model should know what it said.",
)
HISTORY_TRIMMED = register_rule(
    "QL326",
    "history-trimmed",
    WARNING,
    "Earlier messages were removed or summarized, which moves everything after them.",
    "Trim rarely and in large steps, not a message at a time.",
    user_fix="Raise the client's context size (in SillyTavern, `Context (tokens)`), or have it "
    "summarize instead of dropping messages. No cache can serve a history whose start has"
    " changed.",
)
HISTORY_EDITED = register_rule(
    "QL327",
    "history-edited",
    WARNING,
    "An earlier message differs between two turns.",
    "Unless a person edited it, send earlier messages back exactly as they were first sent.",
    user_fix="No action is needed if you edited the message. Otherwise turn off the client feature"
    " that rewrites it.",
)
MESSAGE_MOVED = register_rule(
    "QL328",
    "message-moved",
    WARNING,
    "An earlier message is now at another position, typically a note kept near the end.",
    "Leave it where it was first sent, or put it in the system prompt.",
    user_fix="If the client lets you position this text, put it in the system prompt or next to "
    "the newest message.",
)
TEMPLATE_ARGUMENT = register_rule(
    "QL331",
    "template-argument-changed",
    WARNING,
    "An argument of the chat template, such as a reasoning effort, differs between two turns. A "
    "template that prints it does so near the top.",
    "Choose its value when a conversation begins, and keep it.",
    user_fix="Choose its value when a conversation begins, and keep it.",
)
