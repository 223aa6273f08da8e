"""Converts Rust syntax to the language-independent tree."""

import re
from itertools import groupby
from typing import ClassVar

from tree_sitter import Node as SyntaxNode
from tree_sitter import Parser, Range

from qmlx_plugins.lint.source import tree
from qmlx_plugins.lint.source.front_end import FrontEnd, get_children, get_fields, get_text
from qmlx_plugins.lint.source.tree import Kind, Node, Tag

_TYPE_PREFIX = (
    r"(&('\w+ )?(mut )?|(\w+::)*(Arc|Rc|Box|Option|Result|RwLock|Mutex|RefCell|Lazy\w*|\w+Guard)"
    r"<\s*('\w+, )?)*(\w+::)*"
)
_IDENTITY_FUNCTION = re.compile(r"Some|Ok|(\w+::)*(Box|Arc|Rc|Mutex|RwLock)::new|String::from")
_IDENTITY_METHOD = re.compile(
    r"(as|to|into)_(ref|mut|str|deref|slice|string|owned|vec)|into|cloned?|copied|collect|flatten"
    r"|unwrap(_or_default)?|ok|lock|read|write|borrow(_mut)?|rev"
)
_FILTER_METHOD = re.compile(r"filter|take|skip|expect|map_err|ok_or(_else)?|(with_)?context")
_MAP_METHODS = ("map", "filter_map", "flat_map", "and_then", "for_each")
_MACRO = re.compile(r"(\w+::)*(json|vec|concat|indoc|context|(format\w*)|(write\w*))")
_FORMAT_FIELD = re.compile(r"\{\{|\}\}|\{(\w*)(?::[^{}]*)?\}")


