"""Loads the settings file, and applies rule selection and suppression comments."""

import re
import tomllib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qmlx_plugins.chat.rules import Rule
from qmlx_plugins.lint.findings import Finding
from qmlx_plugins.lint.source_text import Source
from qmlx_plugins.support.errors import InputError

_KEYS = ("select", "ignore", "exclude", "per-file-ignores")
_COMMENT = re.compile(r"(\{#|#|//|/\*)-?\s*qmlx-lint:\s*ignore(-file)?(?:\[([\w, -]*)\])?")

PathMatcher = Callable[[Path], bool]


@dataclass
class Settings:
    select: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    excluded: PathMatcher = lambda _: False
    per_file: list[tuple[PathMatcher, list[str]]] = field(default_factory=list)

    def is_reported(self, finding: Finding) -> bool:
        ignored = self.ignore + [
            selector
            for matches, selectors in self.per_file
            if matches(Path(finding.path))
            for selector in selectors
        ]
        rule = finding.rule
        return matches_selectors(self.select or ["ALL"], rule) and not matches_selectors(
            ignored, rule
        )

    def validate_selectors(self, known_rules: Sequence[Rule]) -> None:
        per_file = (selector for _, selectors in self.per_file for selector in selectors)
        for selector in (*self.select, *self.ignore, *per_file):
            if not any(matches_selectors([selector], rule) for rule in known_rules):
                raise InputError(f"no rule matches {selector!r}; `--explain ALL` lists them")


def matches_selectors(selectors: Iterable[str], rule: Rule) -> bool:
    """Match `rule` against `selectors`: codes, code prefixes, rule names or ALL."""
    return any(
        selector.upper() == "ALL" or rule.code.startswith(selector.upper()) or selector == rule.name
        for selector in filter(None, selectors)
    )


def build_path_matcher(root: Path, patterns: Iterable[str]) -> PathMatcher:
    """Return a predicate that applies `patterns` like a .gitignore file in `root`."""
    from pathspec import GitIgnoreSpec  # slow to import

    spec = GitIgnoreSpec.from_lines(patterns)

    def matches(path: Path) -> bool:
        absolute_path = path.resolve()
        name = (
            absolute_path.relative_to(root).as_posix()
            if absolute_path.is_relative_to(root)
            else absolute_path.name
        )
        return spec.match_file(name + "/" * absolute_path.is_dir())

    return matches


def find_settings(start: Path) -> Settings:
    """Load the nearest qmlx-lint.toml or [tool.qmlx-lint] table at or above `start`."""
    for directory in (start, *start.parents):
        if (path := directory / "qmlx-lint.toml").is_file():
            return _parse_settings(path, _read_toml(path))
        path = directory / "pyproject.toml"
        if path.is_file() and b"qmlx-lint" in path.read_bytes():
            match _read_toml(path):
                case {"tool": {"qmlx-lint": dict(table)}}:
                    return _parse_settings(path, table)
    return Settings()


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {error}") from error


def _parse_settings(path: Path, table: dict[str, Any]) -> Settings:
    def require_strings(key: str, value: Any) -> list[str]:
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise InputError(f"{path}: `{key}` must be a list of strings")
        return value

    if unknown := sorted(table.keys() - _KEYS):
        raise InputError(f"{path}: unknown setting `{unknown[0]}`; known are {', '.join(_KEYS)}")
    if not isinstance(per_file := table.get("per-file-ignores", {}), dict):
        raise InputError(f"{path}: `per-file-ignores` must be a table")
    select, ignore, exclude = (require_strings(key, table.get(key, [])) for key in _KEYS[:3])
    settings = Settings(select, ignore)
    if exclude:
        settings.excluded = build_path_matcher(path.parent, exclude)
    for pattern, selectors in per_file.items():
        settings.per_file.append(
            (build_path_matcher(path.parent, [pattern]), require_strings(pattern, selectors))
        )
    return settings


def remove_suppressed(
    findings: list[Finding], source: Source, strings: list[tuple[int, int]]
) -> list[Finding]:
    """Remove the findings that a comment in `source` suppresses.

    A comment applies to its own line, or to the next line if it stands alone. It also applies to
    each span in `strings` that starts or ends on that line.
    """
    if not findings or "qmlx-lint:" not in source.text:
        return findings
    adjacent_strings: dict[int, list[range]] = {}
    for start, end in strings:
        first, last = source.get_line_number(start), source.get_line_number(max(start, end - 1))
        for line in {first, last}:
            adjacent_strings.setdefault(line, []).append(range(first, last + 1))
    covered: dict[int | None, set[str]] = {}
    for comment in _COMMENT.finditer(source.text):
        line = source.get_line_number(comment.start())
        is_standalone = not source.text[source.line_starts[line - 1] : comment.start()].strip()
        lines = (
            [None]
            if comment[2]
            else {line + is_standalone}.union(*adjacent_strings.get(line + is_standalone, []))
        )
        for covered_line in lines:
            covered.setdefault(covered_line, set()).update(
                re.findall(r"[\w-]+", comment[3] or "ALL")
            )
    file_selectors = covered.get(None, set())
    return [
        f
        for f in findings
        if not matches_selectors(file_selectors | covered.get(f.line, set()), f.rule)
    ]
