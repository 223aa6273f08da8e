"""Sizes prefill chunks from the device's free memory, and evicts checkpoints to free it."""

from collections.abc import Callable, Collection, Sequence

from qmlx_plugins.engine.model import Model
from qmlx_plugins.store.layers import GROWTH_DIVISOR
from qmlx_plugins.store.memory import Namespace
from qmlx_plugins.store.store import Hit, Store
from qmlx_plugins.support.tokens import Tokens

EVICT_IDLE_BELOW_TOKENS = 256  # a smaller chunk first evicts the checkpoints of idle conversations
EVICT_ACTIVE_BELOW_TOKENS = 128  # a smaller chunk first evicts any checkpoint
MIN_CHUNK_TOKENS = 32
RESERVE_DIVISOR = 16  # 1/16 of the capacity covers a reallocated layer and pending writes
MIN_COPY_BYTES = 16 << 20  # of KV in one batch of writes
STATES_PER_RUN = 3  # the input and output of a forward pass, and one checkpoint


def describe_overflow(prompt_tokens: int, max_prompt_tokens: int) -> str:
    """The error for a prompt that cannot fit. Agents compact when they read its first words."""
    return (
        f"This model's maximum context length is {max_prompt_tokens} tokens in this machine's "
        f"memory, but the prompt has {prompt_tokens} tokens. Compact the conversation, which is "
        "still cached, or give the GPU more memory with `sudo sysctl iogpu.wired_limit_mb=N` and "
        "restart the server."
    )


