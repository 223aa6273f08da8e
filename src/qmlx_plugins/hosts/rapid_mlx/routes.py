"""Serves /qmlx/ in front of the host's app: with its API key, and without its CORS headers."""

import logging
from http import HTTPStatus

from fastapi import HTTPException, Request, Response
from rapid_mlx.middleware.auth import security, verify_api_key
from starlette.types import ASGIApp, Receive, Scope, Send

from qmlx_plugins.hosts.patching.patch_points import PatchPoint
from qmlx_plugins.web.routes import Router, is_plugin_route, requires_api_key


class Routes:
    REQUIRED_SYMBOLS = (
        PatchPoint("rapid_mlx.middleware.auth:verify_api_key", "request, credentials"),
    )

    def __init__(self, app: ASGIApp, router: Router) -> None:
        self._app, self._router = app, router
        # Keep the status page, which polls every two seconds, out of the access log.
        logging.getLogger("uvicorn.access").addFilter(
            lambda record: "GET /qmlx/" not in record.getMessage()
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_handled = scope.get("method") == "GET" and is_plugin_route(scope["path"])
        app = await self._handle_request(Request(scope)) if is_handled else self._app
        await app(scope, receive, send)

    async def _handle_request(self, request: Request) -> Response:
        path, peer = request.scope["path"], request.client.host if request.client else None
        try:
            if requires_api_key(path):
                await verify_api_key(request, await security(request))
        except HTTPException as error:
            return Response(error.detail, HTTPStatus.UNAUTHORIZED, media_type="text/plain")
        response = self._router.handle_request(path, request.headers, peer)
        return Response(response.body, response.status, response.headers)
