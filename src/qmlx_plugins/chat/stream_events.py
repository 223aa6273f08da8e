"""The server-sent events that keep a stream alive or end it with an error, in each API dialect."""

import json
from enum import Enum
from typing import Any

Json = dict[str, Any]

# The maximum interval between events. Clients disconnect after as little as 120 s, and some of
# them ignore SSE comments. A request that is rejected within this time keeps its HTTP status.
KEEPALIVE_SECONDS = 5.0
COMMENT = ": keepalive\n\n"


class Dialect(Enum):
    """Each value is the end of the dialect's URL path."""

    CHAT = "/chat/completions"
    TEXT = "/completions"
    ANTHROPIC = "/messages"
    RESPONSES = "/responses"

    @classmethod
    def from_path(cls, path: str) -> "Dialect":
        return next((dialect for dialect in cls if path.endswith(dialect.value)), cls.CHAT)


def format_keepalive(dialect: Dialect, response: Json) -> str:
    """Return an event that a client parses and that adds nothing to the reply.

    `response` has the fields of the response that are known so far, such as `id` and `model`.
    For the Responses API, Rapid-MLX sends its own keep-alive event, `response.in_progress`.
    """
    if dialect is Dialect.ANTHROPIC:
        return _format_named_event("ping")
    is_chat = dialect is Dialect.CHAT
    content: Json = {"delta": {}} if is_chat else {"text": ""}
    return _format_event(
        {
            "id": response.get("id", ""),  # some clients reject a stream with two different ids
            "object": "chat.completion.chunk" if is_chat else "text_completion",
            "created": response.get("created", 0),
            "model": response.get("model", ""),
            "choices": [{"index": 0, **content, "finish_reason": None}],
        }
    )


def format_error(dialect: Dialect, error: Json, response: Json, sequence_number: int = 0) -> str:
    """Return the event for `error`, an OpenAI error object with `type` and `message`."""
    message, is_client_error = error["message"], error["type"] == "invalid_request_error"
    if dialect is Dialect.ANTHROPIC:
        error_type = error["type"] if is_client_error else "api_error"
        return _format_named_event("error", error={"type": error_type, "message": message})
    if dialect is Dialect.RESPONSES:
        code = error.get("code") or ("invalid_prompt" if is_client_error else "server_error")
        failed = response | {"status": "failed", "error": {"code": code, "message": message}}
        name = "response.failed"
        return _format_named_event(name, response=failed, sequence_number=sequence_number)
    return _format_event({"error": error})


def _format_event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _format_named_event(name: str, **fields: Any) -> str:
    return f"event: {name}\n{_format_event({'type': name, **fields})}"
