"""Infers volatile values from names and placeholders, where the data flow gives no evidence."""

from collections.abc import Iterator

from qmlx_plugins.lint import rules, volatility
from qmlx_plugins.lint.placeholders import find_volatile_placeholders
from qmlx_plugins.lint.source.origins import Origin, Origins
from qmlx_plugins.lint.source.scopes import attach_to_block
from qmlx_plugins.lint.source.tree import Kind, Node


def infer_from_name(node: Node, name: str) -> Origins:
    kind = volatility.classify_name(name.removeprefix("self."))
    if kind is None or name == "uuid":
        return ()
    if kind.rule in (rules.CLOCK, rules.DATE) and not volatility.PRESENT_HINT.search(name):
        return ()
    kind = kind._replace(is_certain=kind.is_certain and kind.rule is not rules.CLOCK)
    return (Origin(kind, node, name.lstrip("."), is_inferred=True),)


def infer_from_placeholders(node: Node) -> Iterator[Origin]:
    """Yield the volatile placeholders of a string literal that is used as a template."""
    if "{" not in node.name and "%(" not in node.name:
        return
    data, start = node.block.scope.module.data, node.span[0]
    for placeholder in find_volatile_placeholders(node.name):
        if placeholder.end - placeholder.start == len(node.name):
            return  # the search pattern of a replacement
        placeholder_bytes = node.name[placeholder.start : placeholder.end].encode()
        start = max(start, data.find(placeholder_bytes, start, node.span[1]))
        site = attach_to_block(Node(Kind.LITERAL, (start, start + len(placeholder_bytes))), node)
        start += 1
        yield Origin(
            placeholder.kind._replace(is_certain=False),
            site,
            placeholder.name,
            site,
            is_inferred=True,
        )
