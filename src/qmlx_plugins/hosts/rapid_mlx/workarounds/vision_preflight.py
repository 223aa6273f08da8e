"""Limits how long the vision lane delays the headers of a streaming response."""

import asyncio
from contextlib import aclosing
from typing import Any

from qmlx_plugins.chat import stream_events
from qmlx_plugins.hosts.patching.patch_points import HostCall, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround
from qmlx_plugins.hosts.rapid_mlx.workarounds.stream_events import Events


class PreflightTimeout:
    @patches("rapid_mlx.routes.chat:_preflight_mllm_chat_stream", "stream, raw_request, ...")
    async def _limit_preflight(self, preflight: HostCall, _: Any) -> Any:
        """Time out the wait for a first token, during which the host can still return 400."""
        task = asyncio.ensure_future(preflight())
        try:
            await asyncio.wait([task], timeout=stream_events.KEEPALIVE_SECONDS)
        except asyncio.CancelledError:
            task.cancel()
            raise
        return task.result() if task.done() else _resume_preflight(task)


async def _resume_preflight(task: "asyncio.Future[Events | None]") -> Events:
    """Yield the stream that `task` returns. It returns None if the client has disconnected."""
    if events := await task:
        async with aclosing(events):
            async for event in events:
                yield event


WORKAROUND = Workaround(
    host="rapid-mlx",
    affected_versions=("0.16",),
    defect="The vision lane sends no headers during a prefill, so a client can time out.",
    patch_classes=(PreflightTimeout,),
)
