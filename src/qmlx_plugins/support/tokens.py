"""Token sequences as NumPy arrays, so that comparing them needs no Python loop over tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]


def to_token_array(tokens: Sequence[int] | Tokens) -> Tokens:
    return np.asarray(tokens, dtype=np.int64)


def count_common_prefix(first: NDArray[np.generic], second: NDArray[np.generic]) -> int:
    """Return the length of the common prefix."""
    length, start, block_size = min(len(first), len(second)), 0, 2048
    while start < length:  # in growing blocks, so that an early difference is cheap
        end = min(length, start + block_size)
        differs = first[start:end] != second[start:end]
        index = int(differs.argmax())
        if differs[index]:
            return start + index
        start, block_size = end, block_size * 8
    return length


def has_prefix(tokens: Tokens, prefix: Tokens) -> bool:
    return len(prefix) <= len(tokens) and count_common_prefix(tokens, prefix) == len(prefix)


def align_to_image_start(tokens: Tokens, position: int) -> int:
    """Return `position`, or the start of the image that it would split. Image ids are negative."""
    if 0 < position < len(tokens) and tokens[position] < 0 and tokens[position - 1] < 0:
        text_positions = np.flatnonzero(tokens[:position] >= 0)
        return int(text_positions[-1]) + 1 if len(text_positions) else 0
    return position


def is_on_path(tokens: Tokens, prompts: Sequence[Tokens]) -> bool:
    """Whether `tokens` is a prefix or an extension of one of `prompts`."""
    return any(
        count_common_prefix(tokens, prompt) == min(len(tokens), len(prompt)) for prompt in prompts
    )
