"""Memoises recursive queries without exceeding Python's recursion limit."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
Query = tuple[Callable[..., tuple[Any, ...]], tuple[Hashable, ...]]

_MAX_DEPTH = 50


class _DepthLimitError(Exception):
    """Unwinds the stack. The pending queries are then retried, newest first."""


class Memo:
    """A cache of query results. A query that depends on itself receives an empty tuple."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        """The number of evaluations left. When it reaches 0, every new query returns `()`."""
        self._results: dict[Query, tuple[Any, ...]] = {}
        self._pending: list[Query] = []
        self._depth = 0

    def __call__(
        self, function: Callable[..., tuple[T, ...]], *arguments: Hashable
    ) -> tuple[T, ...]:
        query = function, arguments
        if query not in self._results:
            if self.budget <= 0:
                return ()
            self._pending.append(query)
            self._results[query] = ()
            if self._depth >= _MAX_DEPTH:
                raise _DepthLimitError
            if self._depth:
                self._evaluate_newest()
            while self._pending and not self._depth:
                with suppress(_DepthLimitError):
                    self._evaluate_newest()
        return self._results[query]

    def _evaluate_newest(self) -> None:
        function, arguments = query = self._pending[-1]
        self.budget -= 1
        self._depth += 1
        try:
            self._results[query] = function(*arguments)
            self._pending.pop()
        finally:
            self._depth -= 1
