"""Collective operations between the ranks of a distributed model."""

import secrets
from typing import Any

import mlx.core as mx
import orjson

from qmlx_plugins.engine.model import Ranks


class DistributedRanks(Ranks):
    def __init__(self, group: Any) -> None:
        self.size, self.rank = group.size(), group.rank()

    def all_gather(self, value: int) -> list[int]:
        contribution = mx.array([value * (rank == self.rank) for rank in range(self.size)])
        return list(mx.distributed.all_sum(contribution).tolist())

    def broadcast_value(self, value: Any) -> Any:
        data = orjson.dumps(value, default=list) if self.rank == 0 else b""
        size = self.all_gather(len(data))[0]
        contribution = mx.array(list(data.ljust(size, b"\0")), mx.uint8)
        return orjson.loads(bytes(mx.distributed.all_sum(contribution).tolist()))


def reset_random_seed(ranks: Ranks) -> None:
    """Give all ranks one new seed. An error in a compiled sampler breaks MLX's random state."""
    mx.random.seed(ranks.broadcast_value(secrets.randbits(63)))


def detect_ranks() -> Ranks:
    group = mx.distributed.init()
    return DistributedRanks(group) if group.size() > 1 else Ranks()
