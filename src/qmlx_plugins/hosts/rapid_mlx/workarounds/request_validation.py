"""Returns 400, naming the field, for invalid requests that the host's own validation accepts.

Some of them would abort every running request, so they are rejected before they reach the model.
The others only cause a 500, so their body is searched for the cause only after one.
"""

import json
import math
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from fastapi import Response
from rapid_mlx.config import get_config
from rapid_mlx.service import helpers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qmlx_plugins.hosts.patching.patch_points import PatchPoint
from qmlx_plugins.hosts.patching.workarounds import Workaround
from qmlx_plugins.hosts.rapid_mlx.http_request_state import parse_fields

MIN_DRY_MULTIPLIER = 1e-300  # the host divides by it


class ValidationMiddleware:
    """ASGI middleware that replaces the host's response to an invalid request."""

    REQUIRED_SYMBOLS = (
        PatchPoint("rapid_mlx.config:get_config", ""),
        PatchPoint("rapid_mlx.config:ServerConfig", has="engine"),
        PatchPoint("rapid_mlx.service.helpers:count_prompt_tokens", "engine, prompt"),
    )

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, reason = bytearray(), None

        async def receive_event() -> Message:
            nonlocal reason
            event = await receive()
            body.extend(event.get("body", b""))
            if event["type"] == "http.request" and not event.get("more_body"):
                reason = _find_fatal_field(scope["path"], body)
            return {"type": "http.disconnect"} if reason else event

        async def send_event(event: Message) -> None:
            nonlocal reason
            if not reason and event.get("status") == HTTPStatus.INTERNAL_SERVER_ERROR:
                reason = _find_invalid_field(body)
            if not reason:
                await send(event)

        try:
            await self._app(scope, receive_event, send_event)
        except Exception:
            if not reason:
                raise
        if reason:
            await _create_error_response(reason)(scope, receive, send)


def _find_fatal_field(path: str, body: bytearray) -> str | None:
    """Describe a field that would abort other requests. Most bodies need no parsing for this."""
    is_text_completion = path == "/v1/completions"
    fields = parse_fields(body) if is_text_completion or b"dry_multiplier" in body else {}
    if (
        isinstance(multiplier := fields.get("dry_multiplier"), float)
        and 0 < multiplier < MIN_DRY_MULTIPLIER
    ):
        return f"dry_multiplier: must be 0, or at least {MIN_DRY_MULTIPLIER}"
    prompt = fields.get("prompt") if is_text_completion else None
    if prompt == [] or (
        prompt in ("", [""]) and not helpers.count_prompt_tokens(get_config().engine, "")
    ):
        return "prompt: must not be empty"
    return None


def _find_invalid_field(body: bytearray) -> str | None:
    """Describe the field that caused a 500, or return None if the body is valid."""
    for field, tree in parse_fields(body).items():
        for value in _iterate_leaves(tree):
            try:
                if isinstance(value, str):
                    value.encode()
                else:
                    math.isfinite(value or 0)
            except UnicodeError:
                return f"{field}: contains half of a surrogate pair, which is not valid Unicode"
            except OverflowError:
                return f"{field}: contains a number that is too large"
        if field == "tools" and any(
            map(_is_malformed_tool, tree if isinstance(tree, list) else ())
        ):
            return "tools: a tool's type must be a string, and its function an object"
    return None


def _is_malformed_tool(tool: object) -> bool:
    field_types = {"type": str, "function": dict}
    return isinstance(tool, dict) and any(
        not isinstance(tool[name], field_types[name]) for name in field_types.keys() & tool
    )


def _iterate_leaves(tree: object) -> Iterator[Any]:
    nodes = [tree]
    for node in nodes:
        if isinstance(node, dict):
            nodes += [*node, *node.values()]
        elif isinstance(node, list):
            nodes += node
        else:
            yield node


def _create_error_response(reason: str) -> Response:
    """Return a 400 response in a format that the clients of all three APIs parse."""
    error = {"type": "invalid_request_error", "message": reason, "param": reason.split(":")[0]}
    body = json.dumps({"type": "error", "error": error})
    return Response(body, HTTPStatus.BAD_REQUEST, media_type="application/json")


WORKAROUND = Workaround(
    host="rapid-mlx",
    affected_versions=("0.16",),
    defect="An empty `prompt` or a tiny `dry_multiplier` aborts every running request. Invalid"
    " Unicode, a huge number or a malformed tool returns 500 without a cause.",
)
