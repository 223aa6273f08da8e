"""The interfaces through which the engine uses a loaded model and its distributed ranks."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from qmlx_plugins.store.layers import Caches
from qmlx_plugins.store.memory import Namespace
from qmlx_plugins.support.tokens import Tokens


class AttentionShape(NamedTuple):
    query_heads: int
    key_heads: int
    key_width: int
    value_width: int
    dtype: str


class MemoryProfile(NamedTuple):
    """A model's memory use on this device, in bytes of active memory."""

    token_bytes: int = 0  # KV for one token
    state_bytes: int = 0
    score_bytes: float = 0  # attention scores and masks, for each query and key of a chunk
    activation_bytes: int = 0  # for each token of a chunk
    allocation_ratio: int = 1  # for each byte of an array
    attention_shape: AttentionShape | None = None  # of the layer with the most query heads


class Model(Protocol):
    """A loaded model, as each host adapter presents it to the engine."""

    key: str
    name: str  # for display only; not part of any cache key
    namespaces: list[Namespace]  # ordered by position; empty if the cache must be left to the host
    available_bytes: int  # the memory left after the weights
    is_padding_sensitive: bool  # so prompts of unequal length must not be prefilled together
    chunk_tokens: int  # tokens in a prefill chunk
    uses_metal: bool
    memory_profile: MemoryProfile

    def create_caches(self) -> Caches: ...

    def prefill_chunk(self, caches: Caches, tokens: Tokens, embeddings: Any = None) -> None: ...

    def can_prefill(self, tokens: Tokens) -> bool:
        """Whether `prefill_range` has its inputs. Image tokens do not include the pixels."""

    def prefill_range(self, caches: Caches, tokens: Tokens, start: int, stop: int) -> None:
        """Prefill a chunk of a prompt. Its positions may depend on the images before it."""

    def end_prefill(self, caches: Caches) -> None:
        """Prepare `caches` for decoding, when only the prompt's last token remains."""

    def wire_memory(self) -> AbstractContextManager[None]: ...

    def release_memory(self) -> None: ...

    def get_free_bytes(self) -> int:
        """Return the device's memory limit minus its active memory."""

    def run_empty_kernel(self) -> None: ...


class Ranks:
    """The ranks of a single-process server. A distributed host overrides the methods.

    Each method is a collective operation: all ranks must call it in the same order.
    """

    size = 1
    rank = 0

    def all_gather(self, value: int) -> list[int]:
        return [value]

    def broadcast_value(self, value: Any) -> Any:
        """Return rank 0's `value`, which must be JSON-serializable."""
        return value
