"""The record of one request's progress through the server."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from qmlx_plugins.chat.messages import Chat
from qmlx_plugins.support.errors import InputError
from qmlx_plugins.types.request import Request

if TYPE_CHECKING:
    from qmlx_plugins.support.tokens import Tokens

Outcome = Literal["finished", "interrupted", "error", "shutdown"]
ColdKind = Literal[
    "prompt", "template", "model", "eviction", "branch", "settings", "summary", "append_only"
]


@dataclass(frozen=True)
class Cold:
    """Why a turn prefilled tokens that its conversation had already processed."""

    kind: ColdKind  # the category of the cause
    lost_tokens: int  # the tokens that were prefilled again
    summary: str  # the cause, in one sentence
    fix: str  # how to prevent it
    code: str = ""  # the code of the lint rule that detects the cause
    message: int | None = None  # the index of the first message that differs
    # The remaining fields may quote the prompt: never log them.
    subject: str | None = None  # the block or tool that changed
    old_text: str = ""  # an excerpt of the previous prompt at the difference
    new_text: str = ""  # the same excerpt of this prompt
    setting: str | None = None  # a line for `[stability]` that removes the difference
    append_only_tokens: int = 0  # the part of `lost_tokens` that `append_only` would have saved
    user_fix: str = ""  # what a user can do, if `fix` is for the authors of the client


@dataclass(eq=False)
class Turn:
    """One request, from arrival to its end."""

    uid: int  # identifies the turn in the log and in `status`
    request: Request  # after the edits of `qmlx_prepare_request`
    started_at: float = field(default_factory=time.time)  # the Unix time of arrival
    outcome: Outcome | None = None  # None until the turn ends

    model: str = ""  # the model key; it changes with the weights, their config and the adapter
    tokens: Tokens | None = field(default=None, repr=False)  # the prompt; None until tokenized
    prompt_tokens: int = 0  # the length of the prompt
    cached_tokens: int = 0  # the prompt tokens that needed no prefill
    read_tokens: int = 0  # the prompt tokens processed so far, including the cached ones
    tier: Literal["memory", "disk", "host", "none"] = "none"  # the source of the cached tokens
    stored_tokens: int = 0  # the longest prefix shared with any stored prompt, restorable or not
    previous: Turn | None = field(default=None, repr=False)  # its conversation's last turn
    shared_tokens: int = 0  # the length of the prefix shared with the previous turn's prompt
    guessed: bool | None = None  # whether its prediction was correct; None without one
    cause: str = ""  # why it was cold, if a plugin knows; never prompt text
    cold: Cold | None = field(default=None, repr=False)  # `cause` in detail, for `why`

    reply_text: str = ""  # the answer, without reasoning or tool calls
    reply_reasoning: str = ""  # the reasoning text
    reply_tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in the OpenAI format
    reply_tokens: int = 0  # the number of generated tokens

    restore_seconds: float = 0.0  # spent finding and restoring the checkpoint
    prefill_seconds: float = 0.0  # spent processing the uncached tokens
    decode_seconds: float = 0.0  # spent generating the reply
    first_token_seconds: float | None = None  # from arrival; None until there is a token

    waiting_for: int | None = None  # the uid of the turn that runs while this one waits
    wait_seconds: float = 0.0  # spent waiting for other turns
    waiting_since: float = field(default=0.0, repr=False)  # the monotonic time of the last update
    waited_for: int | None = None  # the last value of `waiting_for` other than None

    def set_waiting_for(self, uid: int | None) -> None:
        """Start, continue or, with None, end a wait, and update `wait_seconds`."""
        now = time.monotonic()
        if self.waiting_for is not None:
            self.wait_seconds += now - self.waiting_since
        if uid is not None:
            self.waited_for = uid
        self.waiting_for, self.waiting_since = uid, now

    @cached_property
    def chat(self) -> Chat:
        """The parsed request, after the hooks' edits. Empty if the request is malformed."""
        request = self.request
        tools = request.tools if request.rendered_tools is None else request.rendered_tools
        try:
            return Chat.from_request(vars(request) | {"tools": tools})
        except (InputError, RecursionError, TypeError):
            return Chat()
