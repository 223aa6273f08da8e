"""Current problems of the server, for the log and for `status`. For any thread.

Each problem has a condition that clears it, so that `status` never shows a cause that is gone.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from qmlx_plugins.support.errors import log
from qmlx_plugins.support.text import escape_unprintable

RECOVERY_TURN_COUNT = 5
REDACTED = "[hidden]"

# Returns whether the cause is gone. It runs on any thread, and must not block or take a lock.
ClearCondition = Callable[[], bool]


@dataclass(frozen=True)
class _Problem:
    text: str
    public_text: str
    conditions: frozenset[ClearCondition]


@dataclass(frozen=True)
class _TurnCountReached:
    turn_count: int

    def __call__(self) -> bool:
        return _finished_turn_count >= self.turn_count


_current: dict[str, _Problem] = {}  # keeps a resolved problem, so that a repeat is not logged
_finished_turn_count = 0
_lock = threading.Lock()


def after_recovery() -> ClearCondition:
    """For a single failure: true once `RECOVERY_TURN_COUNT` more turns have finished."""
    return _TurnCountReached(_finished_turn_count + RECOVERY_TURN_COUNT)


def after_release(owner: object) -> ClearCondition:
    """For a property of `owner`, such as a model: true once it has been garbage-collected."""
    reference = weakref.ref(owner)
    return lambda: reference() is None


def after_restart() -> ClearCondition:
    """For a cause that lasts as long as this process: never true."""
    return lambda: False


def record_finished_turn() -> None:
    global _finished_turn_count
    with _lock:
        _finished_turn_count += 1


def report_problem(key: str, text: str, *, until: ClearCondition, private: str = "") -> None:
    """Log `text` once, and show it until the `until` of every report of `key` is true.

    `text` names the cause and its resolution. `private` is the part of `text` that may quote a
    prompt, such as a pattern or an exception's message; only the server's owner is shown it.
    """
    public_text = text.replace(private, REDACTED) if private else text
    with _lock:
        previous = _current.get(key)
        pending = (
            [is_resolved for is_resolved in previous.conditions if not is_resolved()]
            if previous
            else []
        )
        _current[key] = _Problem(text, public_text, frozenset([*pending, until]))
    if previous is None or previous.text != text:
        log.warning("qmlx-plugins: %s", escape_unprintable(text))


def clear_problem(key: str) -> None:
    """Remove the problem `key` now, whatever its conditions."""
    with _lock:
        _current.pop(key, None)


def list_problems(*, is_owner: bool = True) -> list[str]:
    """The text of each unresolved problem; without its private part unless `is_owner`."""
    with _lock:
        reported = list(_current.values())
    return [
        problem.text if is_owner else problem.public_text
        for problem in reported
        if not all(is_resolved() for is_resolved in problem.conditions)
    ]
