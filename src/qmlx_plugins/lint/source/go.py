"""Converts Go syntax to the language-independent tree."""

import re
from typing import ClassVar

from tree_sitter import Node as SyntaxNode

from qmlx_plugins.lint.source import tree
from qmlx_plugins.lint.source.front_end import FrontEnd, get_children, get_fields, get_text
from qmlx_plugins.lint.source.tree import Kind, Node, Tag, get_literal, lower_first

_FORMAT_VERB = re.compile(r"%%|%[-+# 0-9.]*[a-zA-Z]()")
_FUNCTIONS_AS_METHODS = re.compile(r"(strings|slices|sort|maps|strconv)\.\w+|.*\.Execute\w*")
# Parts of a time layout, or names of layout constants, and the equivalent strftime directive.
_TIME_LAYOUTS = [
    (r"05|^time\.(?!DateOnly|Kitchen)", "%S"),
    ("04|Kitchen", "%M"),
    ("15|3 ?PM", "%H"),
    (r"0102|(?<!\d)0?2(?!\d)|Mon|DateOnly", "%d"),
    ("06|Jan|MST|07", "%Y"),
]


class GoFrontEnd(FrontEnd):
    """Field names are converted to a lower-case initial, so `Content` matches `content`."""

    DIRECT_KINDS: ClassVar = {
        **dict.fromkeys(("block", "if_statement", "expression_case", "default_case"), Kind.BRANCH),
        **dict.fromkeys(("identifier", "type_identifier", "package_identifier"), Kind.NAME),
        "return_statement": Kind.RETURN,
    }
    TRANSPARENT_TYPES: ClassVar = {
        *("parenthesized_expression", "literal_element", "variadic_argument"),
        *("type_assertion_expression", "slice_expression"),
    }
    HASH_TYPE = re.compile(r"\*?map\[")
    MUTABLE_PREFIX = b"&"

    on_binary_expression = FrontEnd.convert_binary
    on_index_expression = FrontEnd.convert_subscript
    on_unary_expression = FrontEnd.convert_reference
    on_qualified_type = FrontEnd.convert_member
    on_interpreted_string_literal = on_raw_string_literal = FrontEnd.convert_string

    def on_int_literal(self, node: SyntaxNode) -> Node:
        return Node(Kind.LITERAL, node.byte_range, get_text(node))

    def on_expression_list(self, node: SyntaxNode) -> Node:
        values = self.build_node(Kind.LIST, node, get_children(node))
        return values.items[0] if len(values.items) == 1 else values

    def on_selector_expression(self, node: SyntaxNode) -> Node:
        member = self.convert_member(node)
        is_called = node.parent is not None and node.parent.type == "call_expression"
        member.name = member.name if is_called else lower_first(member.name)
        return member

    def get_record_key(self, node: SyntaxNode) -> str:
        return lower_first(get_text(node).strip('"`'))

    def on_literal_value(self, node: SyntaxNode) -> Node:
        if any(child.type == "keyed_element" for child in get_children(node)):
            return self.convert_record(node)
        return tree.build_sequence(node.byte_range, [*map(self.convert_node, get_children(node))])

    def on_composite_literal(self, node: SyntaxNode) -> Node:
        type_node, *_, body = get_children(node)
        value = self.convert_node(body)
        if type_node.type == "map_type":
            items = [*value.items, *self.convert_annotation(type_node)]
            return Node(Kind.RECORD, node.byte_range, "", items, value.fields)
        if type_node.type in ("type_identifier", "qualified_type"):
            callee = self.convert_node(type_node)
            return Node(Kind.CALL, node.byte_range, "", [callee], value.fields)
        return value

    def on_call_expression(self, node: SyntaxNode) -> Node:
        function, argument_nodes = get_children(node)[0], get_children(get_children(node)[-1])
        span, name = node.byte_range, get_text(function)
        if name in ("make", "new") and argument_nodes:
            return self.convert_annotation(argument_nodes[0])[0]
        callee, arguments = self.convert_node(function), [*map(self.convert_node, argument_nodes)]
        if not arguments:
            return Node(Kind.CALL, span, "", [callee])
        first, *rest = arguments
        if name in ("append", "string"):
            return tree.build_sequence(span, arguments)
        if name == "fmt.Sprintf":
            return tree.build_format(span, first, rest, _FORMAT_VERB)
        if name.startswith("fmt.Fprint") and rest:
            value = tree.build_format(span, rest[0], rest[1:], _FORMAT_VERB)
            return tree.build_write(span, first, value)
        if name in ("fmt.Sprint", "fmt.Sprintln", "strings.NewReplacer"):
            return Node(Kind.TEXT, span, "", arguments, tags=(Tag.OUTPUT,))
        if callee.name == "WriteString" and callee.items:
            return tree.build_write(span, first if rest else callee.items[0], arguments[-1])
        if callee.name == "Format" and callee.items:
            is_known = get_literal(first) or get_text(argument_nodes[0]).startswith("time.")
            layout = get_text(argument_nodes[0]) if is_known else ""
            codes = [Node(Kind.LITERAL, span, c) for p, c in _TIME_LAYOUTS if re.search(p, layout)]
            return tree.build_method_call(span, callee.items[0], "strftime", codes[:1])
        if _FUNCTIONS_AS_METHODS.fullmatch(name):
            return _convert_library_call(span, name, callee, arguments)
        return Node(Kind.CALL, span, "", [callee, *arguments])

    def on_short_var_declaration(self, node: SyntaxNode) -> Node:
        left, *_, right = get_children(node)
        target, value = self.convert_node(left), self.convert_node(right)
        is_append = self.data.startswith(b"append(%s," % (left.text or b""), right.start_byte)
        value.items = value.items[is_append:]
        kind = Kind.EXTEND if is_append or node.children[1].type == "+=" else Kind.ASSIGN
        return Node(kind, node.byte_range, "", [target, value])

    on_assignment_statement = on_short_var_declaration

    def on_var_spec(self, node: SyntaxNode) -> Node:
        normalize = lower_first if node.type == "field_declaration" else str
        names = [n for n in node.children_by_field_name("name") if n.is_named]
        targets = [Node(Kind.NAME, name.byte_range, normalize(get_text(name))) for name in names]
        values = [*get_children(*get_fields(node, "value")), *[None] * len(names)]
        items = [self.build_assignment(node, *pair) for pair in zip(targets, values, strict=False)]
        return Node(Kind.OPAQUE, node.byte_range, "", items)

    on_const_spec = on_field_declaration = on_var_spec

    def on_for_statement(self, node: SyntaxNode) -> Node:
        clause, body = get_children(node)[0], get_children(node)[-1]
        if clause.type != "range_clause":
            return self.convert_loop(node)
        names = get_children(*get_fields(clause, "left"))
        target = names[-1] if names else None
        return self.build_iteration(node, target, get_children(clause)[-1], body)

    def on_import_spec(self, node: SyntaxNode) -> Node:
        alias, path = map(get_text, get_fields(node, "name", "path"))
        return tree.build_import(node.byte_range, re.sub(r"/v\d+$", "", path[1:-1]), alias)

    def on_type_spec(self, node: SyntaxNode) -> Node:
        name, definition = get_children(node)[0], get_children(node)[-1]
        if definition.type not in ("struct_type", "interface_type"):
            return self.build_assignment(node, self.convert_node(name), None)
        owner = get_children(definition)[0] if definition.type == "struct_type" else definition
        bases = [m for m in get_children(owner) if not m.child_by_field_name("name")]
        return self.build_class(node, get_text(name), bases, get_children(owner), Tag.DECLARATION)

    on_type_alias = on_type_spec

    def on_method_declaration(self, node: SyntaxNode) -> Node:
        """Each method becomes a partial class, which the project merges with the declaration."""
        receiver = get_text(*get_fields(node, "receiver")).partition("[")[0]
        names = re.findall(r"\w+", receiver) or [""]
        partial = self.build_class(node, names[-1], [], [], Tag.EXTENSION)
        partial.body = lambda: [self.on_func_literal(node, names[0])]
        return partial

    def on_func_literal(self, node: SyntaxNode, receiver_name: str = "") -> Node:
        parameters, result, body = get_fields(node, "parameters", "result", "body")
        if result and result.type == "parameter_list" and get_children(result):
            result = get_children(result)[0].child_by_field_name("type")
        function = self.build_function(node, result)
        for child in get_children(parameters):
            annotation = child.child_by_field_name("type")
            for name in child.children_by_field_name("name") or [child]:
                parameter = self.add_parameter(function, name, get_text(name), annotation)
                parameter.tags = ("*",) if child.type.startswith("variadic") else ()
        receiver_name = receiver_name or (self.self_name if not function.name else "")

        def convert_body() -> list[Node]:
            self.self_name = receiver_name
            return self.convert_statements(body)

        function.body = convert_body
        return function

    on_function_declaration = on_method_elem = on_func_literal


def _convert_library_call(span: tree.Span, name: str, callee: Node, arguments: list[Node]) -> Node:
    """Rewrite `strings.Join(items, separator)` and similar as methods of the first argument."""
    first, *rest = arguments
    if callee.name.startswith("Execute"):  # template.Execute(&buffer, data)
        if Tag.MUTABLE not in first.tags:
            return Node(Kind.CALL, span, "", [callee, *arguments])
        rendered = tree.build_method_call(span, callee.items[0], "render", rest[-1:])
        return tree.build_write(span, first, rendered)
    if name in ("maps.Keys", "maps.Values", "maps.All"):
        return Node(Kind.ITERATE, span, "", [first])
    method = "sort" if name.startswith(("sort.", "slices.Sort")) else lower_first(callee.name)
    return tree.build_method_call(span, first, method, rest)
