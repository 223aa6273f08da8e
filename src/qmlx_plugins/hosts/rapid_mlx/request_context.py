"""Associates each request in one of Rapid-MLX's schedulers with its context."""

from dataclasses import dataclass
from typing import Any
from weakref import ref

from qmlx_plugins.engine.request_context import RequestContext
from qmlx_plugins.hosts.rapid_mlx.http_request_state import HttpRequestState
from qmlx_plugins.types import Request, Turn


@dataclass(eq=False, kw_only=True)
class GenerationContext(RequestContext):
    """One generation. An HTTP request can have several, for example to repair invalid JSON."""

    http: HttpRequestState
    host_request: ref[Any] | None = None  # weak, because the request's tokens refer to this context
    is_warm: bool = False  # more than half of the prompt was cached when it was queued
    bypass_cause: str = ""  # why the vision lane cannot use the store for this prompt

    def claim_turn(self) -> Turn:
        """Set and return `turn`. A generation after the first gets a placeholder turn."""
        turn = self.http.turn
        assert turn
        self.turn = turn if turn.tokens is None else Turn(turn.uid, Request())
        return self.turn


# The host copies a request into new objects on other threads, and only its id stays the same.
# The event loop modifies this dictionary, and the generation threads read it.
_contexts: dict[str, GenerationContext] = {}


def get_request_context(request_id: str) -> GenerationContext | None:
    """Return None for a request that has no turn, or whose HTTP response has ended."""
    return _contexts.get(request_id)


def register_context(request_id: str, context: GenerationContext) -> None:
    _contexts[request_id] = context


def unregister_contexts(request_state: HttpRequestState) -> None:
    for request_id, context in list(_contexts.items()):
        if context.http is request_state:
            del _contexts[request_id]
