"""The state of one request on mlx-lm, and how the adapter finds it from the host's objects."""

from dataclasses import dataclass, field
from queue import Queue
from typing import Any, NamedTuple

from mlx_lm import server

from qmlx_plugins.engine.request_context import RequestContext
from qmlx_plugins.engine.run import Run
from qmlx_plugins.hosts.common.template_overrides import TemplateOverrides
from qmlx_plugins.hosts.mlx_lm.client_connection import ClientConnection
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.types import Request, Turn


class PrefixWait(NamedTuple):
    """A request waits until `leader` has prefilled their common prefix up to `position`."""

    leader: Run
    position: int

    @property
    def is_ready(self) -> bool:
        return self.leader.has_ended or self.leader.position >= self.position


@dataclass(eq=False)
class MlxLmRequestContext(RequestContext):
    """Shared by the request's HTTP thread and the generation thread."""

    turn: Turn = field()  # `field()` removes the default that the base class has

    # Set by the HTTP thread.
    overrides: TemplateOverrides = field(default_factory=TemplateOverrides)
    connection: ClientConnection | None = None  # None on every rank except 0
    generation_context: Any = None  # the host's `GenerationContext`, while it generates
    # The kind ("normal", "reasoning" or None) and text of each chunk that the host has generated.
    reply_chunks: list[tuple[str | None, str]] = field(default_factory=list)
    has_responded: bool = False

    # Set by the generation thread.
    reply_queue: "Queue[Any] | None" = None  # the host's, which the HTTP thread reads
    prompt: list[int] = field(default_factory=list)  # the token ids that the model receives
    tokenize_result: Any = None  # the result or exception of an early call of `_tokenize`
    prefix_wait: PrefixWait | None = None
    detects_disconnect: bool = False

    def is_disconnected(self) -> bool:
        """Return whether the client has gone. If so, stop the host, which does not detect it."""
        generation = self.generation_context
        if not (generation and self.reply_queue and self.connection):
            return self.turn.outcome is not None
        should_poll = self.detects_disconnect and not generation._should_stop
        if should_poll and self.connection.is_disconnected():
            generation.stop()
            self.reply_queue.put(ConnectionAbortedError("the client disconnected"))
        return bool(generation._should_stop)

    def record_partial_reply(self) -> None:
        """Copy the text generated so far to the turn, unless the client has had a response."""
        generation, chunks, turn = self.generation_context, list(self.reply_chunks), self.turn
        if self.has_responded or not (chunks and generation):
            return
        with log_exceptions("reading an unfinished reply"):
            # Since mlx-lm 0.32, the HTTP handler separates reasoning from text.
            if hasattr(generation, "text_sm"):
                state = generation.text_sm.make_state(generation.initial_state)
                _, chunks = server.TextStateMachine.split(
                    state, "".join(text for _, text in chunks)
                )
            turn.reply_text = "".join(text for kind, text in chunks if kind == "normal")
            turn.reply_reasoning = "".join(text for kind, text in chunks if kind == "reasoning")

    def __reduce__(self) -> tuple[Any, ...]:
        """The host pickles each request for the other ranks. They need only what is rendered."""
        request = self.turn.request
        turn = Turn(0, Request(request.messages, request.tools, pin=request.pin))
        return MlxLmRequestContext, (turn,), {"overrides": self.overrides}


def attach_request_context(request: Any, context: MlxLmRequestContext) -> None:
    request.qmlx_context = context


def get_request_context(request: Any) -> MlxLmRequestContext:
    """Return the context that is attached to `request`, one of the host's `CompletionRequest`s."""
    context: MlxLmRequestContext = request.qmlx_context
    return context
