"""Restores the longest checkpoint that is intact on every rank."""

from qmlx_plugins.engine.model import Model, Ranks
from qmlx_plugins.store.layers import Caches
from qmlx_plugins.store.lease import Lease
from qmlx_plugins.store.reader import ReadError
from qmlx_plugins.store.store import Hit, Store
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.support.tokens import Tokens


def find_best_hit(store: Store, model: Model, tokens: Tokens, limit: int) -> Hit:
    """Return the longest hit of at most `limit` tokens among the namespaces of `model`."""
    hits = [store.find_hit(namespace, tokens, limit) for namespace in model.namespaces]
    return max(hits, key=lambda hit: (hit.position, hit.stored_tokens))


def restore_checkpoint(
    store: Store, model: Model, ranks: Ranks, tokens: Tokens, limit: int
) -> tuple[Lease, Caches, int]:
    """Restore at most `limit` of `tokens`. All ranks must call this in the same order.

    Return the lease, its caches (empty on a miss), and the length of the longest common prefix
    with any stored prompt.
    """
    stored_tokens = 0
    while limit > 0:
        hit = restored = None
        with log_exceptions("looking up a prompt"):
            hit = find_best_hit(store, model, tokens, limit)
            stored_tokens = max(stored_tokens, hit.stored_tokens)
        positions = ranks.all_gather(hit.position if hit else 0)
        limit = min(positions)
        if hit is None or not limit or limit != max(positions):
            continue
        retry_limit = limit - 1
        with log_exceptions("restoring a checkpoint"):
            try:
                restored = store.acquire_lease(hit, tokens)
            except ReadError:
                retry_limit = limit  # the corrupt file is gone; memory may hold this position
        retry_limits = ranks.all_gather(-1 if restored else retry_limit)  # -1 reports success
        if restored and max(retry_limits) < 0:
            return *restored, stored_tokens
        if restored:
            restored[0].close()
        limit = min(limit for limit in retry_limits if limit >= 0)
    caches = model.create_caches()
    return store.create_empty_lease(model.namespaces[0], caches), caches, stored_tokens
