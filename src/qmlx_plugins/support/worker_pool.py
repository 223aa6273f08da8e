"""Calls functions that may block, such as a plugin's hook or a disk read, with a timeout."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
IDLE_TIMEOUT_SECONDS = 600  # after which an idle thread exits


class WorkerTimeoutError(Exception):
    """The function is still running. `future` completes when it returns."""

    def __init__(self, timeout_seconds: float, future: Future[Any]) -> None:
        super().__init__(f"it did not return in {timeout_seconds:g} s")
        self.future = future


class WorkerPool:
    """Daemon threads, created on demand. Unlike an executor's, they never delay process exit."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle_threads = threading.Semaphore(0)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put(functools.partial(self._run_job, function, future))
        if not self._idle_threads.acquire(blocking=False):
            threading.Thread(target=self._run_worker, name=self._name, daemon=True).start()
        return future

    def call_with_timeout(self, function: Callable[[], T], timeout_seconds: float) -> T:
        """Return the result of `function`, or raise its exception or WorkerTimeoutError."""
        future = self.submit(function)
        try:
            future.exception(timeout_seconds)
        except TimeoutError:
            raise WorkerTimeoutError(timeout_seconds, future) from None
        return future.result()

    def _run_job(self, function: Callable[[], T], future: Future[T]) -> None:
        try:
            resolve_future = functools.partial(future.set_result, function())
        except BaseException as error:
            resolve_future = functools.partial(future.set_exception, error)
        self._idle_threads.release()  # first, so that the caller's next call finds this thread
        resolve_future()

    def _run_worker(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=IDLE_TIMEOUT_SECONDS)()
            except Empty:
                if self._idle_threads.acquire(blocking=False):
                    return
