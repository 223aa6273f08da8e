"""Measurements that only a Mac can make: GPU residency, and the fused attention kernel."""

import json
import time

from qmlx_plugins.check.conversation import wait_for_status
from qmlx_plugins.check.process import ServerError, ServerProcess
from qmlx_plugins.check.reply import Json
from qmlx_plugins.check.servers import ServerFactory

IDLE_SECONDS = 5.0
SAMPLE_COUNT = 2


def measure_keep_alive(servers: ServerFactory, server: ServerProcess, body: Json) -> str:
    """Time the cached request `body` after `IDLE_SECONDS`, with and without the keep-alive."""

    def time_first_token(is_enabled: bool) -> float:
        servers.rewrite_config(f"scheduler.keep_gpu_awake = {json.dumps(is_enabled)}")
        wait_for_status(
            server,
            lambda status: (
                status["config"]["settings"]["scheduler"]["keep_gpu_awake"] == is_enabled
            ),
        )
        server.stream_reply(body)
        samples = []
        for _ in range(SAMPLE_COUNT):
            time.sleep(IDLE_SECONDS)
            samples.append(server.stream_reply(body).ttft)
        return min(samples)

    without_seconds, with_seconds = time_first_token(False), time_first_token(True)
    return (
        f"first token after {IDLE_SECONDS:g} s of idleness: {with_seconds:.2f} s with "
        f"scheduler.keep_gpu_awake, {without_seconds:.2f} s without"
    )


def measure_fused_attention(servers: ServerFactory, shape: list[int | str]) -> list[str]:
    """Time one attention layer of this `AttentionShape`. No server may be running."""
    try:
        output = servers.run_python("-m", "qmlx_plugins.check.attention_timing", json.dumps(shape))
    except ServerError as error:
        return [f"attention was not timed: {error}"]
    return [
        f"attention at {key_count:,} tokens of context: {_format_seconds(default_seconds)} by "
        f"default, {_format_seconds(fused_seconds)} with force_fused"
        for key_count, default_seconds, fused_seconds in json.loads(output)
    ]


def _format_seconds(seconds: float | None) -> str:
    return "no kernel" if seconds is None else f"{1000 * seconds:.1f} ms"