class RustFrontEnd(FrontEnd):
    DIRECT_KINDS: ClassVar = {
        **dict.fromkeys(("tuple_expression", "tuple_pattern", "closure_parameters"), Kind.LIST),
        **dict.fromkeys(("block", "while_expression", "loop_expression"), Kind.BRANCH),
        **dict.fromkeys(("identifier", "type_identifier", "field_identifier"), Kind.NAME),
        **dict.fromkeys(("self", "shorthand_field_identifier"), Kind.NAME),
        "array_expression": Kind.UNION,
        "return_expression": Kind.RETURN,
        "assignment_expression": Kind.ASSIGN,
        "compound_assignment_expr": Kind.EXTEND,
    }
    TRANSPARENT_TYPES: ClassVar = {
        *("parenthesized_expression", "await_expression", "try_expression", "unary_expression"),
        *("type_cast_expression", "generic_function", "generic_type", "else_clause", "ref_pattern"),
        *("match_pattern", "or_pattern", "async_block", "unsafe_block", "parameter"),
    }
    HASH_TYPE = re.compile(rf"{_TYPE_PREFIX}(Hash|Dash)(Map|Set)\b")
    SORTED_TYPE = re.compile(rf"{_TYPE_PREFIX}BTree(Map|Set)\b")

    on_binary_expression = FrontEnd.convert_binary
    on_index_expression = FrontEnd.convert_subscript
    on_field_expression = FrontEnd.convert_member
    on_string_literal = on_raw_string_literal = FrontEnd.convert_string
    on_reference_expression = on_mut_pattern = on_reference_pattern = FrontEnd.convert_reference
    on_let_declaration = on_let_condition = on_field_declaration = FrontEnd.convert_assignment
    on_const_item = on_static_item = on_type_item = FrontEnd.convert_assignment

    def on_expression_statement(self, node: SyntaxNode) -> Node:
        """An expression without a semicolon is the value of its block."""
        has_value = node.children[-1].type != ";"
        return self.build_node(Kind.UNION if has_value else Kind.OPAQUE, node, get_children(node))

    def on_tuple_struct_pattern(self, node: SyntaxNode) -> Node:
        variant, *items = get_children(node)
        is_value = len(items) == 1 and get_text(variant) != "Err"
        return self.convert_node(items[0]) if is_value else self.build_node(Kind.OPAQUE, node)

    def on_scoped_identifier(self, node: SyntaxNode) -> Node:
        """`Type::name` is a member of a class, and `module::name` is an import."""
        module, _, name = get_text(node).replace("::", "/").rpartition("/")
        if module.rpartition("/")[2][:1].isupper():
            return self.convert_member(node)
        return Node(Kind.IMPORT, node.byte_range, name, tags=(module,))

    on_scoped_type_identifier = on_scoped_identifier

    def on_use_declaration(self, node: SyntaxNode, prefix: str = "") -> Node:
        if node.type in ("use_declaration", "use_list", "scoped_use_list"):
            prefix += f"{get_text(path)}::" if (path := node.child_by_field_name("path")) else ""
            inner = get_children(node) if node.type == "use_list" else get_children(node)[-1:]
            imports = [self.on_use_declaration(c, prefix) for c in inner if c.type != "self"]
            return self.build_node(Kind.OPAQUE, node, imports)
        full_path, _, alias = (prefix + get_text(node)).replace("::", "/").partition(" as ")
        return tree.build_import(node.byte_range, full_path, alias)

    def on_struct_expression(self, node: SyntaxNode) -> Node:
        name, *rest = get_children(node)
        is_pattern = node.type == "struct_pattern"
        value = self.build_node(Kind.RECORD if is_pattern else Kind.CALL, node, [name])
        for entry in rest if is_pattern else get_children(rest[-1]):
            if inner := get_children(entry):
                key = "**" if entry.type == "base_field_initializer" else get_text(inner[0])
                value.fields[key] = self.convert_node(inner[-1])
        value.items = [] if is_pattern else value.items
        return value

    on_struct_pattern = on_struct_expression

    def on_call_expression(self, node: SyntaxNode) -> Node:
        function, arguments = get_children(node)[0], get_children(get_children(node)[-1])
        if function.type.endswith("identifier"):
            if (types := self.convert_annotation(function))[0].tags:  # HashMap::new()
                return types[0]
            if arguments and _IDENTITY_FUNCTION.fullmatch(get_text(function)):
                return self.convert_node(arguments[0])
            return self.build_node(Kind.CALL, node, [function, *arguments])
        value = self._convert_method_call(node, self.convert_node(function), arguments)
        types = self.convert_annotation(*get_children(*get_fields(function, "type_arguments"))[:1])
        return self.build_node(Kind.UNION, node, [value, *types]) if types else value

    def _convert_method_call(self, node: SyntaxNode, callee: Node, nodes: list[SyntaxNode]) -> Node:
        name, receiver = callee.name, (callee.items or [callee])[0]
        if (_FILTER_METHOD if nodes else _IDENTITY_METHOD).fullmatch(name):
            return receiver
        if re.fullmatch(r"(into_)?(iter|keys|values)(_mut)?|drain", name):
            return self.build_node(Kind.ITERATE, node, [receiver])
        parameters, body = get_fields(nodes[0] if nodes else node, "parameters", "body")
        if name in _MAP_METHODS and (targets := get_children(parameters)):
            return self.build_node(Kind.LOOP, node, [targets[0], receiver, body])
        if name in ("unwrap_or", "unwrap_or_else", "or_else") and nodes:
            return self.build_node(Kind.FALLBACK, node, [receiver, body or nodes[0]])
        if name == "push_str" and nodes:
            return tree.build_write(node.byte_range, receiver, self.convert_node(nodes[0]))
        callee.name = "sort" if re.match("sort(ed)?(_by|_unstable|$)", name) else name
        return self.build_node(Kind.CALL, node, [callee, *nodes])

    def on_macro_invocation(self, node: SyntaxNode) -> Node:
        if not (macro := _MACRO.fullmatch(get_text(node.children[0]))):
            return self.build_node(Kind.OPAQUE, node)
        arguments = [*map(self._convert_tokens, _split_arguments(node.children[-1]))]
        target = arguments.pop(0) if macro[4] and arguments[1:] else None
        if not (target or (macro[3] and arguments)):
            return tree.build_sequence(node.byte_range, arguments)
        value = tree.build_format(node.byte_range, arguments[0], arguments[1:], _FORMAT_FIELD)
        return tree.build_write(node.byte_range, target, value) if target else value

    def _convert_tokens(self, tokens: list[SyntaxNode]) -> Node:
        """Convert a macro's argument, which tree-sitter leaves unparsed: JSON or an expression."""
        tokens = tokens[2:] if tokens[2:] and tokens[1].type == "=>" else tokens  # key => value
        first, span = tokens[0], (tokens[0].start_byte, tokens[-1].end_byte)
        if len(tokens) == 1 and first.type != "token_tree":
            return self.convert_node(first)
        if len(tokens) == 1 and first.children[0].type != "(":
            entries = _split_arguments(first)
            if first.children[0].type == "[":
                return tree.build_sequence(span, [*map(self._convert_tokens, entries)])
            fields = {get_text(e[0]).strip('"'): self._convert_tokens(e[2:] or e) for e in entries}
            return Node(Kind.RECORD, span, "", [], fields)
        size = len(self.data)  # a semicolon after the end of the file preserves the offsets
        ranges = [Range((0, s[0]), (0, s[1]), *s) for s in (span, (size, size + 1))]
        parsed = Parser(self.parser.language, included_ranges=ranges).parse(self.data + b";")
        inner = [c for c in get_children(parsed.root_node)[:1] if c.type == "expression_statement"]
        return self.convert_node(get_children(inner[0])[0]) if inner else Node(Kind.OPAQUE, span)

    def on_if_expression(self, node: SyntaxNode) -> Node:
        branch = self.build_node(Kind.BRANCH, node, get_fields(node, "condition", "consequence"))
        return self.build_node(Kind.UNION, node, [*get_fields(node, "alternative"), branch])

    def on_match_expression(self, node: SyntaxNode) -> Node:
        """The matched value is stored in a temporary variable, which each arm's pattern reads."""
        subject, *_, body = get_children(node)
        name = f"match@{node.start_byte}"
        stored = self.build_assignment(subject, Node(Kind.NAME, subject.byte_range, name), subject)
        items = [self.build_node(Kind.OPAQUE, subject, [stored])]
        for arm in get_children(body):
            if pattern := arm.child_by_field_name("pattern"):
                value = Node(Kind.NAME, pattern.byte_range, "" if pattern.text == b"None" else name)
                store = self.build_node(Kind.ASSIGN, pattern, [pattern, value])
                items.append(self.build_node(Kind.BRANCH, arm, [store, *get_fields(arm, "value")]))
        return self.build_node(Kind.UNION, node, items)

    def on_for_expression(self, node: SyntaxNode) -> Node:
        return self.build_iteration(node, *get_fields(node, "pattern", "value", "body"))

    def on_mod_item(self, node: SyntaxNode) -> Node:
        is_test = re.search(r"cfg\(.*\btest\b", get_text(node.prev_named_sibling)[:200])
        members = [] if is_test else get_children(*get_fields(node, "body"))
        return self.build_node(Kind.OPAQUE, node, members)

    def on_impl_item(self, node: SyntaxNode) -> Node:
        name, type_node, trait, body = get_fields(node, "name", "type", "trait", "body")
        class_name = get_text(name or type_node).partition("<")[0].rpartition("::")[2]
        tag = Tag.DECLARATION if name else Tag.EXTENSION
        return self.build_class(node, class_name, [trait], get_children(body), tag)

    on_struct_item = on_trait_item = on_enum_item = on_impl_item

    def on_function_item(self, node: SyntaxNode) -> Node:
        function, body = self.build_function(node), node.child_by_field_name("body")
        for child in get_children(*get_fields(node, "parameters")):
            pattern, type_node = get_fields(child, "pattern", "type")
            if child.type != "self_parameter" and get_text(pattern) != "self":
                self.add_parameter(function, child, get_text(pattern or child), type_node)
        function.body = lambda: [self.build_node(Kind.RETURN, body, [body])] if body else []
        return function

    on_function_signature_item = on_closure_expression = on_function_item


def _split_arguments(token_tree: SyntaxNode) -> list[list[SyntaxNode]]:
    tokens = [token for token in token_tree.children[1:-1] if not token.is_extra]
    groups = groupby(tokens, key=lambda token: token.type == ",")
    return [list(group) for is_comma, group in groups if not is_comma]
