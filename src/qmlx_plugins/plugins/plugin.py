"""Runs one plugin's code so that it can neither fail nor stall a request, and records errors."""

import functools
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from qmlx_plugins.support import problems
from qmlx_plugins.support.defaults import HOOK_TIMEOUT_SECONDS
from qmlx_plugins.support.errors import PluginError, log
from qmlx_plugins.support.text import escape_unprintable
from qmlx_plugins.support.worker_pool import WorkerPool, WorkerTimeoutError

MAX_TRACEBACKS = 3  # a plugin's later errors are logged without one
MAX_TIMEOUTS = 3  # after this many timeouts, a plugin is suspended until it is reloaded
LOAD_TIMEOUT_FACTOR = 10  # an import may take this many times as long as a hook
# A failure in one of these steps lasts until the same step succeeds.
LOADING_STEP, CONFIG_STEP = "loading", "qmlx_config_changed"


@dataclass
class Plugin:
    """A plugin's code and error state. Both survive a config reload."""

    name: str
    origin: Literal["built-in", "entry point", "drop-in"]
    code: object = None
    source: bytes | None = None  # of a drop-in, when it was last loaded
    hooks: list[str] = field(default_factory=list)
    error_count: int = 0
    last_error: str = ""
    time_limit: float = HOOK_TIMEOUT_SECONDS
    _timed_out_calls: list[Future[Any]] = field(default_factory=list)
    _failed_steps: frozenset[str] = frozenset()
    _is_recovered: problems.ClearCondition | None = None  # from the latest failure of another hook
    _workers: WorkerPool = field(default_factory=lambda: WorkerPool("qmlx-plugin"))

    @property
    def is_suspended(self) -> bool:
        return len(self._timed_out_calls) >= MAX_TIMEOUTS or not all(
            call.done() for call in self._timed_out_calls
        )

    @property
    def is_failing(self) -> bool:
        """Whether an error is recent or still has an effect. `error_count` includes old ones."""
        has_recent_error = self._is_recovered is not None and not self._is_recovered()
        return self.is_suspended or bool(self._failed_steps) or has_recent_error

    def build_report(self) -> dict[str, Any]:
        """Return the plugin's state. The keys are in the public JSON of `status` and `hooks`."""
        return {
            "name": self.name,
            "origin": self.origin,
            "hooks": self.hooks,
            "errors": self.error_count,
            "last_error": self.last_error,
            "set_aside": self.is_suspended,
            "is_failing": self.is_failing,
        }

    def load_code(self, build: Callable[[], object], time_limit: float) -> None:
        """Use the code that `build` returns. If that fails, the last working version stays."""
        with self.record_exceptions(LOADING_STEP):
            is_trusted = self.origin == "built-in"
            code = (
                build()
                if is_trusted
                else self._workers.call_with_timeout(build, LOAD_TIMEOUT_FACTOR * time_limit)
            )
            self.code, self.error_count, self.last_error, self._timed_out_calls = code, 0, "", []
            self._failed_steps, self._is_recovered = frozenset(), None

    def call_hook(self, hook: str, function: Callable[..., object], *args: object) -> object:
        if hook == CONFIG_STEP and not self.is_suspended:
            self._failed_steps -= {hook}
        with self.record_exceptions(hook):
            if self.origin == "built-in":
                return function(*args)
            if not self.is_suspended:
                from qmlx_plugins.plugins import guard  # deferred, so the linter starts faster

                return guard.call_hook(
                    hook, functools.partial(self._call_with_timeout, function), *args
                )
        return None

    @contextmanager
    def record_exceptions(self, step: str) -> Iterator[None]:
        """Log and count any exception as a failure of `step`, instead of raising it."""
        try:
            yield
        except BaseException as error:
            is_main_thread = threading.current_thread() is threading.main_thread()
            if is_main_thread and isinstance(error, KeyboardInterrupt):
                raise  # the user's Ctrl-C
            self._record_error(step, error)

    def _call_with_timeout(self, function: Callable[..., object], *args: object) -> object:
        try:
            return self._workers.call_with_timeout(lambda: function(*args), self.time_limit)
        except WorkerTimeoutError as timeout_error:
            if not self.is_suspended:  # concurrent timeouts count once
                self._timed_out_calls.append(timeout_error.future)
            until = (
                "it returns" if len(self._timed_out_calls) < MAX_TIMEOUTS else "it is loaded again"
            )
            raise PluginError(
                f"{timeout_error} (hooks.time_limit); suspended until {until}"
            ) from None

    def _record_error(self, step: str, error: BaseException) -> None:
        self.error_count += 1
        if step in (LOADING_STEP, CONFIG_STEP):
            self._failed_steps |= {step}
        else:
            self._is_recovered = problems.after_recovery()
        self.last_error = f"{step}: {_format_error(error)}"
        has_traceback = self.error_count <= MAX_TRACEBACKS and not isinstance(
            error, PluginError | WorkerTimeoutError
        )
        trace = "".join(traceback.format_tb(error.__traceback__)) if has_traceback else ""
        log.error(
            f"plugin {escape_unprintable(self.name)} failed in {self.last_error}\n{trace}".rstrip()
        )


def _format_error(error: BaseException) -> str:
    """Return one line without control characters, since it may contain a client's text."""
    if isinstance(error, PluginError | WorkerTimeoutError):
        text = str(error)
    elif isinstance(error, SyntaxError):
        text = f"SyntaxError: {error}"
    else:
        text = "".join(traceback.format_exception_only(error))
    return escape_unprintable(text.strip()[:500])
