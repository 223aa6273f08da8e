"""Builds a file's scopes and finds the bindings that reach each use of a name."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from qmlx_plugins.lint.source.front_end import get_children
from qmlx_plugins.lint.source.languages import LANGUAGES
from qmlx_plugins.lint.source.tree import (
    Kind,
    Node,
    Span,
    Tag,
    get_dotted_name,
    get_literal,
    is_within,
)
from qmlx_plugins.lint.source_text import Source

CONSTRUCTORS = ("__init__", "__post_init__", "constructor")
APPEND_METHOD = re.compile(
    r"_?(?i:add|append|prepend|extend|insert|push|unshift|update|set|with|register)([_A-Z]\w*)?"
    r"|setdefault|write"
)
_COUNTER = re.compile("[ijn]|idx|index|pos")
_CACHED = re.compile(r".*\b(lru_)?cache(d_property)?")
_MAX_BINDINGS = 1000
_MAX_DEPTH = 100


class Module:
    """A source file that is parsed on first use. Its spans are UTF-8 byte offsets."""

    def __init__(self, source: Source, language: str) -> None:
        self.source, self.language = source, LANGUAGES[language]
        self.error: str | None = None
        self.scopes: dict[Node, Scope] = {}

    @cached_property
    def data(self) -> bytes:
        return self.source.text.encode()

    @cached_property
    def top(self) -> "Scope":
        """The file's scope. Isolated syntax errors are skipped, as a grammar may be out of date."""
        grammar = self.language.create_front_end(self.data)
        root = grammar.parser.parse(self.data).root_node
        if root.is_error or (root.has_error and all(c.is_error for c in get_children(root))):
            name = self.language.name
            self.error = f"not valid {name}: syntax error at line {root.start_point[0] + 1}"
        node = Node(Kind.OPAQUE, (0, len(self.data)))
        node.body = lambda: [grammar.convert_node(child) for child in get_children(root)]
        return Scope(self, node, None)

    @cached_property
    def calls(self) -> dict[str, list[int]]:
        """The byte offsets at which each name may be called."""
        offsets = defaultdict(list)
        for match in re.finditer(self.language.call_pattern.encode(), self.data):
            offsets[match[1].decode()].append(match.start())
        return offsets

    @cached_property
    def _continuations(self) -> list[int]:
        return [match.start() for match in re.finditer(b"[\x80-\xbf]", self.data)]

    def to_character_span(self, span: Span) -> Span:
        start, end = (offset - bisect_left(self._continuations, offset) for offset in span)
        return start, end


class Block(NamedTuple):
    """A sequence of statements, and the collections over which its enclosing loops iterate."""

    scope: "Scope"
    span: Span
    loops: tuple[Node, ...] = ()

    @property
    def runs_once(self) -> bool:
        """Whether the block runs once per process or object. A top-level loop body does not."""
        return self.scope.runs_once and not (self.loops and self.scope.parent is None)


class Binding(NamedTuple):
    """A statement, ending at offset `end`, that assigns, appends to or sorts a variable."""

    value: Node
    end: int
    is_append: bool = False
    is_sort: bool = False
    order_path: tuple[str, ...] | None = ()
    """The fields that receive the order of the enclosing loops, or None if the order is lost."""


def get_scope(definition: Node) -> "Scope":
    """Return the scope of the body of the function or class `definition`."""
    parent: Scope = definition.block.scope
    if definition not in parent.module.scopes:
        Scope(parent.module, definition, parent)
    return parent.module.scopes[definition]


