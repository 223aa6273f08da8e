"""Adds the /qmlx/ routes to the server's own port, and explains the APIs that it lacks."""

import json
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from qmlx_plugins.hosts.mlx_lm.hints import describe_missing_api
from qmlx_plugins.hosts.patching.patch_points import HostCall, patches
from qmlx_plugins.web import server_state
from qmlx_plugins.web.routes import Router, is_plugin_route

MAX_DISCARDED_BYTES = 64 << 20
DISCARD_TIMEOUT_SECONDS = 10


class Routes:
    """Runs on the HTTP threads."""

    def __init__(self, router: Router) -> None:
        self._router = router

    @patches("mlx_lm.server:ThreadingHTTPServer.server_activate", "self, ...")
    def _wrap_server_activate(self, listen: HostCall, httpd: Any) -> None:
        listen()
        self._router.announce_server(*httpd.server_address[:2])  # only after the port is bound

    @patches("mlx_lm.server:APIHandler.do_GET", "self, ...")
    def _wrap_get(self, get: HostCall, handler: Any) -> Any:
        if not is_plugin_route(handler.path):
            return get()
        response = self._router.handle_request(
            handler.path, handler.headers, handler.client_address[0]
        )
        handler.send_response_only(response.status)  # not logged: the page polls every 2 s
        for name, value in response.headers.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(response.body)

    @patches("mlx_lm.server:APIHandler.do_POST", "self, ...")
    def _wrap_do_post(self, post: HostCall, handler: Any) -> Any:
        if not (message := describe_missing_api(handler.path)):
            return post()
        server_state.record_refusal(HTTPStatus.NOT_FOUND, message)
        error = {"type": "not_found_error", "message": message}
        body = json.dumps({"type": "error", "error": error}).encode()
        # Closing a socket with unread data resets it, and the client would lose the response.
        handler.connection.settimeout(DISCARD_TIMEOUT_SECONDS)
        with suppress(OSError, ValueError):
            length = int(handler.headers.get("Content-Length", 0))
            handler.rfile.read(min(max(0, length), MAX_DISCARDED_BYTES))
        with suppress(OSError):
            handler._set_completion_headers(HTTPStatus.NOT_FOUND)
            handler.send_header("Content-Length", str(len(body)))
            handler.end_headers()
            handler.wfile.write(body)
