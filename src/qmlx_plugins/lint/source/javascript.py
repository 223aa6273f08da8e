"""Converts JavaScript and TypeScript syntax to the language-independent tree."""

from typing import ClassVar

from tree_sitter import Node as SyntaxNode

from qmlx_plugins.lint.source.front_end import (
    FrontEnd,
    build_literal,
    get_children,
    get_fields,
    get_text,
)
from qmlx_plugins.lint.source.tree import Kind, Node, get_dotted_name, get_literal


class JavaScriptFrontEnd(FrontEnd):
    DIRECT_KINDS: ClassVar = {
        **dict.fromkeys(("array", "array_pattern"), Kind.LIST),
        **dict.fromkeys(("statement_block", "if_statement", "switch_case"), Kind.BRANCH),
        **dict.fromkeys(("identifier", "this", "property_identifier"), Kind.NAME),
        "private_property_identifier": Kind.NAME,
        "shorthand_property_identifier": Kind.NAME,
        "shorthand_property_identifier_pattern": Kind.NAME,
        "template_string": Kind.TEXT,
        "return_statement": Kind.RETURN,
    }
    TRANSPARENT_TYPES: ClassVar = {
        *("parenthesized_expression", "await_expression", "as_expression", "satisfies_expression"),
        *("non_null_expression", "spread_element", "template_substitution", "rest_pattern"),
        *("assignment_pattern", "object_assignment_pattern"),
    }

    self_name = "this"

    on_member_expression = FrontEnd.convert_member
    on_variable_declarator = on_public_field_definition = FrontEnd.convert_assignment
    on_assignment_expression = on_augmented_assignment_expression = FrontEnd.convert_assignment
    on_binary_expression = FrontEnd.convert_binary
    on_for_in_statement = on_for_statement = on_while_statement = FrontEnd.convert_loop
    on_try_statement = FrontEnd.convert_try
    on_yield_expression = on_throw_statement = FrontEnd.convert_exit

    def on_string(self, node: SyntaxNode) -> Node:
        return build_literal(
            node, get_text(node)[1:-1] if node.type in ("string", "regex") else get_text(node)
        )

    on_string_fragment = on_escape_sequence = on_number = on_regex = on_string

    on_subscript_expression = FrontEnd.convert_subscript

    def on_call_expression(self, node: SyntaxNode) -> Node:
        arguments = node.child_by_field_name("arguments")
        if arguments and arguments.type == "template_string":  # a tag such as dedent
            return self.convert_node(arguments)
        call = self.build_node(Kind.CALL, node, [get_children(node)[0], *get_children(arguments)])
        callee, last = call.items[0], call.items[-1]
        if get_dotted_name(callee) == "require" and (module := get_literal(last)):
            return _build_import(node, "", module)
        if callee.kind is Kind.FIELD and callee.name == "forEach" and last.fields:
            target = Node(Kind.NAME, callee.span, next(iter(last.fields)))
            return Node(Kind.LOOP, call.span, "", [target, *callee.items, *last.body()])
        return call

    on_new_expression = on_call_expression

    def on_object(self, node: SyntaxNode) -> Node:
        record = self.convert_record(node)
        named = {
            child.start_byte
            for child in get_children(node)
            if child.type.startswith(_NAMED_ENTRIES)
        }
        record.fields |= {item.name: item for item in record.items if item.span[0] in named}
        record.items = [item for item in record.items if item.span[0] not in named]
        return record

    on_object_pattern = on_object

    def on_ternary_expression(self, node: SyntaxNode) -> Node:
        return self.build_node(Kind.UNION, node, get_fields(node, "consequence", "alternative"))

    def on_update_expression(self, node: SyntaxNode) -> Node:
        converted = self.build_node(Kind.EXTEND, node, get_children(node)[:1])
        converted.items.append(self.build_node(Kind.OPAQUE, node))
        return converted

    def on_import_statement(self, node: SyntaxNode) -> Node:
        converted, module = (
            self.build_node(Kind.OPAQUE, node),
            get_text(*get_fields(node, "source"))[1:-1],
        )
        pending = get_children(node)
        while pending:
            child = pending.pop()
            if child.type in ("import_clause", "named_imports"):
                pending += get_children(child)
            elif child.type != "string":
                names = [get_text(name) for name in get_children(child)] or [get_text(child)]
                is_namespace = child.type == "namespace_import"
                imported = _build_import(node, "" if is_namespace else names[0], module)
                target = Node(Kind.NAME, node.byte_range, names[-1])
                converted.items.append(Node(Kind.ASSIGN, node.byte_range, "", [target, imported]))
        return converted

    def on_class_declaration(self, node: SyntaxNode) -> Node:
        name, body = get_fields(node, "name", "body")
        heritage = [
            c for h in get_children(node) if h.type == "class_heritage" for c in get_children(h)
        ]
        converted = self.build_node(
            Kind.CLASS, node, [get_fields(c, "value")[0] for c in heritage], get_text(name)
        )
        converted.tags = ("namespace",) if node.type == "internal_module" else ()
        converted.body = lambda: self.convert_statements(body)
        return converted

    on_class = on_abstract_class_declaration = on_internal_module = on_class_declaration

    def on_function_declaration(self, node: SyntaxNode) -> Node:
        parameters, single_parameter, body = get_fields(node, "parameters", "parameter", "body")
        function, prologue = self.build_function(node), []
        function.tags = ("property",) if any(c.type == "get" for c in node.children) else ()
        for child in [single_parameter] if single_parameter else get_children(parameters):
            pattern = child.child_by_field_name("pattern") or child
            name = get_text(pattern).lstrip(".")
            parameter = self.add_parameter(function, child, name, *get_fields(child, "type"))
            parameter.tags = ("*",) if pattern.type == "rest_pattern" else ()
            prologue += self._unpack_parameter(child, pattern, name)
        function.body = lambda: prologue + self.convert_statements(body)
        return function

    on_function_expression = on_arrow_function = on_method_definition = on_function_declaration
    on_generator_function = on_generator_function_declaration = on_function_declaration

    def _unpack_parameter(
        self, parameter: SyntaxNode, pattern: SyntaxNode, name: str
    ) -> list[Node]:
        """Build the assignment implied by `({a, b})` or `constructor(private a)`."""
        span = (parameter.end_byte, parameter.end_byte)
        if pattern.type in ("object_pattern", "array_pattern"):
            target = self.convert_node(pattern)
        elif pattern.start_byte > parameter.start_byte:
            target = Node(Kind.FIELD, span, name, [Node(Kind.NAME, span, "self")])
        else:
            return []
        return [Node(Kind.ASSIGN, span, "", [target, Node(Kind.NAME, span, name)])]


_NAMED_ENTRIES = ("shorthand", "method", "object_assignment")


def _build_import(syntax_node: SyntaxNode, name: str, module: str) -> Node:
    """Build an import of `name`. An empty `name` imports `module` from its parent directory."""
    if not name:
        module, _, name = module.removeprefix("node:").rpartition("/")
    return Node(Kind.IMPORT, syntax_node.byte_range, name, tags=(module,))
