"""The agent conversation of `check`, which is generated on one server and replayed on another."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from qmlx_plugins.check.process import ServerProcess
from qmlx_plugins.check.reply import Json, Reply
from qmlx_plugins.check.script import generate_filler

Progress = Callable[[str], None]

FIRST, TOOL, QUESTION, RESTART = "first turn", "tool result", "next question", "after a restart"
_PAUSE_SECONDS = 1.0
_TIMEOUT_SECONDS = 60
_CALL_ID = "call00001"  # Some templates require exactly nine characters.


@dataclass(frozen=True)
class Step:
    """One request, sent twice: mlx-lm gives no log-probabilities in a stream."""

    name: str
    timed_reply: Reply
    scored_reply: Reply


def run_conversation(server: ServerProcess, tokens: int, progress: Progress) -> list[Step]:
    """Generate the conversation on `server`, with a system prompt of about `tokens` tokens."""
    random = Random(0)
    history: list[Json] = [
        {
            "role": "system",
            "content": f"You review code. Project notes:\n{generate_filler(random, tokens)}",
        },
        {"role": "user", "content": "Read src/app.py and tell me what it does."},
    ]
    steps = [_run_step(server, FIRST, server.build_body(history), progress)]
    for name, text in (
        (TOOL, generate_filler(random, tokens // 4)),
        (QUESTION, "Does the parser handle empty lines?"),
        (RESTART, "What would you change first?"),
    ):
        history += _build_continuation(steps[-1].timed_reply, text, as_tool=name == TOOL)
        steps.append(_run_step(server, name, server.build_body(history, final=True), progress))
    return steps


def replay_conversation(server: ServerProcess, steps: list[Step], progress: Progress) -> list[Step]:
    """Send the requests of `steps` to `server` unchanged, regardless of its replies."""
    return [_run_step(server, step.name, step.timed_reply.body, progress) for step in steps]


def request_logprobs(server: ServerProcess, body: Json) -> Reply:
    """Request the full reply again, so that the server's cache ends where the stream left it."""
    return server.request_logprobs(body, max_tokens=body["max_tokens"])


def wait_for_status(server: ServerProcess, condition: Callable[[Json], object]) -> None:
    """Poll until the status satisfies `condition`. Return without an error on timeout."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (status := server.get_status()) and not condition(status) and time.monotonic() < deadline:
        time.sleep(0.1)


def _run_step(server: ServerProcess, name: str, body: Json, progress: Progress) -> Step:
    if name == RESTART:
        progress("restarting")
        server.restart()
    elif name == QUESTION:
        time.sleep(_PAUSE_SECONDS)  # simulates the user's reading time, in which idle prefill runs
        wait_for_status(server, lambda status: not status["idle"] or status["idle"]["paused"])
    progress(name)
    return Step(name, server.stream_reply(body), request_logprobs(server, body))


def _build_continuation(reply: Reply, text: str, *, as_tool: bool) -> list[Json]:
    """Return `reply`, then `text` as a tool result (if `as_tool` and called) or user message."""
    message = reply.message()
    calls = message.pop("tool_calls", None)
    if not (calls and as_tool):
        return [message, {"role": "user", "content": text}]
    message["tool_calls"] = [calls[0] | {"id": _CALL_ID}]
    return [message, {"role": "tool", "tool_call_id": _CALL_ID, "content": text}]
