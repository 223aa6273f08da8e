"""How a run ends, and what an error leaves valid in its cache."""

from enum import Enum, auto

from qmlx_plugins.support.errors import is_device_error


class RunOutcome(Enum):
    COMPLETED = auto()
    INTERRUPTED = auto()  # the cache holds exactly the run's tokens so far
    STATE_INVALID = auto()  # the KV and the earlier checkpoints are valid
    KV_INVALID = auto()  # only the checkpoints on disk are valid


def classify_error(error: BaseException) -> RunOutcome:
    """Return the outcome of a run whose forward pass raised `error`."""
    return RunOutcome.KV_INVALID if is_device_error(error) else RunOutcome.STATE_INVALID
