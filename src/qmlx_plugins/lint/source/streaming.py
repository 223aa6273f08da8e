"""Finds streaming loops that can exit without saving the reply that they accumulate."""

import re
from collections import defaultdict
from collections.abc import Iterator

from qmlx_plugins.lint.source.scopes import Scope
from qmlx_plugins.lint.source.sinks import get_message_role
from qmlx_plugins.lint.source.tree import Kind, Node, Span, get_dotted_name, is_within, walk_nodes

_APPENDERS = ("append", "extend", "insert", "push", "unshift")
_INTERRUPTION = re.compile(r"interrupt|cancel|abort", re.IGNORECASE)
_STREAM = re.compile(r"stream|chunk|delta", re.IGNORECASE)


def find_unsaved_replies(scope: Scope) -> Iterator[tuple[Span, str]]:
    """Yield the span of each such loop in `scope`, and a description of its exit."""
    saves: defaultdict[str, set[Node]] = defaultdict(set)
    for save in filter(_appends_reply, scope.nodes[Kind.CALL]):
        for part in _list_descendants(save):
            saves[get_dotted_name(part)].add(save)
    for loop in filter(_is_stream, scope.nodes[Kind.LOOP]) if saves else ():
        loop_saves = set[Node]().union(*(saves[name] for name in _find_accumulators(loop)))
        try_nodes = [
            try_node for try_node in scope.nodes[Kind.TRY] if is_within(loop.span, try_node.span)
        ]
        if exit_description := _find_unsaved_exit(loop, loop_saves, try_nodes):
            yield (loop.span[0], loop.items[1].span[1]), exit_description


def _list_descendants(node: Node) -> list[Node]:
    return list(walk_nodes([node]))


def _contains_save(block: Node, saves: set[Node]) -> bool:
    return not saves.isdisjoint(_list_descendants(block))


def _is_append_call(node: Node) -> bool:
    callee = node.items[0] if node.kind is Kind.CALL else node
    return callee is not node and callee.kind is Kind.FIELD and callee.name in _APPENDERS


def _appends_reply(node: Node) -> bool:
    return _is_append_call(node) and any(
        get_message_role(item) == "assistant" for item in node.items[1:]
    )


def _is_stream(node: Node) -> bool:
    names = (n for n in walk_nodes(node.items[:2]) if n.kind is not Kind.LITERAL)
    return any(_STREAM.search(name.name) for name in names)


def _find_accumulators(loop: Node) -> set[str]:
    nodes = _list_descendants(loop)
    extended = {get_dotted_name(node.items[0]) for node in nodes if node.kind is Kind.EXTEND}
    return (
        extended | {get_dotted_name(n.items[0].items[0]) for n in nodes if _is_append_call(n)}
    ) - {""}


def _find_unsaved_exit(loop: Node, saves: set[Node], try_nodes: list[Node]) -> str | None:
    if not any(save.span[0] >= loop.span[1] for save in saves):
        return None
    if _contains_save(loop, saves) or any(
        _contains_save(try_node.items[2], saves) for try_node in try_nodes
    ):
        return None
    handled = any(_contains_save(try_node.items[1], saves) for try_node in try_nodes)
    for node in _list_descendants(loop):
        if node.kind is Kind.RETURN:
            return "`return`"
        if node.kind is Kind.EXIT and not handled:
            return "a closed generator" if node.name == "yield" else f"`{node.name}`"
    skipped = any(
        _handles_interruption(try_node) and _contains_save(try_node.items[0], saves)
        for try_node in try_nodes
    )
    return "an interruption" if skipped and not handled else None


def _handles_interruption(try_node: Node) -> bool:
    """Return whether a handler of `try_node` catches a cancellation, not a failed request."""
    return any(_INTERRUPTION.search(node.name) for node in _list_descendants(try_node.items[1]))
