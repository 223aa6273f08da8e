"""Measures the difference between two replies to the same prompt.

Equal text proves little, because a corrupted cache often produces the same tokens. So
log-probabilities are compared, up to the first token at which the replies diverge.
"""

from qmlx_plugins.check.reply import Reply

TOLERANCE = 0.001  # less than one step of a 16-bit logit


def measure_drift(reference: Reply, other: Reply) -> float:
    """Return the maximum log-probability difference, up to the first differing top token."""
    drifts = []
    for left, right in zip(reference.top_logprobs, other.top_logprobs, strict=False):
        if not (left and right):
            break
        drifts.append(
            max(_measure_token_drift(token, left, right) for token in left.keys() | right.keys())
        )
        if max(left, key=left.__getitem__) != max(right, key=right.__getitem__):
            break
    if not drifts:
        raise ValueError("the server returned no log-probabilities to compare")
    return max(drifts)


def _measure_token_drift(token: str, left: dict[str, float], right: dict[str, float]) -> float:
    """Return the drift of `token`.

    If a side omits it, use that side's minimum as an upper bound.
    """
    if token not in left:
        left, right = right, left
    return (
        abs(left[token] - right[token])
        if token in right
        else max(0.0, left[token] - min(right.values()))
    )
