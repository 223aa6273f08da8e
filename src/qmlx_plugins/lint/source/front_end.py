"""The base class and helpers for converting tree-sitter nodes to the language-independent tree."""

import re
from collections.abc import Callable, Iterable
from typing import ClassVar

from tree_sitter import Language, Parser
from tree_sitter import Node as SyntaxNode

from qmlx_plugins.lint.source.tree import Kind, Node, Tag

_Items = Iterable[SyntaxNode | Node | None]

_OPERATORS = {
    **dict.fromkeys(("+", "%"), Kind.TEXT),
    **dict.fromkeys(("or", "||", "??"), Kind.FALLBACK),
    **dict.fromkeys(("and", "&&", "-", "*", "/", "//", "|", "&"), Kind.UNION),
}


def get_children(node: SyntaxNode | None) -> list[SyntaxNode]:
    return [c for c in node.named_children if c.is_error or not c.is_extra] if node else []


def get_fields(node: SyntaxNode, *fields: str) -> list[SyntaxNode | None]:
    return [node.child_by_field_name(field) for field in fields]


def get_text(node: SyntaxNode | None) -> str:
    return (node.text or b"").decode() if node else ""


def build_literal(node: SyntaxNode, raw: str) -> Node:
    return Node(Kind.LITERAL, node.byte_range, raw.replace("\\n", "\n"))


def build_subscript(span: tuple[int, int], owner: Node, key: Node) -> Node:
    """Build the node for `owner[key]`."""
    if key.kind is Kind.LITERAL and not key.name.isdecimal():
        return Node(Kind.FIELD, span, key.name, [owner])
    return Node(Kind.INDEX, span, "", [owner, key])


