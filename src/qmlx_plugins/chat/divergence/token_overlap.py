"""Counts the tokens that are prefilled again. Unlike cost.py, it imports numpy."""

import numpy as np
from numpy.typing import NDArray

from qmlx_plugins.support.tokens import Tokens

NGRAM_LENGTH = 16  # consecutive tokens that identify equal text; fewer for short inputs
MAX_VALUE_TOKENS = 64  # a changed id or date at the start counts as retained up to this length
_HASH_WEIGHTS = np.random.default_rng(0).integers(2**62, size=NGRAM_LENGTH)


def count_retained_tokens(old: Tokens, new: Tokens) -> int:
    """Count the tokens of `old` that `new` also has, at any position."""
    if not (shorter_length := min(len(old), len(new))):
        return 0
    ngram_length = max(1, min(NGRAM_LENGTH, shorter_length // 8))
    old_hashes, new_hashes = (
        np.correlate(tokens, _HASH_WEIGHTS[:ngram_length]) for tokens in (old, new)
    )
    memberships = (
        _compute_membership(old_hashes, new_hashes),
        _compute_membership(new_hashes, old_hashes),
    )
    retained_count = min(
        int(np.count_nonzero(np.convolve(membership, np.ones(ngram_length, int))))
        for membership in memberships
    )
    first_matches = [int(membership.argmax()) for membership in memberships]
    return retained_count + (min(first_matches) if max(first_matches) <= MAX_VALUE_TOKENS else 0)


def _compute_membership(values: Tokens, others: Tokens) -> NDArray[np.bool_]:
    """Return `np.isin(values, others)`, several times faster."""
    sorted_others = np.sort(others)
    return np.equal(sorted_others.take(sorted_others.searchsorted(values), mode="clip"), values)
