"""Models the results of common library functions that the project does not define."""

import re
from collections.abc import Callable
from typing import Protocol

from qmlx_plugins.chat.rules import Cadence
from qmlx_plugins.lint import volatility
from qmlx_plugins.lint.source import origins as origin_ops
from qmlx_plugins.lint.source.origins import (
    ALL,
    CADENCE_BY_ACCESSOR,
    NO_FIELDS,
    Op,
    Origins,
    Projection,
    merge_origins,
)
from qmlx_plugins.lint.source.tree import Kind, Node, get_dotted_name, get_literal, lower_first
from qmlx_plugins.lint.volatility import Volatility
from qmlx_plugins.support.text import split_words

_CLOCKS = re.compile(r"Date|(.*\.)?(moment|dayjs)|time\.(ctime|asctime|localtime|gmtime)")
_PASS_THROUGH_FUNCTIONS = {
    *("list", "tuple", "dict", "enumerate", "reversed", "filter", "from", "concat", "chain", "zip"),
    *("keys", "str", "String", "fromEntries", "assign", "copy", "deepcopy", "slice"),
    *("all", "gather", "resolve", "wait_for", "flat", "cast", "model_dump", "asdict", "freeze"),
    *("int", "round", "floor", "dedent", "cleandoc", "indent", "Template", "Date", "Set", "Map"),
}
_CALLBACK_FUNCTIONS = {"then", "useMemo", "replace", "replaceAll", "sub", "to_thread"}
_SERIALISERS = {"repr", "dumps", "dump", "safe_dump", "stringify", "marshal", "marshalIndent"}
_SERIALISERS |= {"to_value", "to_string", "to_string_pretty", "from_serialize"}
_FORMATTERS = {"format", "render", "substitute", "replace", "sub", "template", "interpolate"}
_PREDICATE_FUNCTION = re.compile(
    r"(is|has)([A-Z_]\w*)?|(starts|ends)[Ww]ith|includes|count|index(Of)?|some|every|exists"
    r"|len|any|contains\w*|(starts|ends)_with|equal\w*|before|after"
)
_ISO_PREFIXES = [(7, None), (10, Cadence.DAY), (13, Cadence.HOUR), (16, Cadence.MINUTE)]
_OPTIONS = [
    ({"second", "timeStyle"}, Cadence.SECOND),
    ({"minute"}, Cadence.MINUTE),
    ({"hour"}, Cadence.HOUR),
    ({"day", "weekday", "dateStyle"}, Cadence.DAY),
    ({"month", "year"}, None),
]


class Evaluator(Protocol):
    def evaluate_node(self, node: Node, projection: Projection) -> Origins: ...
    def evaluate_result(self, node: Node, projection: Projection) -> Origins: ...
    def evaluate_fields(self, fields: dict[str, Node], projection: Projection) -> Origins: ...


def classify_library_call(name: str, call: Node) -> Volatility | None:
    arguments = call.items[1:]
    if name in ("set", "frozenset"):
        return volatility.UNORDERED
    if _CLOCKS.fullmatch(name) and not arguments:
        return volatility.create_clock(Cadence.SECOND)
    if name == "time.strftime" and len(arguments) == 1:
        cadence = volatility.get_format_cadence(get_literal(arguments[0]) or "%S")
        return volatility.create_clock(cadence) if cadence else None
    return volatility.classify_call(name)


