"""Finds the files to check and classifies them by suffix."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from qmlx_plugins.lint.prompts import JINJA_SUFFIXES
from qmlx_plugins.lint.settings import PathMatcher
from qmlx_plugins.support.errors import InputError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_JAVASCRIPT = (".js", ".mjs", ".cjs")
KINDS = {
    **dict.fromkeys((".md", ".mdx", ".markdown", ".txt", ".prompt", ".prompty"), "text"),
    **dict.fromkeys((".tmpl", ".tpl", ".hbs", ".mustache", *JINJA_SUFFIXES), "text"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((*_JAVASCRIPT, ".jsx", ".tsx"), "tsx"),
    **dict.fromkeys((".ts", ".mts", ".cts"), "typescript"),
    ".json": "json",
    ".toml": "toml",
    ".py": "python",
    ".go": "go",
    ".rs": "rust",
}
SOURCE_KINDS = ("python", "typescript", "tsx", "go", "rust")
# These are read as prompts only when named: most such files in a directory are something else.
_OTHER_TEXT_SUFFIXES = ("", ".text", ".xml", ".rst", ".liquid", ".njk", ".gotmpl", ".handlebars")
_UNSUPPORTED_SUFFIXES = {
    "C": ".c .h",
    "C#": ".cs",
    "C++": ".cc .cpp .cxx .hpp",
    "Dart": ".dart",
    "Elixir": ".ex .exs",
    "Java": ".java",
    "Jupyter": ".ipynb",
    "Kotlin": ".kt .kts",
    "Lisp": ".el .lisp .clj",
    "Lua": ".lua",
    "Objective-C": ".m .mm",
    "PHP": ".php",
    "PowerShell": ".ps1",
    "Ruby": ".rb",
    "Scala": ".scala",
    "shell": ".sh .bash .zsh",
    "Svelte": ".svelte",
    "Swift": ".swift",
    "Vue": ".vue",
    "Zig": ".zig",
}
_UNSUPPORTED_LANGUAGES = {
    suffix: name for name, suffixes in _UNSUPPORTED_SUFFIXES.items() for suffix in suffixes.split()
}
_SKIPPED_DIRECTORIES = {
    ".git",
    ".hg",
    ".tox",
    ".nox",
    "node_modules",
    "__pycache__",
    "site-packages",
}
# Directories that are skipped if the given file is beside them: Helm templates and Go dependencies.
_SKIPPED_BESIDE = {"templates": "Chart.yaml", "vendor": "go.mod"}
_SKIPPED_FILES = re.compile(r".*\.(min\.js|d\.ts)|\._.*|(tokenizer|vocab|package-lock)\.json", re.I)
_TEST_CODE = re.compile(
    r"(.*/)?((tests?|__tests__|__mocks__|e2e)/.*|test_[^/]*|conftest|[^/]*[._](test|spec))"
    r"\.(py|go|rs|[cm]?[jt]sx?)|(.*[/_])?tests\.rs"
    r"|(.*/)?(tests?|__tests__|testdata)/.*\.(mdx?|txt)"
)
_BUNDLER = re.compile(r"\b(__webpack_require__|var __commonJS|var __toESM|__vite__mapDeps)\b")
_MAX_HANDWRITTEN_LENGTH = 2**20

_IgnoreSpecs = list[tuple[str, "GitIgnoreSpec"]]


def get_file_kind(path: str) -> str | None:
    return KINDS.get(_get_suffix(path))


def _get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122 (pathlib is several times slower)


def get_unsupported_language(path: str) -> str | None:
    return _UNSUPPORTED_LANGUAGES.get(_get_suffix(path))


def check_supported_type(path: str, head: str, detected_kind: str) -> None:
    """Raise `InputError` unless a file with an unknown suffix is a request log or a prompt.

    `head` is the start of the file, and `detected_kind` is the kind that it suggests.
    """
    suffix = _get_suffix(path)
    if language := get_unsupported_language(path):
        raise InputError(
            f"{language} source is not supported; the supported languages are Python, "
            "JavaScript, TypeScript, Go and Rust"
        )
    if detected_kind == "text" and (suffix not in _OTHER_TEXT_SUFFIXES or head.startswith("#!")):
        raise InputError(
            f"unsupported file type ({suffix or 'a script without a suffix'}); to check it as a "
            "supported type, pass it on standard input with --stdin-filename, such as system.txt"
        )


def is_bundle(path: str, text: str) -> bool:
    """Return whether `text` is JavaScript that a bundler or minifier generated."""
    if not path.lower().endswith(_JAVASCRIPT):
        return False
    minified = len(text) > max(10_000, 300 * text.count("\n"))
    return minified or len(text) > _MAX_HANDWRITTEN_LENGTH or _BUNDLER.search(text) is not None


def walk_directory(
    directory: Path, is_excluded: PathMatcher, gitignore: bool, report: Callable[[str, str], None]
) -> Iterator[str]:
    """Yield prompt, source and request files in natural order: request-9 before request-10."""
    root = directory.resolve()
    pending = [("", True, _read_parent_gitignores(root) if gitignore else [])]
    while pending:
        name, is_directory, ignores = pending.pop()
        path = directory / name
        if name and (_is_ignored(f"{root}/{name}", ignores) or is_excluded(path)):
            continue
        if not is_directory:
            if not (_SKIPPED_FILES.fullmatch(path.name) or _TEST_CODE.fullmatch(name)):
                yield str(path)
        elif not (name and _is_skipped_directory(path)):
            try:
                entries = sorted(
                    os.scandir(path), key=lambda entry: _get_natural_sort_key(entry.name)
                )
                ignores = ignores + _read_gitignore(path, root / name) if gitignore else []
            except (OSError, ValueError) as error:
                report(str(path), getattr(error, "strerror", None) or f".gitignore: {error}")
                continue
            for entry in reversed(entries):
                if (
                    (is_subdirectory := entry.is_dir(follow_symlinks=False))
                    or get_file_kind(entry.name)
                    or get_unsupported_language(entry.name)
                ):
                    pending.append(
                        (f"{name}{entry.name}{'/' * is_subdirectory}", is_subdirectory, ignores)
                    )


def _get_natural_sort_key(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _is_skipped_directory(directory: Path) -> bool:
    markers = (directory / name for name in ("pyvenv.cfg", "CACHEDIR.TAG"))
    if (
        directory.name in _SKIPPED_BESIDE
        and (directory.parent / _SKIPPED_BESIDE[directory.name]).exists()
    ):
        return True
    return directory.name in _SKIPPED_DIRECTORIES or any(map(os.path.exists, markers))


def _read_gitignore(directory: Path, absolute_path: Path) -> _IgnoreSpecs:
    if not (path := directory / ".gitignore").is_file():
        return []
    from pathspec import GitIgnoreSpec  # slow to import

    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    return [(f"{absolute_path}/", GitIgnoreSpec.from_lines(lines))]


def _read_parent_gitignores(root: Path) -> _IgnoreSpecs:
    """Read the repository's .gitignore files above `root`, unless they ignore `root` itself."""
    specs: _IgnoreSpecs = []
    for directory in (root, *root.parents):
        specs = specs if directory == root else _read_gitignore(directory, directory) + specs
        if (directory / ".git").exists():
            return [] if _is_ignored(f"{root}/", specs) else specs
    return []


def _is_ignored(path: str, ignores: _IgnoreSpecs) -> bool:
    """Apply the deepest .gitignore file that has a pattern for `path`."""
    for base, spec in reversed(ignores):
        relative_path = path.removeprefix(base)
        is_ignored = spec.check_file(relative_path).include
        if is_ignored and path.endswith("/"):
            # For `*` followed by `!*/`, GitIgnoreSpec ignores every directory, but git does not.
            is_ignored = next(
                p.include for p in reversed(spec.patterns) if p.match_file(relative_path)
            )
        if is_ignored is not None:
            return is_ignored
    return False
