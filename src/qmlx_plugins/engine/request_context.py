"""The state of one request, and the two lists that carry a reference to it through a host."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from qmlx_plugins.engine.prompt_layout import Rendering
from qmlx_plugins.engine.run import Run
from qmlx_plugins.store.layers import Caches
from qmlx_plugins.support.tokens import Tokens
from qmlx_plugins.types import Turn


@dataclass(eq=False)
class RequestContext:
    """What is known about one request. Each adapter subclasses it to add its host's state.

    The thread that receives the request sets `turn`, and the generation thread sets the rest.
    It is not an attribute of `Turn`, because hooks receive deep copies of a turn.
    """

    turn: Turn | None = None
    tokens: Tokens | None = None  # the cache key: the prompt, with a distinct id for each image
    rendering: Rendering | None = None  # None unless the prompt came from a chat template
    run: Run | None = None  # None while the request is queued, or if the host's cache serves it


Context = TypeVar("Context", bound=RequestContext)


class ContextTokens(list[int], Generic[Context]):
    """Token ids that identify their request to a patch point that receives only the list."""

    def __init__(self, tokens: Iterable[int], context: Context) -> None:
        super().__init__(tokens)
        self.context = context

    def __getitem__(self, index: Any) -> Any:
        """Keep the context in a full copy (`tokens[:]`). Any other slice is a plain list."""
        selection: Any = super().__getitem__(index)
        return ContextTokens(selection, self.context) if index == slice(None) else selection


class ContextCaches(Caches, Generic[Context]):
    """Cache layers that identify their request. `BatchDriver` drives `context.run` with them."""

    def __init__(self, caches: Iterable[Any], context: Context) -> None:
        super().__init__(caches)
        self.context = context
