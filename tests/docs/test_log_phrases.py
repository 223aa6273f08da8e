"""An assertion that a phrase is absent from a log must not pass because the phrase was reworded."""

import ast
import re
from pathlib import Path

import pytest

import qmlx_plugins
from qmlx_plugins.plugins.plugin import Plugin
from qmlx_plugins.support.errors import log_exceptions
from tests.support.logged_errors import find_unexpected_errors

NEGATIVE_ASSERTION = re.compile(r'assert "([^"]+)" not in \S*(?:\.log\b|caplog\.text)')
# Written by Python, a host or a test's own prompt, or assembled from several literals.
EXEMPT_PHRASES = {"Traceback", "ERROR", "admission=armed", "message_id", "qmlx", "uid=1 MISS"}


def find_string_literals(path):
    """The string literals in the module at `path`, without docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node for node in nodes if isinstance(node, ast.Constant))
    return [str(node.value) for node in constants if node not in docstrings]


def test_each_phrase_that_a_test_expects_to_be_absent_is_in_the_source():
    source_paths = Path(qmlx_plugins.__file__).parent.rglob("*.py")
    literals = "\n".join(text for path in source_paths for text in find_string_literals(path))
    phrases = {
        phrase.strip(): path.name
        for path in Path(__file__).parents[1].rglob("test_*.py")
        for phrase in NEGATIVE_ASSERTION.findall(path.read_text())
    }
    assert phrases["did not stop"] == "test_signals.py"
    unknown_phrases = {phrase for phrase in phrases if phrase not in literals} - EXEMPT_PHRASES
    assert {phrase: phrases[phrase] for phrase in unknown_phrases} == {}


@pytest.mark.logged_error(".")
@pytest.mark.parametrize(
    "catch_errors", [log_exceptions, Plugin("name", "drop-in").record_exceptions]
)
def test_logged_error_is_recognized(catch_errors, caplog):
    with catch_errors("testing"):
        raise ValueError("injected")
    assert len(find_unexpected_errors(caplog.text, expected=[])) == 1
