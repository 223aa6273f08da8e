"""Times prefill attention with and without `force_fused`. It runs in the server's Python.

Its argument is an `AttentionShape` as a JSON list. It prints a JSON list of [key count, seconds
by default, seconds with `force_fused`]. The last is null where MLX has no fused kernel.
"""

import json
import sys
import timeit
from typing import Any

import mlx.core as mx

from qmlx_plugins.engine.model import AttentionShape
from qmlx_plugins.hosts.common.device import create_attention_inputs

QUERY_COUNT = 256  # the chunk that a nearly full Mac uses at long contexts
KEY_COUNTS = (8_192, 65_536)
REPEAT_COUNT = 3


def time_attention(inputs: list[Any], **options: bool) -> float | None:
    def run_attention() -> None:
        mx.eval(mx.fast.scaled_dot_product_attention(*inputs, scale=1.0, mask="causal", **options))

    try:
        return min(timeit.repeat(run_attention, number=1, repeat=REPEAT_COUNT))
    except (TypeError, ValueError):  # this MLX has no such option, or no kernel for the shape
        return None


def main() -> None:
    shape = AttentionShape(*json.loads(sys.argv[1]))
    rows = []
    for key_count in KEY_COUNTS:
        inputs = create_attention_inputs(shape, QUERY_COUNT, key_count)
        rows.append([key_count, time_attention(inputs), time_attention(inputs, force_fused=True)])
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
