"""Backward data-flow analysis from an expression to the volatile values that it can contain.

Each function is summarised once, with symbolic parameters that each call substitutes. A parameter
that reaches a sink takes the arguments of every call to its function. `projection` names the fields
that will be read, so that the other fields of an object are not evaluated.
"""

import re
from collections.abc import Iterable

from qmlx_plugins.lint import rules, volatility
from qmlx_plugins.lint.source import heuristics, library_calls, sinks
from qmlx_plugins.lint.source import origins as origin_ops
from qmlx_plugins.lint.source.containers import ContainerTypes
from qmlx_plugins.lint.source.origins import (
    ALL,
    NO_FIELDS,
    TEXT,
    Op,
    Origin,
    Origins,
    Projection,
    merge_origins,
)
from qmlx_plugins.lint.source.project import Project, is_property
from qmlx_plugins.lint.source.scopes import APPEND_METHOD, Binding, attach_to_block, get_scope
from qmlx_plugins.lint.source.tree import Kind, Node, Tag, get_dotted_name, get_literal
from qmlx_plugins.lint.volatility import Volatility

_SET_TYPE = re.compile(r"(typing\.)?(frozen|Frozen|Abstract)?[sS]et(\[|$| )")
_BUILDER_RESULT_METHOD = re.compile(
    r"build|render|compile|assemble|to_?[sS]tr(ing)?|getvalue|String|Build"
)
_NON_TEXT_TYPES = ("bool", "boolean", "context.Context", "error")
_WORD = re.compile(r"[^\W\d]{2}")
_MAX_TUPLE_LENGTH = 8