class MemoryPlanner:
    """Owned by the generation thread. Any thread may read `max_prompt_tokens`."""

    def __init__(self, store: Store, model: Model) -> None:
        self._store, self._model, self._profile = store, model, model.memory_profile
        self.measure_capacity()

    def measure_capacity(self) -> None:
        """Measure the memory for caches and activations. No run may be active."""
        profile = self._profile
        total_bytes = self._model.get_free_bytes() + self._scale_bytes(self._store.memory.nbytes)
        self._reserve_bytes = max(0, total_bytes) // RESERVE_DIVISOR
        self._capacity_bytes = total_bytes - self._reserve_bytes
        if writer := self._store.writer:  # its copies of the KV must fit in the reserve
            copy_bytes = max(MIN_COPY_BYTES, self._reserve_bytes // 2)
            writer.copy_limit = copy_bytes // profile.allocation_ratio
        fixed_bytes = self._count_run_bytes(0)
        token_bytes = (self._count_run_bytes(GROWTH_DIVISOR) - fixed_bytes) / GROWTH_DIVISOR
        # None: the cache does not grow with the prompt.
        self.max_prompt_tokens = (
            max(0, int((self._capacity_bytes - fixed_bytes) / token_bytes))
            if profile.token_bytes
            else None
        )

    def can_hold(self, token_counts: Sequence[int]) -> bool:
        """Whether separate caches of these lengths fit in memory together."""
        return sum(map(self._count_run_bytes, token_counts)) <= self._capacity_bytes

    def can_batch(self, token_counts: Sequence[int]) -> bool:
        """Whether caches of these lengths fit in memory as one padded batch."""
        return self._count_batch_bytes(token_counts) <= self._capacity_bytes

    def can_restore_any(self, token_count: int) -> bool:
        """Whether any restore of `token_count` tokens fits, so that none needs a plan."""
        return self._count_run_bytes(token_count) <= self._get_headroom()

    def can_restore(self, hit: Hit) -> bool:
        """Whether resuming from `hit` fits without any eviction."""
        return self._count_restore_bytes(hit) <= self._get_headroom()

    def can_predict(self, hit: Hit, token_count: int) -> bool:
        """Whether prefilling from `hit` to `token_count` fits beside the active conversation."""
        memory = self._store.memory
        evictable_bytes = self._scale_bytes(memory.nbytes - memory.active_bytes)
        resident_bytes = hit.position * self._profile.token_bytes
        needed_bytes = self._count_run_bytes(token_count) - resident_bytes
        needed_bytes += self._count_restore_bytes(hit)
        return needed_bytes <= self._get_headroom() + evictable_bytes

    def plan_chunk(
        self, context_tokens: int, max_tokens: int, *, row_count: int, evicts_active: bool
    ) -> int:
        """Return the largest chunk, up to `max_tokens`, that fits at `context_tokens`."""
        profile = self._profile
        token_bytes = row_count * self._count_chunk_token_bytes(context_tokens)
        growth_bytes = context_tokens * profile.token_bytes // GROWTH_DIVISOR
        fixed_bytes = row_count * (growth_bytes + profile.state_bytes)

        def count_fitting_tokens() -> int:
            return (self._get_headroom() - fixed_bytes) // token_bytes

        idle_threshold = min(max_tokens, EVICT_IDLE_BELOW_TOKENS)
        self._evict_until(lambda: count_fitting_tokens() >= idle_threshold, protect_active=True)
        if evicts_active:
            active_threshold = min(max_tokens, EVICT_ACTIVE_BELOW_TOKENS)
            self._evict_until(
                lambda: count_fitting_tokens() >= active_threshold, protect_active=False
            )
        fitting_tokens = count_fitting_tokens() // MIN_CHUNK_TOKENS * MIN_CHUNK_TOKENS
        return min(max_tokens, max(MIN_CHUNK_TOKENS, fitting_tokens))

    def evict_for_restore(self, request: object, token_count: int, *, evicts_active: bool) -> None:
        """Evict until the hit of `request`, a key of `Store.reservations`, can be restored."""
        if self.can_restore_any(token_count):
            return
        namespace, tokens = self._store.reservations[request]

        def can_restore() -> bool:
            return self.can_restore(self._store.find_hit(namespace, tokens, token_count))

        self._evict_until(can_restore, protect_active=True)
        if evicts_active:
            self._evict_until(can_restore, protect_active=False, requests=[request])

    def evict_for_prompt(
        self, namespace: Namespace, tokens: Tokens, token_count: int, *, evicts_active: bool
    ) -> None:
        """Call `evict_for_restore` for `tokens`, which are reserved only during this call."""
        self._store.reservations[self] = namespace, tokens
        try:
            self.evict_for_restore(self, token_count, evicts_active=evicts_active)
        finally:
            del self._store.reservations[self]

    def evict_for_batch(self, token_counts: Sequence[int]) -> None:
        """Evict until resident caches of these lengths can be merged into one batch."""
        resident_bytes = sum(token_counts) * self._profile.token_bytes
        needed_bytes = self._count_batch_bytes(token_counts) - resident_bytes
        for protect_active in (True, False):
            self._evict_until(
                lambda: needed_bytes <= self._get_headroom(), protect_active=protect_active
            )

    def _evict_until(
        self,
        has_room: Callable[[], bool],
        *,
        protect_active: bool,
        requests: Collection[object] = (),
    ) -> None:
        """Without `protect_active`, only the hits of `requests` stay in memory."""
        store = self._store
        while not has_room():
            protected_requests = None if protect_active else requests
            if not (
                store.drain_writes()
                or store.evict_one(
                    protect_active=protect_active, protected_requests=protected_requests
                )
            ):
                return
            self._model.release_memory()

    def _get_headroom(self) -> int:
        return self._model.get_free_bytes() - self._reserve_bytes

    def _count_chunk_token_bytes(self, context_tokens: int) -> int:
        """The peak bytes that each token of a chunk takes at this context length."""
        profile = self._profile
        score_bytes = int(context_tokens * profile.score_bytes)
        return max(1, profile.token_bytes + profile.activation_bytes + score_bytes)

    def _count_run_bytes(self, token_count: int) -> int:
        """The peak bytes of a run of `token_count` tokens that uses the smallest chunks."""
        profile = self._profile
        kv_bytes = token_count * profile.token_bytes * (GROWTH_DIVISOR + 1) // GROWTH_DIVISOR
        chunk_bytes = MIN_CHUNK_TOKENS * self._count_chunk_token_bytes(token_count)
        return kv_bytes + chunk_bytes + STATES_PER_RUN * profile.state_bytes

    def _count_batch_bytes(self, token_counts: Sequence[int]) -> int:
        """A batch pads every row to the longest, and is copied when a row joins or leaves."""
        return 2 * len(token_counts) * self._count_run_bytes(max(token_counts))

    def _count_restore_bytes(self, hit: Hit) -> int:
        copied_tokens = hit.count_copied_tokens()
        return copied_tokens * self._profile.token_bytes + self._profile.state_bytes

    def _scale_bytes(self, array_bytes: int) -> int:
        return int(array_bytes * self._profile.allocation_ratio)
