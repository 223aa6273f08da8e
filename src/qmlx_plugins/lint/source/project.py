"""Resolves names, calls and callers across the files of one language.

Only the files that define or call a requested name are parsed.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence
from itertools import islice

from qmlx_plugins.lint.source.index import (
    MAX_AMBIGUOUS_FILES,
    MAX_FILES,
    FileIndex,
    get_module_path,
)
from qmlx_plugins.lint.source.memo import Memo
from qmlx_plugins.lint.source.origins import is_tuple_index
from qmlx_plugins.lint.source.scopes import CONSTRUCTORS, Binding, Module, Scope, get_scope
from qmlx_plugins.lint.source.tree import Kind, Node, Tag, get_dotted_name
from qmlx_plugins.support.text import split_words

Nodes = tuple[Node, ...]

_MAX_DEFINITIONS = 16
_MAX_IMPLEMENTATION_FILES = 12
# Methods of built-in types. A receiver of unknown class is assumed to be of such a type.
_BUILTIN_METHOD = re.compile(
    r"to(Locale)?(ISO|Date|Time|UTC)?String|to(JSON|Fixed|Sorted|Reversed|(Low|Upp)erCase)|valueOf"
    r"|get(UTC)?(Time|Date|Day|Month|FullYear|Hours|Minutes|Seconds)|(starts|ends)(With|_with)"
    r"|(trim|pad)_?([sS]tart|[eE]nd)|replaceAll|flatMap|forEach|findLast|charAt|is_empty|read_text"
    r"|to_(string|str|lowercase|uppercase)|as_posix|format_map|WriteString"
)


class Project:
    def __init__(self, modules: Sequence[Module]) -> None:
        self.memo = Memo(100_000 + sum(len(module.source.text) for module in modules) // 8)
        self._index = FileIndex(modules)

    def find_bindings(self, node: Node) -> list[Binding]:
        """Return the statements that assign to the name, import or member `node`."""
        scope: Scope = node.block.scope
        language = scope.module.language.name
        if node.kind is Kind.NAME:
            bindings = scope.resolve_name(node.name, node.span)
            # A Go package spans files, and Rust has wildcard imports.
            return bindings or (
                self._resolve_import(node, "") if language in ("Go", "Rust") else []
            )
        if node.kind is Kind.IMPORT:
            return self._resolve_import(node, node.tags[0]) if language != "Go" else []
        owner, bindings = node.items[0], []
        for container in self.find_definitions(owner):
            if container.kind is Kind.IMPORT:
                path = "/".join(filter(None, (*container.tags[:1], container.name)))
                bindings += self._resolve_import(node, path)
            elif container.kind is Kind.CLASS:
                bindings += self._find_members(
                    container, node.name, include_stores=get_dotted_name(owner) == "self"
                )
        return bindings

    def get_qualified_name(self, node: Node) -> str:
        """Return the dotted name of `node`, with an import alias replaced by the original."""
        if node.kind is Kind.FIELD:
            return f"{self.get_qualified_name(node.items[0])}.{node.name}"
        bindings = (
            node.block.scope.resolve_name(node.name, node.span) if node.kind is Kind.NAME else []
        )
        first = bindings[0].value if bindings else node
        if first.kind is not Kind.IMPORT:
            return "_" if bindings and node.name == "time" else get_dotted_name(node)
        return f"{first.tags[0].removeprefix('node:')}.{first.name}".lstrip(".")

    def _resolve_import(self, node: Node, module_path: str) -> list[Binding]:
        importer, name = node.block.scope.module, node.name
        if importer.language.name == "Go" and module_path:
            name = name[:1].upper() + name[1:]
        file = self._index.find_exporting_file(name, module_path, importer)
        return file.top.find_reaching_bindings(name) if file else []

    def _find_members(self, container: Node, name: str, include_stores: bool) -> list[Binding]:
        """Return the bindings of a class member. `include_stores` adds assignments in methods."""
        bindings = []
        for ancestor in self.memo(self._find_ancestors, container):
            scopes = [get_scope(part) for part in self.memo(self._find_class_parts, ancestor)]
            for scope in scopes:
                bindings += scope.find_reaching_bindings(name) + (
                    scope.find_attribute_stores(name) if include_stores else []
                )
            if any(name in scope.defined for scope in scopes):
                break
        return bindings

    def _find_class_parts(self, part: Node) -> Nodes:
        """Return the declaration of a Go or Rust type, followed by the parts that add methods."""
        if Tag.DECLARATION not in part.tags and Tag.EXTENSION not in part.tags:
            return (part,)
        name, module = part.name, part.block.scope.module
        if Tag.EXTENSION in part.tags:
            file = self._index.find_declaring_file(name, module) or module
            declarations = [c for c in _get_classes(file, name) if Tag.DECLARATION in c.tags]
            return self.memo(self._find_class_parts, declarations[0]) if declarations else (part,)
        files = self._index.get_extension_files(name)
        files = [f for f in files if self._index.find_declaring_file(name, f) is module]
        classes = [c for file in dict.fromkeys([module, *files]) for c in _get_classes(file, name)]
        return (part, *(c for c in classes if Tag.EXTENSION in c.tags))

    def _find_ancestors(self, container: Node) -> Nodes:
        parts = self.memo(self._find_class_parts, container)
        bases = _filter_by_kind(
            self._resolve_all(base for part in parts for base in part.items), Kind.CLASS
        )
        return _limit_definitions(
            [container, *(a for base in bases for a in self.memo(self._find_ancestors, base))]
        )

    def find_definitions(self, node: Node) -> Nodes:
        """Return the functions, classes, records and modules to which `node` may refer.

        An instance resolves to its class, and a list to its elements.
        """
        return self.memo(self._compute_definitions, node)

    def _resolve_all(self, nodes: Iterable[Node]) -> Nodes:
        return _limit_definitions(
            [definition for node in nodes for definition in self.find_definitions(node)]
        )

    def _resolve_bindings(self, bindings: list[Binding]) -> Nodes:
        return self._resolve_all([binding.value for binding in bindings if not binding.is_append])

    def _compute_definitions(self, node: Node) -> Nodes:
        scope = node.block.scope
        match node.kind:
            case Kind.FUNCTION | Kind.RECORD:
                return (node,)
            case Kind.CLASS:
                return self.memo(self._find_class_parts, node)[:1]
            case Kind.NAME if node.name in ("self", "Self", "super") and scope.owner:
                owner = scope.owner.node
                return self._resolve_all(owner.items if node.name == "super" else [owner])
            case Kind.NAME:
                return self._resolve_bindings(self.find_bindings(node))
            case Kind.IMPORT:
                return self._resolve_bindings(self.find_bindings(node)) or (node,)
            case Kind.TYPE if not node.items:
                names = re.findall(r"\b[A-Z]\w+", node.name)
                return self._resolve_bindings(
                    [binding for name in names for binding in scope.resolve_name(name)]
                )
            case Kind.TYPE:
                return _filter_by_kind(self._resolve_all(node.items), Kind.CLASS)
            case Kind.FIELD:
                return self._resolve_field(node)
            case Kind.CALL:
                return self._resolve_call(node)
            case Kind.INDEX | Kind.ELEMENT:
                return self._resolve_elements(node.items[0])
            case Kind.BRANCH | Kind.LOOP:
                return self._resolve_all(node.items[-1:])
            case Kind.UNION | Kind.FALLBACK | Kind.LIST | Kind.PARAMETER | Kind.ITERATE:
                return self._resolve_all(node.items)
        return ()

    def _resolve_field(self, node: Node) -> Nodes:
        owners = self.find_definitions(node.items[0])
        if is_tuple_index(node.name):
            return owners
        members = [
            b
            for c in _filter_by_kind(owners, Kind.CLASS)
            for b in self._find_members(c, node.name, True)
        ]
        record_values = [
            r.fields[node.name]
            for r in _filter_by_kind(owners, Kind.RECORD)
            if node.name in r.fields
        ]
        definitions = self._resolve_bindings(
            members or self.find_bindings(node)
        ) + self._resolve_all(record_values)
        if not definitions and get_dotted_name(node.items[0]) == "self":
            definitions = self._find_injected(members)
        return _limit_definitions(
            [
                d
                for f in definitions
                for d in (self._resolve_return_value(f) if is_property(f) else [f])
            ]
        )

    def _find_injected(self, bindings: list[Binding]) -> Nodes:
        """Resolve an untyped attribute from the arguments that a constructor or method stores."""
        values = [v for b in bindings for v in (b.value.items if b.is_append else [b.value])]
        names = _filter_by_kind(values[:_MAX_DEFINITIONS], Kind.NAME)
        arguments = []
        for parameter in _filter_by_kind(
            (b.value for n in names for b in self.find_bindings(n)), Kind.PARAMETER
        ):
            function = parameter.block.scope.node
            index = list(function.fields).index(parameter.name) + 1
            for call in self.find_callers(function)[:_MAX_DEFINITIONS]:
                keyword = call.fields.get(parameter.name)
                arguments += [keyword] if keyword else call.items[index : index + 1]
        return self._resolve_all([*values[:_MAX_DEFINITIONS], *arguments])

    def _resolve_elements(self, table: Node) -> Nodes:
        definitions = self.find_definitions(table)
        record_values = [
            part
            for record in _filter_by_kind(definitions, Kind.RECORD)
            for part in record.fields.values()
        ]
        return self._resolve_all(record_values) if record_values else definitions

    def _resolve_call(self, call: Node) -> Nodes:
        callee = call.items[0]
        if targets := self.find_callees(call):
            return _limit_definitions(
                [
                    d
                    for t in targets
                    for d in (self._resolve_return_value(t) or _filter_by_kind([t], Kind.CLASS))
                ]
            )
        if callee.kind is Kind.FIELD and callee.name in ("get", "items", "values", "entries"):
            return self._resolve_elements(
                call.items[-1] if get_dotted_name(callee.items[0]) == "Object" else callee.items[0]
            )
        if callee.kind is Kind.FIELD and callee.name in ("filter", "find", "sort", "toSorted"):
            return self.find_definitions(callee.items[0])
        if callee.name in ("map", "flatMap", "then"):
            return _limit_definitions(
                [
                    d
                    for f in self._resolve_all(call.items[1:2])
                    for d in self._resolve_return_value(f)
                ]
            )
        if callee.name == "partial":
            return self._resolve_all(call.items[1:2])
        return _filter_by_kind(call.items[1:], Kind.FUNCTION)

    def _resolve_return_value(self, function: Node) -> Nodes:
        if function.kind is not Kind.FUNCTION:
            return ()
        declared = _filter_by_kind(self._resolve_all(function.items), Kind.CLASS)
        return declared or self._resolve_all(get_scope(function).results)

    def find_callees(self, call: Node) -> Nodes:
        return self.memo(self._compute_callees, call)

    def _compute_callees(self, call: Node) -> Nodes:
        """If the receiver's class is unknown or abstract, methods are matched by name."""
        callee = call.items[0]
        targets = _filter_by_kind(self.find_definitions(callee), Kind.FUNCTION, Kind.CLASS)
        if callee.kind is not Kind.FIELD:
            return targets
        if any(target.kind is Kind.CLASS or get_scope(target).results for target in targets):
            return targets
        if targets and Tag.DECLARATION in targets[0].block.scope.node.tags:
            return targets + self.memo(self._find_implementations, targets[0])
        if len(split_words(callee.name)) < 2 or _BUILTIN_METHOD.fullmatch(callee.name):
            return targets
        files = self._index.get_method_files(callee.name)
        if len(files) > MAX_AMBIGUOUS_FILES or callee.items[0].kind in (Kind.LITERAL, Kind.TEXT):
            return targets
        return _limit_definitions([*targets, *self.memo(_find_methods, callee.name, *files)])

    def _find_implementations(self, signature: Node) -> Nodes:
        """Return the methods that implement a method of a Go interface or a Rust trait."""
        scope, files = signature.block.scope, self._index.get_method_files(signature.name)
        if scope.module.language.name == "Rust":
            files = [f for f in files[: MAX_FILES**2] if f"{scope.node.name} for " in f.source.text]
        if len(files) > _MAX_IMPLEMENTATION_FILES:
            return ()
        methods = self.memo(_find_methods, signature.name, *files)
        return _limit_definitions([m for m in methods if len(m.fields) == len(signature.fields)])

    def find_constructor(self, container: Node) -> Node | None:
        members = (
            b.value for name in CONSTRUCTORS for b in self._find_members(container, name, False)
        )
        return next((m for m in members if m.kind is Kind.FUNCTION and m.fields), None)

    def find_callers(self, target: Node) -> Nodes:
        return self.memo(self._compute_callers, target)

    def _compute_callers(self, target: Node) -> Nodes:
        scope = target.block.scope
        if target.name in CONSTRUCTORS and scope.owner:
            return self.find_callers(scope.owner.node)
        if not target.name:
            return ()
        calling = (
            [] if scope.node.kind is Kind.FUNCTION else self._index.get_calling_files(target.name)
        )
        files: Iterable[Module] = calling
        if len(calling) > MAX_FILES:
            qualifier = scope.node.name or posixpath.basename(
                get_module_path(scope.module.source.path)
            )
            files = (
                file for file in islice(calling, MAX_FILES**2) if qualifier in file.source.text
            )
        searches = [
            (f, target.name) for f in dict.fromkeys([scope.module, *islice(files, MAX_FILES)])
        ]
        searches += [(scope.module, "Self")] if Tag.DECLARATION in target.tags else []
        calls = []
        for file, name in searches:
            offsets = file.calls.get(name, [])[: MAX_FILES**2]
            calls += [c for scope in file.top.find_scopes_at(offsets) for c in scope.calls[name]]
        return tuple([call for call in calls if target in self.find_callees(call)])


def _get_classes(file: Module, name: str) -> Nodes:
    return _filter_by_kind(
        (binding.value for binding in file.top.bindings.get(name, [])), Kind.CLASS
    )


def _find_methods(name: str, *files: Module) -> Nodes:
    """Return the functions called `name` in the top-level classes and objects of `files`."""
    classes = [c for file in files for c in file.top.nodes[Kind.CLASS][: MAX_FILES**2]]
    records = [r for file in files for r in file.top.nodes[Kind.RECORD] if name in r.fields]
    members = [b.value for c in classes for b in get_scope(c).find_reaching_bindings(name)]
    return _filter_by_kind([*members, *(record.fields[name] for record in records)], Kind.FUNCTION)


def is_property(node: Node) -> bool:
    return node.kind is Kind.FUNCTION and any(tag.endswith("property") for tag in node.tags)


def _filter_by_kind(nodes: Iterable[Node], *kinds: Kind) -> Nodes:
    return tuple(node for node in nodes if node.kind in kinds)


def _limit_definitions(nodes: list[Node]) -> Nodes:
    return tuple(dict.fromkeys(nodes))[:_MAX_DEFINITIONS]
