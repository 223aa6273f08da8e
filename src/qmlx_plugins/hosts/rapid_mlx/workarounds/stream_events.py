"""Makes streams send keep-alive and error events in the format that their clients parse."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from rapid_mlx.config import get_config

from qmlx_plugins.chat import stream_events
from qmlx_plugins.chat.stream_events import Dialect, Json
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround

Events = AsyncGenerator[str, None]

GUARD_SIGNATURE = (
    "generator, raw_request, poll_interval, engine, keepalive_seconds, request_id_holder, "
    "keepalive_factory, disconnect_state, response_state, ..."
)
ERROR_PREFIX = 'data: {"error"'


class StreamEventsFix:
    REQUIRED_SYMBOLS = (
        PatchPoint("rapid_mlx.config:get_config", ""),
        PatchPoint("rapid_mlx.config:ServerConfig", has="sse_keepalive_seconds"),
    )

    @patches("rapid_mlx.routes.anthropic:_disconnect_guard", GUARD_SIGNATURE)
    @patches("rapid_mlx.routes.chat:_disconnect_guard", GUARD_SIGNATURE)
    @patches("rapid_mlx.routes.completions:_disconnect_guard", GUARD_SIGNATURE)
    @patches("rapid_mlx.routes.responses:_disconnect_guard", GUARD_SIGNATURE)
    def _guard_stream(
        self, guard: HostCall, _: Any, raw_request: Any, response_state: Any
    ) -> Events:
        """Replace the SSE comment that the host sends every `sse_keepalive_seconds` with an event.

        An interval of 0 disables keep-alives.
        """
        interval = min(get_config().sse_keepalive_seconds, stream_events.KEEPALIVE_SECONDS)
        dialect = Dialect.from_path(raw_request.url.path)
        stream = _Stream(dialect, interval, response_state)
        options = {"keepalive_seconds": interval, "keepalive_factory": stream.format_keepalive}
        return stream.forward_events(guard(**options | guard.get_arguments()))


class _Stream:
    """One streaming response. Owned by the event loop."""

    def __init__(self, dialect: Dialect, interval: float, response_state: Json | None) -> None:
        self._dialect, self._interval = dialect, interval
        # The host passes this state only for the Responses API.
        self._response_state = {} if response_state is None else response_state
        self._last_chunk = ""
        self._forwarded_at = 0.0

    def format_keepalive(self) -> str:
        """Return a keep-alive event, or a comment when the host calls right after an event."""
        if time.monotonic() - self._forwarded_at < self._interval / 2:
            return stream_events.COMMENT
        chunk = json.loads(self._last_chunk.partition("\n")[0].removeprefix("data:") or "{}")
        return stream_events.format_keepalive(self._dialect, chunk)

    async def forward_events(self, events: Events) -> Events:
        """Yield `events`, converting a Chat Completions error to the stream's dialect."""
        has_named_events = self._dialect in (Dialect.ANTHROPIC, Dialect.RESPONSES)
        async with aclosing(events):
            async for event in events:
                if has_named_events and event.startswith(ERROR_PREFIX):
                    yield self._format_error(json.loads(event.removeprefix("data:"))["error"])
                    return
                if event.startswith("data: {"):
                    self._last_chunk = event
                yield event
                self._forwarded_at = time.monotonic()

    def _format_error(self, error: Json) -> str:
        response = self._response_state.get("response", {})
        (sequence_number,) = self._response_state.get("sequence_number", [0])
        return stream_events.format_error(self._dialect, error, response, sequence_number)


WORKAROUND = Workaround(
    host="rapid-mlx",
    affected_versions=("0.16",),
    defect="A waiting stream gets only SSE comments, which do not reset some clients' "
    "timeouts, and most errors use the Chat Completions format in every API.",
    patch_classes=(StreamEventsFix,),
)
