"""User-facing exceptions, and the logging of exceptions that must not reach the host."""

import difflib
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger("qmlx_plugins")

_DEVICE_ERROR = re.compile(r"command buffer", re.IGNORECASE)
_thread_state = threading.local()


class ConfigError(Exception):
    """A config that cannot be used. The message names the file and the cause."""


class InputError(Exception):
    """Input that cannot be read. The message names the cause."""


class PluginError(Exception):
    """A plugin is invalid, or its hook returned an invalid result or made an invalid edit."""


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a clause for an error message that suggests the known name closest to `name`."""
    known_names = sorted(known_names)
    if matches := difflib.get_close_matches(name.lower(), known_names, n=1):
        return f"did you mean {matches[0]!r}?"
    return (
        f"choose from {', '.join(known_names)}" if known_names else "there are none to choose from"
    )


def is_device_error(error: BaseException) -> bool:
    """Whether a GPU command failed, so that its outputs count as evaluated but hold garbage."""
    return isinstance(error, RuntimeError) and bool(_DEVICE_ERROR.search(str(error)))


def set_device_error_handler(handler: Callable[[BaseException], None] | None) -> None:
    """Set the function that `report_error` calls for a device error on this thread."""
    _thread_state.handler = handler


def report_error(error: BaseException) -> None:
    """Call wherever an error is caught on the generation thread. Metal raises each only once."""
    if is_device_error(error) and (handler := getattr(_thread_state, "handler", None)):
        handler(error)


@contextmanager
def log_exceptions(activity: str) -> Iterator[None]:
    """Log an exception instead of raising it, which would end the host's generation thread."""
    try:
        yield
    except Exception as error:
        report_error(error)
        log.exception("qmlx-plugins failed while %s; the request goes on", activity)