class FrontEnd:
    """Converts one file. A node of type T goes to the method `on_T`, or else through the tables."""

    DIRECT_KINDS: ClassVar[dict[str, Kind]]
    """Maps a syntax type to the kind of a node whose items are its children, or to NAME."""
    TRANSPARENT_TYPES: ClassVar[set[str]]
    """Syntax types that convert to their first child."""

    HASH_TYPE: ClassVar[re.Pattern[str] | None] = None
    """Matches the types whose iteration order is random, in a statically typed language."""
    SORTED_TYPE: ClassVar[re.Pattern[str] | None] = None
    MUTABLE_PREFIX = b"&mut "
    self_name = ""
    """The identifier that is converted to `self`."""

    def __init__(self, language: Language, data: bytes) -> None:
        self.parser, self.data = Parser(language), data

    def convert_node(self, node: SyntaxNode) -> Node:
        kind = node.type
        converter: Callable[[SyntaxNode], Node] | None = getattr(self, f"on_{kind}", None)
        if converter:
            return converter(node)
        direct_kind = self.DIRECT_KINDS.get(kind, Kind.OPAQUE)
        if direct_kind is Kind.NAME:
            name = get_text(node)
            return Node(Kind.NAME, node.byte_range, "self" if name == self.self_name else name)
        inner = get_children(node)
        if inner and kind in self.TRANSPARENT_TYPES:
            return self.convert_node(inner[0])
        return self.build_node(direct_kind, node, inner)

    def build_node(self, kind: Kind, node: SyntaxNode, items: _Items = (), name: str = "") -> Node:
        """Build a node with the span of `node`. Syntax nodes in `items` are converted."""
        converted = [i if isinstance(i, Node) else self.convert_node(i) for i in items if i]
        return Node(kind, node.byte_range, name, converted)

    def convert_string(self, node: SyntaxNode) -> Node:
        """Convert a string literal whose named children are its content and escape sequences."""
        return build_literal(node, "".join(map(get_text, node.named_children)))

    def convert_member(self, node: SyntaxNode) -> Node:
        """Convert `owner.member`. A numeric member is an index in a tuple."""
        children = get_children(node)
        name = get_text(children[-1])
        return self.build_node(Kind.FIELD, node, children[:1], "#" * name.isdecimal() + name)

    def convert_reference(self, node: SyntaxNode) -> Node:
        """Convert a prefix operator to its operand, which is mutable after `MUTABLE_PREFIX`."""
        operand = self.convert_node(get_children(node)[-1])
        if self.data.startswith(self.MUTABLE_PREFIX, node.start_byte):
            operand.tags += (Tag.MUTABLE,)
        return operand

    def convert_record(self, node: SyntaxNode, key_field: str = "key") -> Node:
        """Convert a dictionary, an object literal or an argument list."""
        record = self.build_node(Kind.RECORD, node)
        for child in get_children(node):
            key, value = get_fields(child, key_field, "value")
            if key and value and (name := self.get_record_key(key)):
                record.fields[name] = self.convert_node(value)
            else:
                record.items.append(self.convert_node(value if key and value else child))
        return record

    def get_record_key(self, node: SyntaxNode) -> str:
        return get_text(node).strip("'\"") if node.type in ("string", "property_identifier") else ""

    def convert_annotation(self, annotation: SyntaxNode | None = None) -> list[Node]:
        if annotation is None:
            return []
        node = Node(Kind.TYPE, annotation.byte_range, get_text(annotation).lstrip(": "))
        if self.HASH_TYPE:
            patterns = {Tag.HASHED: self.HASH_TYPE, Tag.SORTED: self.SORTED_TYPE}
            node.tags = tuple(tag for tag, p in patterns.items() if p and p.match(node.name))
            node.items = self._convert_type_names(annotation)
        return [node]

    def _convert_type_names(self, node: SyntaxNode) -> list[Node]:
        if node.type in ("type_identifier", "qualified_type", "scoped_type_identifier"):
            return [self.convert_node(node)]
        inner = get_children(node) if node.type != "function_type" else []
        return [name for child in inner for name in self._convert_type_names(child)]

    def build_class(
        self,
        node: SyntaxNode,
        name: str,
        bases: Iterable[SyntaxNode | None],
        members: list[SyntaxNode],
        tag: Tag,
    ) -> Node:
        types = [type_node for base in bases for type_node in self.convert_annotation(base)]
        definition = Node(Kind.CLASS, node.byte_range, name, types, tags=(tag,))
        definition.body = lambda: [self.convert_node(member) for member in members]
        return definition

    def build_function(self, node: SyntaxNode, result: SyntaxNode | None = None) -> Node:
        """Build a function without parameters. `result` defaults to the field `return_type`."""
        name, body, return_type = get_fields(node, "name", "body", "return_type")
        types = self.convert_annotation(result or return_type)
        function = Node(Kind.FUNCTION, node.byte_range, get_text(name), types)
        function.body = lambda: self.convert_statements(body)
        return function

    def add_parameter(
        self, function: Node, node: SyntaxNode, name: str, annotation: SyntaxNode | None
    ) -> Node:
        """Names repeat in `func(_ int, _ string)` and `func(int, int)`, so they are made unique."""
        name += f"@{node.start_byte}" if name in function.fields else ""
        items = [*get_fields(node, "value"), *self.convert_annotation(annotation)]
        function.fields[name] = self.build_node(Kind.PARAMETER, node, items, name)
        return function.fields[name]

    def convert_assignment(self, node: SyntaxNode) -> Node:
        target = next(filter(None, get_fields(node, "left", "pattern", "name")), None)
        value = next(filter(None, get_fields(node, "right", "value")), None)
        if target is None:
            return self.build_node(Kind.OPAQUE, node)
        return self.build_assignment(node, self.convert_node(target), value)

    def build_assignment(self, node: SyntaxNode, target: Node, value: SyntaxNode | None) -> Node:
        values = [self.convert_node(value)] if value else []
        if values and values[0].kind is Kind.FUNCTION and target.kind is Kind.NAME:
            values[0].name = target.name
            return values[0]
        values += self.convert_annotation(node.child_by_field_name("type"))
        if len(values) != 1:
            values = [Node(Kind.UNION, (value or node).byte_range, "", values)]
        kind = Kind.EXTEND if node.type.startswith("augmented") else Kind.ASSIGN
        return Node(kind, node.byte_range, "", [target, *values])

    def convert_loop(self, node: SyntaxNode) -> Node:
        """Convert a loop. Opaque nodes replace the target and collection of a `while` loop."""
        left, right, body, condition = get_fields(node, "left", "right", "body", "condition")
        loop = self.build_node(Kind.LOOP, node, [left, right, body])
        if not (left and right):
            test = self.build_node(Kind.OPAQUE, condition or node, [condition])
            loop.items[:0] = self.build_node(Kind.OPAQUE, node), test
        return loop

    def build_iteration(self, node: SyntaxNode, *parts: SyntaxNode | None) -> Node:
        """Build a loop from its target, collection and body. The collection may be a map."""
        placeholder = self.build_node(Kind.OPAQUE, node)
        target, source, body = (self.convert_node(part) if part else placeholder for part in parts)
        iteration = Node(Kind.ITERATE, source.span, "", [source])
        return self.build_node(Kind.LOOP, node, [target, iteration, body])

    def convert_subscript(self, node: SyntaxNode) -> Node:
        """Convert `owner[key]`, whose owner is the first child and whose key is the last."""
        owner, *_, key = get_children(node)
        return build_subscript(node.byte_range, self.convert_node(owner), self.convert_node(key))

    def convert_exit(self, node: SyntaxNode) -> Node:
        """Convert a yield, raise or throw. The node's type starts with the keyword."""
        return self.build_node(Kind.EXIT, node, get_children(node), node.type.partition("_")[0])

    def convert_try(self, node: SyntaxNode) -> Node:
        blocks: list[list[SyntaxNode]] = [[], [], []]
        for child in get_children(node):
            handles = child.type.startswith(("except", "catch"))
            blocks[2 if child.type == "finally_clause" else handles].append(child)
        items = [self.build_node(Kind.BRANCH, node, block) for block in blocks]
        return Node(Kind.TRY, node.byte_range, "", items)

    def convert_binary(self, node: SyntaxNode) -> Node:
        """Flatten `a + b + c` into one node, because a prompt can join hundreds of operands."""
        operator, operands = get_text(node.child_by_field_name("operator")), []
        left: SyntaxNode | None = node
        while (
            left
            and left.type == node.type
            and get_text(get_fields(left, "operator")[0]) == operator
        ):
            left, right = get_fields(left, "left", "right")
            operands.append(right)
        items = operands[:1] if operator in ("&&", "and") else [left, *reversed(operands)]
        return self.build_node(_OPERATORS.get(operator, Kind.OPAQUE), node, items)

    def convert_statements(self, body: SyntaxNode | None) -> list[Node]:
        if body is None or body.type in ("block", "statement_block", "class_body"):
            return [self.convert_node(child) for child in get_children(body)]
        return [self.build_node(Kind.RETURN, body, [body])]
