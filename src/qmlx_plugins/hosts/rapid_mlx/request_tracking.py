"""Tracks each HTTP request from outside the host's ASGI app, and ends its turn."""

from concurrent.futures import ThreadPoolExecutor

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.hosts.rapid_mlx.http_request_state import HttpRequestState, current_request
from qmlx_plugins.hosts.rapid_mlx.request_context import unregister_contexts
from qmlx_plugins.hosts.rapid_mlx.workarounds.request_validation import ValidationMiddleware
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.types import Outcome

TRACKED_PATHS = ("/completions", "/v1/messages", "/v1/responses", "/v1/cache/prefill")


class RequestTracker:
    """Ends the turn of each tracked request exactly once. Owned by the event loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open_requests: set[HttpRequestState] = set()
        # Hooks run on their own thread, so that a slow hook does not stall the streams.
        self._hook_executor = ThreadPoolExecutor(1, "qmlx-hooks")

    def wrap_app(self, app: ASGIApp) -> ASGIApp:
        validated_app = ValidationMiddleware(app)

        async def tracked_app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("method") == "POST" and scope["path"].endswith(TRACKED_PATHS):
                await self._track_request(validated_app, scope, receive, send)
            else:
                await app(scope, receive, send)

        return tracked_app

    def close(self) -> None:
        for request_state in list(self._open_requests):
            self._end_request(request_state, "shutdown")
        self._hook_executor.shutdown()

    async def _track_request(
        self, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        request_state = HttpRequestState(scope["path"], Headers(scope=scope))

        async def receive_event() -> Message:
            event = await receive()
            request_state.body += event.get("body", b"")
            request_state.is_disconnected |= event["type"] == "http.disconnect"
            return event

        async def send_event(event: Message) -> None:
            request_state.record_event(event)
            if request_state.reply.is_complete:  # the client may disconnect after this event
                self._end_request(request_state, request_state.get_outcome())
            await send(event)

        self._open_requests.add(request_state)
        reset_token = current_request.set(request_state)
        try:
            await app(scope, receive_event, send_event)
        finally:
            is_shutdown = self._engine.stop_requested.is_set() and not request_state.is_disconnected
            self._end_request(
                request_state, "shutdown" if is_shutdown else request_state.get_outcome()
            )
            current_request.reset(reset_token)

    def _end_request(self, request_state: HttpRequestState, outcome: Outcome) -> None:
        if request_state.has_ended:
            return
        request_state.has_ended = True
        self._open_requests.remove(request_state)
        unregister_contexts(request_state)
        if turn := request_state.turn:
            with log_exceptions("reading a reply"):
                request_state.populate_turn(turn)
            self._hook_executor.submit(self._engine.turns.end_turn, turn, outcome)
        # A queued request refers to this state through its context. A reference cycle would keep
        # an aborted request, and its reservation in the store, until the next garbage collection.
        request_state.host_request = None
