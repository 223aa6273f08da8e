"""The state of one HTTP request to Rapid-MLX."""

import functools
import json
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Message

from qmlx_plugins.chat.conversations.identity import extract_identity
from qmlx_plugins.chat.response_reader import ResponseReader
from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.engine.prompt_layout import Rendering
from qmlx_plugins.engine.tokenization import IncrementalEncoder
from qmlx_plugins.hosts.rapid_mlx.rendering import TemplateCall
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.types import Outcome, Request, Turn
from qmlx_plugins.web import server_state

CLIENT_CLOSED = 499


@dataclass(eq=False)
class HttpRequestState:
    """An HTTP request, its response so far, and its turn. Owned by the event loop."""

    path: str
    headers: Headers
    body: bytearray = field(default_factory=bytearray)
    turn: Turn | None = None
    template: TemplateCall | None = None
    is_queued: bool = False  # from then on, `template` is the served prompt's and stays fixed
    host_request: Any = None  # the scheduler's latest request, until the response ends
    tokenizer: Any = None
    reply: ResponseReader = field(default_factory=ResponseReader)
    status: int = 0
    is_disconnected: bool = False
    has_ended: bool = False

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        """The parsed body, including the unknown fields that the host's request types drop."""
        return parse_fields(self.body)

    def create_request(self, **fields: Any) -> Request:
        return Request(
            **fields,
            client=self.headers.get("user-agent", ""),
            pin=self.fields.get("qmlx_pin") is True,
            identity=extract_identity(self.headers.items(), self.fields),
        )

    def begin_text_turn(self, engine: Engine, stop: list[str]) -> list[str]:
        """Begin the turn of a text completion, and return its stop strings after the hooks."""
        self.turn = self.turn or engine.turns.begin_turn(self.create_request(stop=list(stop)))
        return self.turn.request.stop

    def create_rendering(
        self, turn: Turn, encoder: IncrementalEncoder, prompt: object
    ) -> Rendering | None:
        if self.template and (messages := turn.request.messages):
            return self.template.create_rendering(encoder, prompt, messages)
        return None

    def record_event(self, event: Message) -> None:
        """Record one ASGI event of the response."""
        if event["type"] == "http.response.start":
            self.status = event["status"]
            content_type = dict(event.get("headers", ())).get(b"content-type", b"")
            self.reply.is_streamed = content_type.startswith(b"text/event-stream")
            return
        if self.status >= 400 and self.status != CLIENT_CLOSED and event.get("body"):
            server_state.record_refusal(self.status, event["body"].decode(errors="replace"))
        if self.turn and not self.is_disconnected:
            with log_exceptions("reading a reply"):
                self.reply.feed_bytes(event.get("body", b""), last=not event.get("more_body"))

    def get_outcome(self) -> Outcome:
        is_canceled = self.host_request and self.host_request.get_finish_reason() == "cancelled"
        if self.is_disconnected or self.status == CLIENT_CLOSED:
            return "interrupted"
        if self.status >= 400 or self.reply.has_failed or not self.reply.is_complete:
            return "error"
        return "interrupted" if is_canceled else "finished"

    def populate_turn(self, turn: Turn) -> None:
        """Copy the reply into `turn`, and the token counts if no lookup has set them."""
        reply = self.reply
        turn.reply_text, turn.reply_reasoning = reply.content, reply.reasoning
        turn.reply_tool_calls = reply.calls
        if self.host_request and not (
            reply.is_streamed or (reply.is_complete and self.status < 400)
        ):
            turn.reply_reasoning, turn.reply_text = _decode_partial_reply(
                self.host_request, self.tokenizer
            )
        if not turn.prompt_tokens and reply.prompt_tokens:  # it bypassed the scheduler
            turn.prompt_tokens, turn.cached_tokens = reply.prompt_tokens, reply.cached_tokens
            turn.tier = "host"


current_request: ContextVar[HttpRequestState | None] = ContextVar("request_state", default=None)


def get_current_request() -> HttpRequestState | None:
    """Return the current HTTP request, or None in a task that has outlived its request."""
    request_state = current_request.get()
    return None if request_state is None or request_state.has_ended else request_state


def _decode_partial_reply(host_request: Any, tokenizer: Any) -> tuple[str, str]:
    """Return the reasoning and text generated so far for a non-streaming response."""
    text: str = tokenizer.decode(list(host_request.output_token_ids))
    if not getattr(tokenizer, "has_thinking", False):
        return "", text
    start_tag, end_tag = tokenizer.think_start, tokenizer.think_end
    starts_in_reasoning = isinstance(
        host_request.prompt, str
    ) and host_request.prompt.rstrip().endswith(start_tag)
    if not (starts_in_reasoning or text.startswith(start_tag)):
        return "", text
    reasoning, _, answer = text.removeprefix(start_tag).partition(end_tag)
    return reasoning, answer


def parse_fields(body: bytearray) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(body), dict):
            return fields
    return {}