class Scope:
    """A module, class or function, excluding the bodies of nested definitions."""

    def __init__(self, module: Module, node: Node, parent: "Scope | None") -> None:
        self.module, self.node, self.parent = module, node, parent
        self.owner: Scope | None = self if node.kind is Kind.CLASS else parent and parent.owner
        """The class that `self` refers to."""
        cached = any(map(_CACHED.fullmatch, node.tags))
        is_constructor = bool(module.language.constructor_pattern.fullmatch(node.name))
        self.runs_once = node.kind is not Kind.FUNCTION or is_constructor or cached
        self.nodes: defaultdict[Kind, list[Node]] = defaultdict(list)
        self.calls: defaultdict[str, list[Node]] = defaultdict(list)
        self.bindings: dict[str, list[Binding]] = {}
        self._attribute_stores: dict[str, list[Binding]] = {}
        self.defined: set[str] = set()
        """The names that this scope assigns, excluding outer variables that it only appends to."""
        module.scopes[node] = self
        block = Block(self, node.span)
        self.depth: int = parent.depth + 1 if parent else 0
        try:
            for parameter in node.fields.values():
                self._read_node(parameter, block)
            if self.depth > _MAX_DEPTH:
                raise RecursionError
            for statement in node.body():
                self._read_node(statement, block)
        except RecursionError:
            module.error = "nested too deeply to check"
        for bindings in self.bindings.values():
            bindings.sort(key=lambda binding: binding.end)
        self.inner = sorted(
            self.nodes[Kind.FUNCTION] + self.nodes[Kind.CLASS], key=_get_start_offset
        )

    @property
    def results(self) -> list[Node]:
        exits = (node for node in self.nodes[Kind.EXIT] if node.name == "yield")
        return [value for node in (*self.nodes[Kind.RETURN], *exits) for value in node.items]

    def find_scopes_at(self, offsets: Sequence[int]) -> Iterator["Scope"]:
        """Yield this scope and the nested scopes that contain any of the ascending `offsets`."""
        yield self
        groups: defaultdict[Node, list[int]] = defaultdict(list)
        for offset in offsets:
            index = bisect_right(self.inner, offset, key=_get_start_offset)
            if index and offset < self.inner[index - 1].span[1]:
                groups[self.inner[index - 1]].append(offset)
        for definition, inside in groups.items():
            yield from get_scope(definition).find_scopes_at(inside)

    def find_reaching_bindings(self, name: str, use: Span | None = None) -> list[Binding]:
        """Return the bindings of `name` that reach `use`, or the end of the scope, in order."""
        bindings, reaching = self.bindings.get(name, []), []
        last = bisect_right(bindings, use[0], key=lambda b: b.end) if use else len(bindings)
        for index in range(last - 1, max(-1, last - 1 - _MAX_BINDINGS), -1):
            reaching.append(binding := bindings[index])
            if not binding.is_append and is_within(use or self.node.span, binding.value.block.span):
                break
        return reaching[::-1]

    def resolve_name(self, name: str, use: Span | None = None) -> list[Binding]:
        local_bindings, outer = self.find_reaching_bindings(name, use), self.parent
        if name in self.defined:
            return local_bindings or [
                b for b in self.bindings[name] if b.value.kind is Kind.FUNCTION
            ]
        while outer and outer.node.kind is Kind.CLASS and "namespace" not in outer.node.tags:
            outer = outer.parent
        return outer.resolve_name(name) + local_bindings if outer else local_bindings

    def find_attribute_stores(self, name: str) -> list[Binding]:
        """Return the statements in this class's methods that store into `self.name`."""
        if name not in self._attribute_stores:
            # Methods that do not mention the name stay unconverted. Go changes its initial's case.
            find, suffix = self.module.data.find, name[1:].encode()
            methods = [m for m in self.nodes[Kind.FUNCTION] if find(suffix, *m.span) >= 0]
            stores = (get_scope(method).bindings.get(f"self.{name}", []) for method in methods)
            self._attribute_stores[name] = list(chain.from_iterable(stores))
        return self._attribute_stores[name]

    def _read_node(self, node: Node, block: Block) -> None:
        node.block, kind = block, node.kind
        self.nodes[kind].append(node)
        if kind is Kind.LOOP and len(node.items) > 1:
            return self._read_loop(node, block)
        inner_block = block._replace(span=node.span) if kind is Kind.BRANCH else block
        for item in node.items:
            self._read_node(item, inner_block)
        if kind is not Kind.FUNCTION:
            for item in node.fields.values():
                self._read_node(item, inner_block)
        if kind in (Kind.FUNCTION, Kind.CLASS, Kind.PARAMETER):
            self._bind_target(Node(Kind.NAME, node.span, node.name), Binding(node, node.span[0]))
        elif kind in (Kind.ASSIGN, Kind.EXTEND):
            value, is_append = node.items[-1], kind is Kind.EXTEND
            is_count = value.kind is Kind.OPAQUE or value.name.isdecimal()  # the same in any order
            binding = Binding(value, node.span[1], is_append, order_path=None if is_count else ())
            self._bind_target(node.items[0], binding)
        elif kind is Kind.CALL:
            self._read_call(node)

    def _read_loop(self, loop: Node, outside: Block) -> None:
        target, source, *body = loop.items
        block = Block(self, loop.span, (*outside.loops, source))
        self._read_node(source, outside)
        for node in (target, *body):
            self._read_node(node, block)
        element = attach_to_block(Node(Kind.ELEMENT, source.span, "", [source]), target)
        self._bind_target(target, Binding(element, loop.span[0]))

    def _read_call(self, call: Node) -> None:
        callee, *arguments = call.items
        self.calls[callee.name].append(call)
        for index, argument in enumerate(arguments):
            if Tag.MUTABLE in argument.tags:
                mutation = attach_to_block(Node(Kind.MUTATION, call.span, str(index), [call]), call)
                self._bind_target(argument, Binding(mutation, call.span[1], is_append=True))
        if callee.name == "shuffle" and arguments:
            self._bind_target(arguments[0], Binding(call, call.span[1], is_append=True))
        elif callee.kind is Kind.FIELD and callee.name == "sort":
            self._bind_target(
                callee.items[0], Binding(call, call.span[1], is_append=True, is_sort=True)
            )
        elif callee.kind is Kind.FIELD and APPEND_METHOD.fullmatch(callee.name):
            has_key = arguments[1:] and not (get_literal(arguments[0]) or "0").isdecimal()
            if (callee.name in ("set", "setdefault") and arguments[1:]) or (
                callee.name == "insert" and has_key
            ):
                value = Node(Kind.RECORD, call.span, "", [], {arguments[0].name: arguments[1]})
            elif callee.name == "update":
                value = Node(Kind.RECORD, call.span, "", arguments, call.fields)
            else:
                value = Node(Kind.UNION, call.span, "", [*arguments, *call.fields.values()])
            order_path = None if callee.name.startswith(("Set", "set_", "With", "with")) else ()
            binding = Binding(
                attach_to_block(value, call), call.span[1], is_append=True, order_path=order_path
            )
            self._bind_target(callee.items[0], binding)

    def _bind_target(self, target: Node, binding: Binding) -> None:
        """Bind each name in `target`. A store to a field or an index counts as an append."""
        value, name = binding.value, get_dotted_name(target)
        if target.kind is Kind.NAME or (
            target.kind is Kind.FIELD and name == f"self.{target.name}"
        ):
            self.bindings.setdefault(name, []).append(binding)
            if not binding.is_append:
                self.defined.add(name)
        elif target.kind is Kind.FIELD:
            record = attach_to_block(
                Node(Kind.RECORD, value.span, "", [], {target.name: value}), value
            )
            inner_path = binding.order_path if binding.is_append else None
            path = None if inner_path is None else (target.name, *inner_path)
            self._bind_target(
                target.items[0], binding._replace(value=record, is_append=True, order_path=path)
            )
        elif target.kind is Kind.INDEX:
            is_map_store = self.module.language.name == "Go" and not _COUNTER.fullmatch(
                target.items[1].name
            )
            path = None if is_map_store and not binding.is_append else binding.order_path
            self._bind_target(target.items[0], binding._replace(is_append=True, order_path=path))
        elif target.kind is Kind.CALL and target.items[0].kind is Kind.FIELD:
            self._bind_target(target.items[0].items[0], binding._replace(is_append=True))
        elif target.kind in (Kind.LIST, Kind.RECORD) and not binding.is_append:
            positional = {f"#{index}": item for index, item in enumerate(target.items)}
            for key, part in (positional | target.fields).items():
                element = attach_to_block(Node(Kind.FIELD, part.span, key, [value]), value)
                self._bind_target(part, binding._replace(value=element))


def _get_start_offset(node: Node) -> int:
    return node.span[0]


def attach_to_block(node: Node, sibling: Node) -> Node:
    """Place the synthetic `node` in the block of `sibling`."""
    node.block = sibling.block
    return node