class DataFlow:
    def __init__(self, project: Project) -> None:
        self._project, self._memo = project, project.memo
        self._container_types = ContainerTypes(project)

    def trace_sink(self, node: Node, is_text: bool) -> Origins:
        """Return the origins of `node` over all callers of its function."""
        return self._memo(self._trace_sink, node, is_text)

    def _trace_sink(self, node: Node, is_text: bool) -> Origins:
        """A function in a text sink is evaluated for its result. In a tool list it is a tool."""
        if not is_text:
            return self._substitute_from_callers(self.evaluate_node(node, ALL), ALL)
        return self._substitute_from_callers(self.evaluate_result(node, TEXT), TEXT)

    def is_sorted_by_callers(self, function: Node) -> bool:
        calls = self._project.find_callers(function)
        return bool(calls) and all(call.block.scope.calls.get("sort") for call in calls)

    def evaluate_node(self, node: Node, projection: Projection) -> Origins:
        return self._memo(self._evaluate_node, node, projection)

    def evaluate_result(self, node: Node, projection: Projection) -> Origins:
        """Evaluate `node` or, if it is a function, its result without its arguments."""
        functions = [d for d in self._project.find_definitions(node) if d.kind is Kind.FUNCTION]
        if not functions or node.kind in (Kind.LIST, Kind.CALL):
            return self.evaluate_node(node, projection)
        returned = [
            (f, origin) for f in functions for origin in self._summarise_function(f, projection)
        ]
        return merge_origins([(o,) for f, o in returned if o.node not in f.fields.values()])

    def _evaluate_all(self, nodes: Iterable[Node], projection: Projection) -> Origins:
        return merge_origins([self.evaluate_node(node, projection) for node in nodes])

    def _evaluate_node(self, node: Node, projection: Projection) -> Origins:
        match node.kind:
            case Kind.LITERAL:
                return self._memo(_find_placeholder_origins, node)
            case Kind.NAME | Kind.FIELD | Kind.IMPORT:
                return self._evaluate_variable(node, projection)
            case Kind.PARAMETER if not any(item.name in _NON_TEXT_TYPES for item in node.items):
                return (Origin(None, node, node.name), *self._evaluate_all(node.items, projection))
            case Kind.CALL:
                return () if sinks.is_message(node) else self._evaluate_call(node, projection)
            case Kind.LIST | Kind.RECORD:
                return () if sinks.is_message(node) else self._evaluate_collection(node, projection)
            case Kind.TEXT if _is_text(node):
                return self._memo(self._evaluate_text, node)
            case Kind.TEXT:
                return self._evaluate_all(node.items, projection)
            case Kind.UNION:
                return self._drop_insertion_order(self._evaluate_all(node.items, projection), node)
            case Kind.BRANCH:
                return self._evaluate_all(node.items[-1:], projection)
            case Kind.ITERATE:
                return merge_origins(
                    [self._evaluate_all(node.items, projection), self._get_map_order(node)]
                )
            case Kind.MUTATION:
                return self._trace_mutation(node, projection)
            case Kind.ASSIGN:
                return self._evaluate_all(node.items[1:], projection)
            case Kind.FALLBACK:
                first, *rest = node.items
                return merge_origins(
                    [
                        self.evaluate_node(first, projection),
                        origin_ops.mark_uncertain(self._evaluate_all(rest, projection)),
                    ]
                )
            case Kind.INDEX:
                key = f"#{index}" if (index := get_literal(node.items[1])) else "*"
                collection = self.evaluate_node(
                    node.items[0], origin_ops.prepend_field(key, projection)
                )
                return origin_ops.apply_step(origin_ops.apply_step(collection, key), Op.ELEMENT)
            case Kind.ELEMENT:
                return origin_ops.apply_step(self._evaluate_all(node.items, projection), Op.ELEMENT)
            case Kind.LOOP:
                return merge_origins(
                    [
                        self._evaluate_all(node.items[2:], projection),
                        self._evaluate_order(node.items[1:2]),
                    ]
                )
            case Kind.SET:
                return self._evaluate_all(node.items, projection) + _create_origins(
                    volatility.UNORDERED, node, "{...}"
                )
            case Kind.TYPE if _SET_TYPE.match(node.name):
                return _create_origins(volatility.UNORDERED, node, node.name)
        return ()

    def _evaluate_order(self, collections: Iterable[Node]) -> Origins:
        return origin_ops.apply_step(self._evaluate_all(collections, NO_FIELDS), Op.ORDER)

    def _get_map_order(self, iteration: Node) -> Origins:
        if Tag.HASHED not in self._container_types.get_tags(iteration.items[0]):
            return ()
        data, (start, end) = iteration.block.scope.module.data, iteration.items[0].span
        name = "".join(data[start:end].decode().split())[:60]
        return _create_origins(volatility.MAP_ORDER, iteration, name)

    def _drop_insertion_order(self, origins: Origins, node: Node) -> Origins:
        """A map of Go or Rust does not keep the order in which its entries were inserted."""
        is_unordered = any(o.kind and o.kind.rule is rules.UNORDERED for o in origins)
        if is_unordered and self._container_types.get_tags(node):
            return origin_ops.apply_step(origins, Op.SORT)
        return origins

    def _trace_mutation(self, mutation: Node, projection: Projection) -> Origins:
        """Return what a call adds to an argument that it receives by mutable reference."""
        call, groups = mutation.items[0], []
        for function in self._project.find_callees(call):
            for parameter in list(function.fields.values())[int(mutation.name) :][:1]:
                bindings = get_scope(function).bindings.get(parameter.name, [])
                added = merge_origins(
                    [
                        self._evaluate_binding(b, parameter, projection)
                        for b in bindings
                        if b.is_append
                    ]
                )
                groups.append(self._substitute_arguments(added, function, call, projection))
        return merge_origins(groups)

    def _evaluate_variable(self, node: Node, projection: Projection) -> Origins:
        bindings = self._project.find_bindings(node)
        groups: list[Origins] = []
        for binding in bindings:
            if binding.is_sort:
                groups = [origin_ops.apply_step(merge_origins(groups), Op.SORT)]
            else:
                groups.append(self._evaluate_binding(binding, node, projection))
        if node.kind is Kind.FIELD:
            if any(binding.is_sort for binding in bindings):  # methods run in any order
                groups = [origin_ops.apply_step(merge_origins(groups), Op.SORT)]
            owner = self.evaluate_node(
                node.items[0], origin_ops.prepend_field(node.name, projection)
            )
            groups += (
                origin_ops.apply_step(owner, node.name),
                self._evaluate_constructor_field(node, bindings, projection),
            )
        origins = self._drop_insertion_order(
            origin_ops.exclude_persistent(merge_origins(groups), node.name), node
        )
        if (
            node.kind is Kind.IMPORT
            or _is_constant(bindings)
            or origin_ops.has_volatile_value(origins)
        ):
            return origins
        return origins + heuristics.infer_from_name(node, get_dotted_name(node))

    def _evaluate_binding(self, binding: Binding, use: Node, projection: Projection) -> Origins:
        value, block = binding.value, binding.value.block
        origins = (self._summarise_function if is_property(value) else self.evaluate_node)(
            value, projection
        )
        if binding.is_append:
            loops = [loop for loop in block.loops if loop not in use.block.loops]
            if binding.order_path is not None:
                origins = merge_origins(
                    [
                        origins,
                        origin_ops.nest_in_fields(
                            self._evaluate_order(loops), binding.order_path, None
                        ),
                    ]
                )
            origins = origin_ops.interpolate_at(origins, value) if _is_text(value) else origins
        if use.kind is not Kind.FIELD or block.scope.node.kind is not Kind.FUNCTION:
            return origins
        # An attribute may have been set by any call, and perhaps only once per conversation.
        own_origins = tuple(origin for origin in origins if origin.kind)
        caller_origins = self._substitute_from_callers(
            tuple(origin for origin in origins if not origin.kind), projection
        )
        keeps_order = binding.is_append and binding.order_path == ()
        order = self._memo(self._evaluate_call_order, block.scope.node) if keeps_order else ()
        is_certain = block.runs_once or binding.is_append
        return merge_origins(
            [
                own_origins if is_certain else origin_ops.mark_uncertain(own_origins),
                origin_ops.mark_uncertain(caller_origins + order),
            ]
        )

    def _evaluate_call_order(self, method: Node) -> Origins:
        """Return the order of the loops that call `method`, which appends to an attribute."""
        loops = [loop for call in self._project.find_callers(method) for loop in call.block.loops]
        return self._substitute_from_callers(self._evaluate_order(loops), NO_FIELDS)

    def _evaluate_constructor_field(
        self, node: Node, bindings: list[Binding], projection: Projection
    ) -> Origins:
        """Evaluate a declared field from the keyword arguments that instantiate its class."""
        if (
            not bindings
            or get_dotted_name(node.items[0]) != "self"
            or node.name in origin_ops.CONTENT
        ):
            return ()
        declared = bindings[0].value
        container = declared.block.scope.node
        if container.kind is not Kind.CLASS or declared.kind not in (Kind.TYPE, Kind.UNION):
            return ()
        arguments = [
            c.fields[node.name]
            for c in self._project.find_callers(container)
            if node.name in c.fields
        ]
        return origin_ops.mark_uncertain(
            self._substitute_from_callers(self._evaluate_all(arguments, projection), projection)
        )

    def _evaluate_text(self, node: Node) -> Origins:
        return merge_origins(
            [origin_ops.interpolate_at(self.evaluate_node(i, NO_FIELDS), i) for i in node.items]
        )

    def _evaluate_collection(self, node: Node, projection: Projection) -> Origins:
        if (
            node.kind is Kind.LIST
            and Tag.SEQUENCE not in node.tags
            and 1 < len(node.items) <= _MAX_TUPLE_LENGTH
        ):
            entries = [(f"#{index}", item) for index, item in enumerate(node.items)]
            return merge_origins(
                [
                    origin_ops.nest_in_fields(self.evaluate_node(i, projection), (key,), None)
                    for key, i in entries
                ]
            )
        return merge_origins(
            [
                self._evaluate_all(node.items, projection),
                self.evaluate_fields(node.fields, projection),
            ]
        )

    def evaluate_fields(self, fields: dict[str, Node], projection: Projection) -> Origins:
        groups = [self.evaluate_node(fields["**"], projection)] if "**" in fields else []
        for key, part in fields.items():
            if key != "**" and origin_ops.is_projected(key, projection):
                origins = self.evaluate_node(part, projection[1:])
                origins = origin_ops.exclude_persistent(origins, key)
                groups.append(origin_ops.nest_in_fields(origins, (key,), part))
        return merge_origins(groups)

    def _summarise_function(self, function: Node, projection: Projection) -> Origins:
        return self._memo(self._compute_summary, function, projection)

    def _compute_summary(self, function: Node, projection: Projection) -> Origins:
        return origin_ops.exclude_persistent(
            self._evaluate_all(get_scope(function).results, projection), function.name
        )

    def _evaluate_call(self, call: Node, projection: Projection) -> Origins:
        callee, *positional = call.items
        name, targets = self._project.get_qualified_name(callee), self._project.find_callees(call)
        kind = library_calls.classify_library_call(name, call)
        if kind and set(targets).isdisjoint(self._project.find_definitions(callee)):
            kinds = [kind, volatility.DISK_ORDER] if name.endswith("listdir") else [kind]
            return merge_origins(
                [_create_origins(each, call, f"{_shorten_name(name)}()") for each in kinds]
            )
        groups = [self._evaluate_callee(target, call, projection) for target in targets]
        if callee.kind is Kind.FIELD and APPEND_METHOD.fullmatch(callee.name):  # a chained builder
            groups.append(self._evaluate_all([*callee.items, *positional], projection))
        elif callee.kind is Kind.FIELD and _BUILDER_RESULT_METHOD.fullmatch(callee.name):
            groups.append(
                origin_ops.apply_step(self._evaluate_all(callee.items, NO_FIELDS), Op.METHOD)
            )
        if not targets:
            groups.append(library_calls.evaluate_library_call(call, self, projection))
            for each in self._memo(_expand_map_call, call):
                groups += (
                    self._evaluate_order(each.items[1].items),
                    self.evaluate_node(each, projection),
                )
        is_go = call.block.scope.module.language.name == "Go"
        if call.fields if is_go else callee.name[:1].isupper():
            return merge_origins(
                [*groups, () if targets else self.evaluate_fields(call.fields, projection)]
            )
        origins = merge_origins(groups)
        guess = (
            ()
            if origin_ops.has_volatile_value(origins)
            else heuristics.infer_from_name(call, f"{callee.name}()")
        )
        # Do not infer from the name of a getter that was resolved or that takes arguments.
        is_resolved = guess and guess[0].kind != volatility.RETRIEVED and (targets or positional)
        return origins if is_resolved else origins + guess

    def _evaluate_callee(self, target: Node, call: Node, projection: Projection) -> Origins:
        """Evaluate `call` for one `target`. An instance of a class contains its arguments."""
        if target.kind is Kind.CLASS:
            constructor = self._project.find_constructor(target)
            arguments = dict(
                zip(constructor.fields if constructor else (), call.items[1:], strict=False)
            )
            for copy in get_scope(constructor).calls["assign"] if constructor else ():
                if get_dotted_name(copy.items[-1]) in arguments:  # Object.assign(this, attributes)
                    arguments["**"] = arguments[get_dotted_name(copy.items[-1])]
            return self.evaluate_fields(arguments | call.fields, projection)
        return self._substitute_arguments(
            self._summarise_function(target, projection), target, call, projection
        )

    def _substitute_arguments(
        self, origins: Origins, target: Node, call: Node, projection: Projection
    ) -> Origins:
        """Replace the parameters of the function `target` in `origins` with `call`'s arguments."""
        groups: list[Origins] = []
        for origin in origins:
            if origin.kind or origin.node.block.scope.node is not target:
                groups.append(
                    (origin._replace(runs_once=origin.runs_once or call.block.runs_once),)
                )
            else:
                argument = self._evaluate_argument(
                    origin.node, call, origin.get_argument_projection(projection)
                )
                groups.append(origin_ops.substitute_parameter(origin, argument))
        return merge_origins(groups)

    def _evaluate_argument(self, parameter: Node, call: Node, projection: Projection) -> Origins:
        names, name = list(parameter.block.scope.node.fields), parameter.name
        positional = call.items[1 + names.index(name) :]
        if "**" in parameter.tags:
            return self.evaluate_fields(
                {k: v for k, v in call.fields.items() if k not in names}, projection
            )
        if name in call.fields:
            return self.evaluate_node(call.fields[name], projection)
        if positional or "**" not in call.fields:
            return self._evaluate_all(
                positional if "*" in parameter.tags else positional[:1], projection
            )
        return origin_ops.apply_step(
            self.evaluate_node(call.fields["**"], origin_ops.prepend_field(name, projection)), name
        )

    def _substitute_from_callers(self, origins: Origins, projection: Projection) -> Origins:
        """Substitute parameters from every caller, except where message content is read."""
        groups = [tuple(origin for origin in origins if origin.kind)]
        for origin in origins:
            if not origin.kind and not any(step in origin_ops.CONTENT for step in origin.steps):
                arguments = self._memo(
                    self._evaluate_all_arguments,
                    origin.node,
                    origin.get_argument_projection(projection),
                )
                groups.append(origin_ops.substitute_parameter(origin, arguments))
        return merge_origins(groups)

    def _evaluate_all_arguments(self, parameter: Node, projection: Projection) -> Origins:
        calls = self._project.find_callers(parameter.block.scope.node)
        return merge_origins(
            [
                self._substitute_from_callers(
                    self._evaluate_argument(parameter, c, projection), projection
                )
                for c in calls
            ]
        )


