"""The language-independent syntax tree, reduced to the nodes that affect data flow."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import Any

Span = tuple[int, int]


class Kind(Enum):
    LITERAL = auto()  # `name` is the value of a string or number
    NAME = auto()
    FIELD = auto()  # items[0].name, or items[0]["name"]
    INDEX = auto()  # items[0][items[1]]
    CALL = auto()  # items[0](*items[1:], **fields)
    TEXT = auto()  # the items, joined or interpolated
    LIST = auto()  # the items in order
    UNION = auto()  # the value of any item
    FALLBACK = auto()  # items[0], or else the rest
    SET = auto()
    RECORD = auto()  # `fields`, and the items spread into it
    OPAQUE = auto()  # the items are evaluated, and their values go no further
    BRANCH = auto()  # the items may not run
    ASSIGN = auto()  # items[0] = items[1]
    EXTEND = auto()  # items[0] += items[1]
    LOOP = auto()  # for items[0] in items[1]: items[2:], whose values a comprehension collects
    ELEMENT = auto()  # one element of items[0]
    ITERATE = auto()  # the elements of items[0], in the order that its type defines
    MUTATION = auto()  # what the call items[0] adds to its argument at index `name`
    FUNCTION = auto()  # `fields` are the parameters, `items` the result's type, `tags` decorators
    PARAMETER = auto()  # `items` are its type and default; `tags` holds * or ** if it is variadic
    CLASS = auto()  # or a namespace; `items` are its bases
    TYPE = auto()  # `name` is an annotation
    IMPORT = auto()  # `name`, from the module tags[0]
    RETURN = auto()
    EXIT = auto()  # `name` is "yield", "raise" or "throw"
    TRY = auto()  # items are the body, the handlers and the final block


class Tag(StrEnum):
    """Values of `Node.tags` that refine a kind."""

    HASHED = auto()  # TYPE: a map or set whose iteration order is random
    SORTED = auto()  # TYPE: a map or set that iterates in key order
    SEQUENCE = auto()  # LIST: not a tuple, so its positions are not tracked
    OUTPUT = auto()  # TEXT: written to a string builder, so it is text even without words
    MUTABLE = auto()  # an argument that is passed by mutable reference
    DECLARATION = auto()  # CLASS: a type whose methods may be defined elsewhere
    EXTENSION = auto()  # CLASS: methods for the declaration of the same name


@dataclass(slots=True, eq=False)
class Node:
    kind: Kind
    span: Span
    name: str = ""
    items: list["Node"] = field(default_factory=list)
    fields: dict[str, "Node"] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    body: Callable[[], list["Node"]] = list
    """The statements of a function or class. Most are never needed, so are converted on demand."""
    block: Any = field(init=False, repr=False)
    """The enclosing `scopes.Block`. It is set when the scope is built."""


def get_dotted_name(node: Node) -> str:
    """Return `a.b.c` for a chain of fields. A root that is not a name becomes an empty string."""
    if node.kind is Kind.FIELD:
        return f"{get_dotted_name(node.items[0])}.{node.name}"
    return node.name if node.kind is Kind.NAME else ""


def get_literal(node: Node | None) -> str | None:
    return node.name if node and node.kind is Kind.LITERAL else None


def lower_first(name: str) -> str:
    return name[:1].lower() + name[1:]


def build_sequence(span: Span, items: list[Node]) -> Node:
    return Node(Kind.LIST, span, "", items, tags=(Tag.SEQUENCE,))


def build_method_call(span: Span, receiver: Node, name: str, arguments: list[Node]) -> Node:
    return Node(Kind.CALL, span, "", [Node(Kind.FIELD, span, name, [receiver]), *arguments])


def build_import(span: Span, path: str, alias: str = "") -> Node:
    """Build the statement that binds `alias`, by default the last part of `path`, to an import."""
    module, _, name = path.rpartition("/")
    items = [Node(Kind.NAME, span, alias or name), Node(Kind.IMPORT, span, name, tags=(module,))]
    return Node(Kind.ASSIGN, span, "", items)


def build_write(span: Span, builder: Node, value: Node) -> Node:
    """Build the statement that appends `value` to the string `builder`."""
    text = Node(Kind.TEXT, value.span, "", [value], tags=(Tag.OUTPUT,))
    return Node(Kind.EXTEND, span, "", [builder, text])


def build_format(span: Span, template: Node, arguments: list[Node], field: re.Pattern[str]) -> Node:
    """Interleave a format string with its arguments.

    Group 1 of `field` is a variable's name, empty for the next argument, or None for an escape.
    An argument of kind ASSIGN is a named argument.
    """
    if template.kind is not Kind.LITERAL:
        return build_method_call(span, template, "format", arguments)
    named = {a.items[0].name for a in arguments if a.kind is Kind.ASSIGN}
    remaining = iter([a.items[-1] if a.kind is Kind.ASSIGN else a for a in arguments])
    items, position = [], 0
    for match in field.finditer(template.name):
        items.append(Node(Kind.LITERAL, template.span, template.name[position : match.start()]))
        position = match.end()
        if match[1] == "":
            items.append(next(remaining, Node(Kind.OPAQUE, template.span)))
        elif match[1] and match[1] not in named:
            items.append(Node(Kind.NAME, template.span, match[1]))
    items.append(Node(Kind.LITERAL, template.span, template.name[position:]))
    return Node(Kind.TEXT, span, "", [*items, *remaining])


def is_within(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def walk_nodes(roots: Iterable[Node]) -> Iterator[Node]:
    stack = list(roots)
    while stack:
        node = stack.pop()
        yield node
        stack += node.items
        stack += node.fields.values()