def evaluate_library_call(call: Node, flow: Evaluator, projection: Projection) -> Origins:
    """Evaluate `call` by its name. The result of an unknown function is assumed to be stable."""
    callee, *positional = call.items
    receivers = callee.items if callee.kind is Kind.FIELD else []
    is_go = call.block.scope.module.language.name == "Go"
    name = lower_first(callee.name) if is_go else callee.name
    evaluate = flow.evaluate_result if name in _CALLBACK_FUNCTIONS else flow.evaluate_node

    def evaluate_all(nodes: list[Node], projection: Projection) -> Origins:
        return merge_origins([evaluate(node, projection) for node in nodes])

    if _PREDICATE_FUNCTION.fullmatch(name):
        return ()
    if name in ("sorted", "sort", "toSorted", "sortBy", "orderBy"):
        return origin_ops.apply_step(evaluate_all(receivers + positional[:1], projection), Op.SORT)
    if name == "join" and receivers and receivers[0].name not in ("path", "filepath"):
        joined = [
            origin_ops.interpolate_at(evaluate_all([part], NO_FIELDS), part) for part in positional
        ]
        return merge_origins(
            [origin_ops.interpolate_at(evaluate_all(receivers, NO_FIELDS), call), *joined]
        )
    if name in ("get", "pop") and positional and (key := get_literal(positional[0])):
        return origin_ops.apply_step(
            evaluate_all(receivers, origin_ops.prepend_field(key, projection)), key
        )
    if name in ("get", "pop", "find"):
        return origin_ops.apply_step(evaluate_all(receivers, projection), Op.ELEMENT)
    if name in ("items", "values", "entries"):
        return origin_ops.apply_step(
            evaluate_all(receivers + positional, origin_ops.prepend_field("*", projection)), "*"
        )
    if name in _SERIALISERS:
        return origin_ops.apply_step(evaluate_all(positional[:1], ALL), Op.FLATTEN)
    if not _FORMATTERS.isdisjoint(split_words(name)):
        return _evaluate_format_call(
            call,
            origin_ops.apply_step(evaluate_all(receivers, NO_FIELDS), _get_rounding(call)),
            evaluate,
        )
    if name in _PASS_THROUGH_FUNCTIONS or name in _CALLBACK_FUNCTIONS:
        keywords = flow.evaluate_fields(call.fields, projection) if name == "dict" else ()
        return origin_ops.apply_step(
            merge_origins([evaluate_all(receivers + positional, projection), keywords]),
            _get_rounding(call),
        )
    receiver_origins = origin_ops.apply_step(evaluate_all(receivers, NO_FIELDS), Op.METHOD)
    if name == "strftime" and not any(map(get_literal, positional)):
        return origin_ops.mark_uncertain(receiver_origins)
    return origin_ops.apply_step(receiver_origins, _get_rounding(call))


def _evaluate_format_call(
    call: Node, template: Origins, evaluate: Callable[[Node, Projection], Origins]
) -> Origins:
    """Evaluate a format call. Its arguments replace the origins inferred from placeholder names."""
    callee, *positional = call.items
    filled_names = {*call.fields, *(key for part in positional for key in part.fields)}
    if callee.name.startswith(("replace", "sub")) and len(positional) > 1:
        filled_names |= set(re.findall(r"\w+", get_literal(positional.pop(0)) or ""))
    groups = []
    for key, part in [*(("", part) for part in positional), *call.fields.items()]:
        origins = origin_ops.apply_step(
            origin_ops.exclude_persistent(evaluate(part, ALL), key), Op.FLATTEN
        )
        groups.append(origin_ops.interpolate_at(origins, part))
    argument_origins, owner = merge_origins(groups), callee.items[0] if callee.items else callee
    if owner.kind is Kind.CALL and "DateTimeFormat" in get_dotted_name(owner.items[0]):
        argument_origins = origin_ops.apply_step(
            argument_origins, _get_rounding(owner, Cadence.DAY)
        )
    elif callee.name == "format" and callee.kind is Kind.NAME:
        argument_origins = origin_ops.apply_step(argument_origins, _get_rounding(call))
    return merge_origins(
        [
            tuple(o for o in template if not (o.is_inferred and o.name in filled_names)),
            argument_origins,
        ]
    )


def _get_rounding(call: Node, default: Cadence = Cadence.REQUEST) -> Cadence | None:
    """Return the cadence to which `call` rounds a clock."""
    name, arguments = call.items[0].name, [*call.items[1:], *call.fields.values()]
    texts = [text for text in map(get_literal, arguments) if text is not None]
    if name in ("strftime", "format", "toFormat", "isoformat") and texts:
        if re.search("%|YY|yy|HH|DD|^(minutes|hours)$", texts[0]):
            return volatility.get_format_cadence(texts[0])
    elif name == "replace" and "day" in call.fields:
        return None
    elif (name == "split" and texts[:1] == ["T"]) or (name == "replace" and "hour" in call.fields):
        return Cadence.DAY
    elif name in ("slice", "substring", "substr") and texts[:1] == ["0"] and texts[1:]:
        length = int(texts[1]) if texts[1].isdecimal() else 99
        return next(
            (cadence for max_length, cadence in _ISO_PREFIXES if length <= max_length), default
        )
    elif name in ("toLocaleString", "toLocaleTimeString", "DateTimeFormat"):
        options = {key for argument in arguments for key in argument.fields}
        return next((cadence for keys, cadence in _OPTIONS if keys & options), default)
    return CADENCE_BY_ACCESSOR.get(lower_first(name) if call.items[0].items else name, default)