def _create_origins(kind: Volatility, node: Node, name: str) -> Origins:
    return (Origin(kind, node, name, runs_once=node.block.runs_once),)


def _expand_map_call(call: Node) -> tuple[Node, ...]:
    """Build the per-element call of `items.map(function)` or `map(function, items)`."""
    callee, *positional = call.items
    sources = callee.items or positional[1:]
    if callee.name not in ("map", "flatMap") or not (positional and sources):
        return ()
    element = attach_to_block(Node(Kind.ELEMENT, call.span, "", sources[:1]), call)
    return (attach_to_block(Node(Kind.CALL, call.span, "", [positional[0], element]), call),)


def _shorten_name(name: str) -> str:
    return ".".join(re.split("[./]", name.removeprefix("self.").lstrip("."))[-2:])


def _find_placeholder_origins(node: Node) -> Origins:
    return tuple(heuristics.infer_from_placeholders(node))


def _is_constant(bindings: list[Binding]) -> bool:
    """Return whether every binding is a literal, a function, a class or an import."""
    fixed = (Kind.LITERAL, Kind.FUNCTION, Kind.CLASS, Kind.IMPORT)
    return bool(bindings) and all(
        binding.value.kind in fixed and not is_property(binding.value) for binding in bindings
    )


def _is_text(node: Node) -> bool:
    """Return whether `node` interpolates into words, rather than only joining digits."""
    parts = node.items if node.kind is Kind.TEXT else [node]
    has_words = any(part.kind is Kind.LITERAL and _WORD.search(part.name) for part in parts)
    return has_words or Tag.OUTPUT in node.tags
