"""Infers whether an expression is a map or set of Go or Rust, from its declared type."""

import re
from collections.abc import Iterable

from qmlx_plugins.lint.source.project import Project
from qmlx_plugins.lint.source.tree import Kind, Node

_PLAIN_TYPE_NAME = re.compile(r"[*&]?[\w.:]+")


class ContainerTypes:
    def __init__(self, project: Project) -> None:
        self._project = project

    def get_tags(self, node: Node) -> tuple[str, ...]:
        """Return `Tag.HASHED` or `Tag.SORTED` for each container type that `node` may have."""
        return self._project.memo(self._compute_tags, node)

    def _merge_tags(self, nodes: Iterable[Node]) -> tuple[str, ...]:
        return tuple(dict.fromkeys([tag for node in nodes for tag in self.get_tags(node)]))

    def _compute_tags(self, node: Node) -> tuple[str, ...]:
        match node.kind:
            case Kind.TYPE:
                is_alias = _PLAIN_TYPE_NAME.fullmatch(node.name)
                return node.tags or self._merge_tags(node.items if is_alias else ())
            case Kind.FIELD if node.name == "#0":  # the first result of a Go function
                return self._merge_tags(n for n in node.items if n.kind is Kind.CALL)
            case Kind.NAME | Kind.FIELD | Kind.IMPORT:
                bindings = self._project.find_bindings(node)
                return self._merge_tags(b.value for b in bindings if not b.is_append)
            case Kind.CALL:
                functions = (f for f in self._project.find_callees(node) if f.kind is Kind.FUNCTION)
                return self._merge_tags(result for f in functions for result in f.items)
            case Kind.RECORD:
                return self._merge_tags(item for item in node.items if item.kind is Kind.TYPE)
            case Kind.BRANCH:
                return self._merge_tags(node.items[-1:])
            case Kind.PARAMETER | Kind.UNION | Kind.FALLBACK | Kind.ELEMENT:
                return self._merge_tags(node.items)
        return ()
