"""The supported source languages: each one's front end and the patterns that index its files."""

import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple

from tree_sitter import Language as TreeSitterLanguage

from qmlx_plugins.lint.source.front_end import FrontEnd
from qmlx_plugins.lint.source.go import GoFrontEnd
from qmlx_plugins.lint.source.javascript import JavaScriptFrontEnd
from qmlx_plugins.lint.source.python import PythonFrontEnd
from qmlx_plugins.lint.source.rust import RustFrontEnd


class Language(NamedTuple):
    """Files whose languages have the same `name` are analysed together."""

    name: str
    front_end: Callable[[TreeSitterLanguage, bytes], FrontEnd]
    grammar_function: str
    """The dotted name of the function that returns the tree-sitter grammar."""
    definition_pattern: str
    """Finds definitions without parsing. Its five groups are a top-level name (two forms), a type
    that receives methods outside its declaration, and a method name (two forms)."""
    call_pattern: str = r"\b(\w++)[(<]"
    """Finds the names that may be called or instantiated."""
    constructor_pattern: re.Pattern[str] = re.compile("__init__|__post_init__|constructor")
    """Matches the names of functions that run once per object."""

    def create_front_end(self, data: bytes) -> FrontEnd:
        return self.front_end(_load_grammar(self.grammar_function), data)


@cache
def _load_grammar(dotted_name: str) -> TreeSitterLanguage:
    module, _, function = dotted_name.partition(".")
    return TreeSitterLanguage(getattr(import_module(module), function)())


_SCRIPT_DEFINITION = (
    r"\n(?:(?:export |default |async |abstract )*+(?:def|class|function\*?|namespace|const|let|var)"
    r" (\w+)|(\w+) *[:=]|[ \t]++()(?:(?:async |def |public |private |protected |static )++(\w+)[(<]"
    r"|(\w++)(?:\(.*\{\n|: (?:async |function|\(.*=>))))"
)
_GO_DEFINITION = (
    r"\n(?:(?:func|type|var|const) (\w+)|\t(\w++)(?: +[\w.]+)? += "
    r"|func \((?:\w+ )?\*?(\w+)[^)\n]*\) (\w+)())"
)
_RUST_FUNCTION = r"(?:pub(?:\([\w: ]+\))? |async |unsafe |const (?=fn))*+"
_RUST_DEFINITION = (
    rf"\n(?:{_RUST_FUNCTION}(?:fn|struct|enum|trait|type|const|static) (\w+)()"
    rf"|impl(?:<.*?>)? (?:.* for )?(?:\w+::)*(\w+)| ++{_RUST_FUNCTION}fn (\w+)())"
)
_TYPESCRIPT = Language(
    "JavaScript or TypeScript",
    JavaScriptFrontEnd,
    "tree_sitter_typescript.language_typescript",
    _SCRIPT_DEFINITION,
)
LANGUAGES = {
    "python": Language("Python", PythonFrontEnd, "tree_sitter_python.language", _SCRIPT_DEFINITION),
    "typescript": _TYPESCRIPT,
    "tsx": _TYPESCRIPT._replace(grammar_function="tree_sitter_typescript.language_tsx"),
    "go": Language(
        "Go",
        GoFrontEnd,
        "tree_sitter_go.language",
        _GO_DEFINITION,
        r"\b(\w++)[({]",
        re.compile(r"[nN]ew([A-Z]\w*)?|init"),
    ),
    "rust": Language(
        "Rust",
        RustFrontEnd,
        "tree_sitter_rust.language",
        _RUST_DEFINITION,
        r"\b(\w++)(?:\(| \{|::<)",
        re.compile(r"new(_\w+)?|default"),
    ),
}
