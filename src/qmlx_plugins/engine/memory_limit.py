"""Computes the size limit of the memory tier, in bytes."""

import psutil

CACHE_FRACTION = 0.6  # of the memory left after the weights; the rest is for activations
RESERVED_FRACTION = 0.1  # of the machine's memory; left to other apps before the rest is halved
MARGIN_BYTES = 512 << 20  # above the active conversation, for side requests and predictions


def compute_configured_limit(
    *, host_limit: int | None, server_limit: int | None, model_count: int, has_model: bool
) -> int | None:
    """Return one engine's limit from the explicit settings, or None if neither is set.

    The `model_count` loaded models share `server_limit` equally. An engine without a model gets
    no share, unless no model is loaded at all, as during a switch between two models.
    """
    limits = [] if host_limit is None else [host_limit]
    if server_limit is not None:
        has_share = has_model or not model_count
        limits.append(server_limit // max(1, model_count) if has_share else 0)
    return min(limits, default=None)


def compute_default_limit(*, spare: int, held: int, live: int, headroom: int | None) -> int:
    """Return the limit to use when the user sets none.

    `spare` is the memory left after the weights, `held` the size of the memory
    tier, and `live` the active conversation's part of it. `headroom` is what the
    process may still allocate before the host evicts.
    """
    machine = psutil.virtual_memory()
    bounds = [
        spare * CACHE_FRACTION,
        (machine.available + held - machine.total * RESERVED_FRACTION) / 2,
    ]
    if headroom is not None:
        bounds.append(held + headroom)
    return max(int(min(bounds)), live + MARGIN_BYTES)
