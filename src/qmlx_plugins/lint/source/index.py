"""Finds the files that define or call a name, by regular expression and without parsing.

An import is matched by its name and the last component of its module path. This needs no search
path, alias table or build settings.
"""

import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from qmlx_plugins.lint.source.scopes import Module
from qmlx_plugins.support.text import measure_common_prefix, split_words

# These limits bound the work for one name, so the total is linear in the size of the project.
MAX_FILES = 32
MAX_AMBIGUOUS_FILES = 3

_METHOD_KEY, _EXTENSION_KEY, _ANY_PATH_KEY = ".", "+", ""
_MODULE_SUFFIX = re.compile(r"(^|/)[^/]*\.go$|(/(index|__init__|mod))?(\.(py|rs|[cm]?[jt]sx?))?$")


class FileIndex:
    def __init__(self, modules: Sequence[Module]) -> None:
        self._modules = modules

    @cached_property
    def _definitions(self) -> dict[tuple[str, str], list[Module]]:
        """Maps a name and a key to files. The key is a module path or one of its components."""
        files = defaultdict(list)
        for module in self._modules:
            path = get_module_path(module.source.path)
            keys = dict.fromkeys((f"/{path}", *path.split("/")[-3:], _ANY_PATH_KEY))
            matches = re.findall(module.language.definition_pattern, f"\n{module.source.text}")
            for name in {match[0] or match[1] for match in matches} - {""}:
                for key in keys:
                    files[name, key].append(module)
            for name in {match[2] for match in matches} - {""}:
                files[name, _EXTENSION_KEY].append(module)
            for name in {match[3] or match[4] for match in matches} - {""}:
                files[name, _METHOD_KEY].append(module)
        return files

    @cached_property
    def _calls(self) -> dict[str, list[Module]]:
        files = defaultdict(list)
        for module in self._modules:
            for name in set(re.findall(module.language.call_pattern, module.source.text)):
                files[name].append(module)
        return files

    def get_calling_files(self, name: str) -> list[Module]:
        return self._calls.get(name, [])

    def get_method_files(self, name: str) -> list[Module]:
        return self._definitions.get((name, _METHOD_KEY), [])

    def get_extension_files(self, type_name: str) -> list[Module]:
        """Return the files with Go methods or Rust `impl` blocks for a type of this name."""
        return self._definitions.get((type_name, _EXTENSION_KEY), [])[:MAX_FILES]

    def find_declaring_file(self, type_name: str, origin: Module) -> Module | None:
        """Return the file nearest to `origin` that declares `type_name`."""
        path = get_module_path(origin.source.path)
        keys = (f"/{path}", _ANY_PATH_KEY)
        files = next(filter(None, (self._definitions.get((type_name, k)) for k in keys)), [])
        parts = path.split("/")
        return max(files[:MAX_FILES], key=lambda f: _score_path(parts, f)[1], default=None)

    def find_exporting_file(self, name: str, module_path: str, importer: Module) -> Module | None:
        """Return the file that defines `name` when `importer` imports it from `module_path`."""
        language = importer.language.name
        if language == "Python":
            if re.split("[./]", module_path or name)[0] in sys.stdlib_module_names:
                return None
            dots = len(module_path) - len(module_path.lstrip("."))
            module_path = "../" * (dots - 1) + module_path[dots:].replace(".", "/")
        elif language == "Rust":
            if module_path.startswith(("std/", "tokio/")):
                return None
            module_path = _make_rust_path_relative(module_path, importer.source.path)
        directory = posixpath.dirname(importer.source.path)
        path = get_module_path(posixpath.join(directory, module_path))
        keys = [f"/{path}", path.rpartition("/")[2]]
        if language == "Go":  # no module path means the importer's own package
            keys = keys[1:] if module_path else [f"/{get_module_path(importer.source.path)}"]
        elif len(split_words(name)) > 1 or (
            language == "Rust" and module_path and name[:1].isupper()
        ):
            keys.append(_ANY_PATH_KEY)
        for key in keys:
            files = [f for f in self._definitions.get((name, key), ())[:MAX_FILES] if f != importer]
            if files and (key or len(files) <= MAX_AMBIGUOUS_FILES):
                return max(files, key=lambda file: _score_path(path.split("/"), file))
        return None


def get_module_path(path: str) -> str:
    """Return the path by which a file is imported. For Go it is the directory."""
    return _MODULE_SUFFIX.sub("", posixpath.normpath(path))


def _make_rust_path_relative(module_path: str, importer_path: str) -> str:
    """Replace a leading `crate` or `super` with a path from the directory of `importer_path`."""
    root, _, rest = module_path.partition("/")
    if root == "crate":
        return "../" * importer_path.rpartition("src/")[2].count("/") + rest
    if root == "super":
        return "../" * importer_path.endswith("/mod.rs") + rest
    return module_path


def _score_path(expected: list[str], file: Module) -> tuple[int, int]:
    """Count the trailing and the leading path components that `file` shares with `expected`."""
    actual = get_module_path(file.source.path).split("/")
    return measure_common_prefix(expected[::-1], actual[::-1]), measure_common_prefix(
        expected, actual
    )
