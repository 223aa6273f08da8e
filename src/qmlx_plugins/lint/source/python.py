"""Converts Python syntax to the language-independent tree."""

from typing import ClassVar

from tree_sitter import Node as SyntaxNode

from qmlx_plugins.lint.source.front_end import (
    FrontEnd,
    build_literal,
    build_subscript,
    get_children,
    get_fields,
    get_text,
)
from qmlx_plugins.lint.source.tree import Kind, Node, get_dotted_name


class PythonFrontEnd(FrontEnd):
    DIRECT_KINDS: ClassVar = {
        **dict.fromkeys(("list", "tuple", "expression_list"), Kind.LIST),
        **dict.fromkeys(("pattern_list", "tuple_pattern", "list_pattern"), Kind.LIST),
        "block": Kind.BRANCH,
        "identifier": Kind.NAME,
        "named_expression": Kind.ASSIGN,
        "return_statement": Kind.RETURN,
    }
    TRANSPARENT_TYPES: ClassVar = {
        "parenthesized_expression",
        "await",
        "list_splat",
        "dictionary_splat",
    }

    self_name = "cls"

    on_attribute = FrontEnd.convert_member
    on_assignment = on_augmented_assignment = FrontEnd.convert_assignment
    on_binary_operator = on_boolean_operator = FrontEnd.convert_binary
    on_for_statement = on_while_statement = FrontEnd.convert_loop
    on_try_statement = FrontEnd.convert_try
    on_yield = on_raise_statement = FrontEnd.convert_exit
    on_dictionary = FrontEnd.convert_record

    def get_record_key(self, node: SyntaxNode) -> str:
        is_keyword = node.parent and node.parent.type == "keyword_argument"
        return get_text(node) if is_keyword else super().get_record_key(node)

    def on_integer(self, node: SyntaxNode) -> Node:
        return build_literal(node, get_text(node))

    def on_string(self, node: SyntaxNode) -> Node:
        pieces = node.named_children[1:-1]
        if all(piece.type == "string_content" for piece in pieces):
            return build_literal(node, "".join(map(get_text, pieces)))
        return self.build_node(Kind.TEXT, node, pieces)

    def on_concatenated_string(self, node: SyntaxNode) -> Node:
        pieces = [piece for part in get_children(node) for piece in part.named_children[1:-1]]
        return self.build_node(Kind.TEXT, node, pieces)

    on_string_content = on_integer

    def on_interpolation(self, node: SyntaxNode) -> Node:
        value, format_specifier = get_fields(node, "expression", "format_specifier")
        if value and "%" in get_text(format_specifier):
            return self._build_method_call(value, value, "strftime", get_text(format_specifier))
        return self.convert_node(value) if value else self.build_node(Kind.OPAQUE, node)

    def on_subscript(self, node: SyntaxNode) -> Node:
        owner, key, *_ = get_children(node)
        if key.type == "slice":
            start, _, end = get_text(key).partition(":")
            return self._build_method_call(node, owner, "slice", start or "0", end)
        return build_subscript(node.byte_range, self.convert_node(owner), self.convert_node(key))

    def _build_method_call(
        self, syntax_node: SyntaxNode, owner: SyntaxNode, name: str, *arguments: str
    ) -> Node:
        items = [
            self.build_node(Kind.FIELD, syntax_node, [owner], name),
            *(build_literal(syntax_node, a) for a in arguments),
        ]
        return Node(Kind.CALL, syntax_node.byte_range, "", items)

    def on_call(self, node: SyntaxNode) -> Node:
        function, *_, arguments = get_children(node)
        if arguments.type != "argument_list":
            return self.build_node(Kind.CALL, node, [function, arguments])
        argument_record = self.convert_record(arguments, "name")
        if get_text(get_children(arguments)[-1] if argument_record.items else None).startswith(
            "**"
        ):
            argument_record.fields["**"] = argument_record.items.pop()
        if factory := argument_record.fields.get("default_factory"):
            return Node(Kind.CALL, factory.span, "", [factory])
        items = [self.convert_node(function), *argument_record.items]
        return Node(Kind.CALL, node.byte_range, "", items, argument_record.fields)

    def on_set(self, node: SyntaxNode) -> Node:
        items = get_children(node)
        return self.build_node(Kind.SET if len(items) > 1 else Kind.LIST, node, items)

    def on_conditional_expression(self, node: SyntaxNode) -> Node:
        return self.build_node(Kind.UNION, node, get_children(node)[::2])

    def on_list_comprehension(self, node: SyntaxNode) -> Node:
        element, *clauses = get_children(node)
        converted = self.convert_node(
            get_children(element)[-1] if element.type == "pair" else element
        )
        for clause in reversed(clauses):
            if clause.type == "for_in_clause":
                head = self.build_node(Kind.LOOP, node, get_fields(clause, "left", "right"))
                head.items.append(converted)
                converted = head
        return (
            Node(Kind.SET, converted.span, "", [converted])
            if node.type == "set_comprehension"
            else converted
        )

    on_generator_expression = on_list_comprehension
    on_set_comprehension = on_dictionary_comprehension = on_list_comprehension

    def on_as_pattern(self, node: SyntaxNode) -> Node:
        value, *_, alias = get_children(node)
        return self.build_assignment(
            node, Node(Kind.NAME, alias.byte_range, get_text(alias)), value
        )

    def on_import_statement(self, node: SyntaxNode) -> Node:
        converted, module = (
            self.build_node(Kind.OPAQUE, node),
            get_text(node.child_by_field_name("module_name")),
        )
        for child in node.children_by_field_name("name"):
            name, alias = map(get_text, get_fields(child, "name", "alias"))
            package, _, name = (name or get_text(child).partition(".")[0]).rpartition(".")
            imported = Node(Kind.IMPORT, node.byte_range, name, tags=(module or package,))
            target = Node(Kind.NAME, node.byte_range, alias or name)
            converted.items.append(Node(Kind.ASSIGN, node.byte_range, "", [target, imported]))
        return converted

    on_import_from_statement = on_import_statement

    def on_decorated_definition(self, node: SyntaxNode) -> Node:
        *decorators, definition = get_children(node)
        converted = self.convert_node(definition)
        calls = (
            call
            for decorator in decorators
            for call in map(self.convert_node, get_children(decorator))
        )
        converted.tags = tuple(
            get_dotted_name(c.items[0] if c.kind is Kind.CALL else c) for c in calls
        )
        return converted

    def on_class_definition(self, node: SyntaxNode) -> Node:
        name, bases, body = get_fields(node, "name", "superclasses", "body")
        converted = self.build_node(Kind.CLASS, node, get_children(bases), get_text(name))
        converted.body = lambda: self.convert_statements(body)
        return converted

    def on_function_definition(self, node: SyntaxNode) -> Node:
        function = self.build_function(node)
        for child in get_children(*get_fields(node, "parameters")):
            declaration = get_text(child).partition("=")[0].partition(":")[0].strip()
            if (name := declaration.lstrip("*")) not in ("self", "cls", "", "/"):
                parameter = self.add_parameter(function, child, name, *get_fields(child, "type"))
                parameter.tags = (declaration.removesuffix(name),)
        return function

    on_lambda = on_function_definition
