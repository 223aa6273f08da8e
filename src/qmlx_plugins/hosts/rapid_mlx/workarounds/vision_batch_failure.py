"""Keeps a request that the vision lane rejects from failing the rest of its batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rapid_mlx.request import ClientRequestError

from qmlx_plugins.hosts.patching.workarounds import Workaround
from qmlx_plugins.hosts.rapid_mlx.vision.lane import VisionLane
from qmlx_plugins.hosts.rapid_mlx.workarounds.vision_input import IMAGE_ERROR_PREFIX


@contextmanager
def isolate_failure(lane: VisionLane | None, request: Any) -> Iterator[None]:
    """If preprocessing `request` raises, return the rest of its batch to the host's queue.

    The host then fails every running request. None has begun its prefill, so the others can wait.
    """
    try:
        yield
    except Exception as error:
        if lane:
            lane.requeue_all_except(request)
        if isinstance(error, ValueError | ClientRequestError) or not request.images:
            raise
        # For any other exception type, the host would fail its waiting requests too.
        raise ClientRequestError(f"{IMAGE_ERROR_PREFIX}: it cannot be decoded") from error


WORKAROUND = Workaround(
    host="rapid-mlx",
    affected_versions=("0.16",),
    defect="In the vision lane, an image that cannot be decoded fails the other requests too.",
)
