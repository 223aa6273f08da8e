"""Runs the user's regular expressions with a timeout, because they can backtrack exponentially."""

import functools
import time

import regex

from qmlx_plugins.support import problems

TIMEOUT_SECONDS = 0.5  # of CPU time, for one pattern over one request


class PatternSetting:
    """The patterns of one config key. One that times out is disabled until the settings change.

    Thread-safe: `enabled_patterns` is replaced, never mutated.
    """

    def __init__(self, key: str, patterns: list[str]) -> None:
        self.enabled_patterns = {pattern: regex.compile(pattern) for pattern in patterns}
        self._key = key
        problems.clear_problem(key)

    def create_matcher(self) -> "LineMatcher | None":
        return LineMatcher(self) if self.enabled_patterns else None

    def disable_pattern(self, pattern: str) -> None:
        self.enabled_patterns = {
            text: compiled for text, compiled in self.enabled_patterns.items() if text != pattern
        }
        problems.report_problem(
            self._key,
            f"the {self._key} pattern {pattern!r} took over {TIMEOUT_SECONDS} s on one prompt, "
            "and is disabled. Simplify it: a nested quantifier, as in (a+)+, is the usual cause.",
            until=problems.after_release(self),
            private=repr(pattern),
        )


class LineMatcher:
    """Matches the lines of one request. Results are cached, so a timeout cannot change them."""

    def __init__(self, setting: PatternSetting) -> None:
        self._setting = setting
        self._compiled = setting.enabled_patterns
        self._remaining_seconds = dict.fromkeys(self._compiled, TIMEOUT_SECONDS)
        self.find_pattern = functools.cache(self._find_pattern)

    def _find_pattern(self, line: str) -> str | None:
        return next(
            (pattern for pattern in self._compiled if self._matches_line(pattern, line)), None
        )

    def _matches_line(self, pattern: str, line: str) -> bool:
        timeout = self._remaining_seconds[pattern]
        if timeout <= 0:
            return False
        started_at = time.thread_time()
        match = None
        try:
            match = self._compiled[pattern].search(line, timeout=timeout)
            self._remaining_seconds[pattern] -= time.thread_time() - started_at
        except TimeoutError:
            self._remaining_seconds[pattern] = 0
        if self._remaining_seconds[pattern] <= 0:
            self._setting.disable_pattern(pattern)
        return bool(match)
