"""Sends a reply's first token before the second one is evaluated."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import wrapt


class DeferredEvalProxy(wrapt.ObjectProxy):  # type: ignore[misc]
    """A proxy of `mlx.core` whose `async_eval` does nothing."""

    def async_eval(self, *_: Any) -> None:
        pass


@contextmanager
def defer_async_eval(module: Any, *, is_first: bool) -> Iterator[None]:
    """If `is_first`, disable `mx.async_eval` in `module`, to send a reply's first token sooner.

    A step starts to evaluate the next token before it returns one, which blocks for most of a
    forward pass. A reply's first step therefore only builds the graph for the second token, and
    the caller starts to evaluate it before the next step.
    """
    module.mx = DeferredEvalProxy(mx) if is_first else mx
    try:
        yield
    finally:
        module.mx = mx
