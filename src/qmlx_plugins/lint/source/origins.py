"""Represents the origin of a volatile value, and the effect of common operations on it."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from qmlx_plugins.chat.rules import Cadence, Rule
from qmlx_plugins.lint import rules, volatility
from qmlx_plugins.lint.source.tree import Node
from qmlx_plugins.lint.volatility import Volatility
from qmlx_plugins.support.text import split_words

# These bound the work per expression, which keeps the analysis linear.
_MAX_ORIGINS = 64
_MAX_STEPS = 5

CADENCE_BY_ACCESSOR: dict[str, Cadence | None] = {
    **dict.fromkeys(
        ("date", "day", "weekday", "date_naive", "isoweekday", "to_date_string"), Cadence.DAY
    ),
    **dict.fromkeys(("toDateString", "toLocaleDateString", "toISODate"), Cadence.DAY),
    **dict.fromkeys(("getDate", "getDay", "getUTCDate", "getUTCDay"), Cadence.DAY),
    **dict.fromkeys(("hour", "getHours", "getUTCHours"), Cadence.HOUR),
    **dict.fromkeys(("minute", "getMinutes", "getUTCMinutes"), Cadence.MINUTE),
    **dict.fromkeys(("year", "month", "getFullYear", "getUTCFullYear", "getMonth"), None),
    **dict.fromkeys(("location", "zone", "offset", "timezone"), None),
    **dict.fromkeys(("tzinfo", "tzname", "utcoffset", "getTimezoneOffset", "getUTCMonth"), None),
}
# The fields that are another form of the same value.
_VALUE_PRESERVING_FIELDS = {"hex", "int", "second", "microsecond", "tools", "functionDeclarations"}
_PERSISTENT_NAME = re.compile(
    r"\b(install(ation)?|machine|device|session|conversation|thread|client|user|agent|task|job)"
    r" (id|uuid|start|started)\b|\b(created|updated|modified) (at|time)\b"
    r"|\b(last|next) (\w+ )*(at|date|time)$"
)
# Once stored, an id is persistent, a set serves membership tests and a listing names files to load.
_DIRECT_KINDS = (volatility.RANDOM, volatility.UNORDERED, volatility.LISTING)


class Op(Enum):
    SORT = auto()
    ELEMENT = auto()  # take one element, which has no order
    ORDER = auto()  # keep only the order
    FLATTEN = auto()  # write out an object's fields, as a serialiser or template does
    METHOD = auto()  # call an unknown method, assumed not to return the object's fields


Step = Op | Cadence | str | None
"""An operation, a cadence to round a clock to (None is a month or more), or a field to read."""

Projection = tuple[str, ...]
"""The fields that are going to be read from a value, outermost first."""
ALL: Projection = ()
NO_FIELDS: Projection = ("",)
TEXT: Projection = ("content", "content")
CONTENT = ("content", "text", "parts")
"""The fields of a message that hold its text. A projection of one includes the others."""


def prepend_field(key: str, projection: Projection) -> Projection:
    """Return the projection of an object, given the `projection` of its field `key`."""
    return projection if is_tuple_index(key) else (key, *projection[:1])


def is_projected(key: str, projection: Projection) -> bool:
    return (
        not projection
        or projection[0] in (key, "*")
        or (projection[0] in CONTENT and key in CONTENT)
    )


class Origin(NamedTuple):
    """A volatile value or, if `kind` is None, a symbolic parameter that calls substitute."""

    kind: Volatility | None
    node: Node
    name: str
    site: Node | None = None
    """The node at which the value was first interpolated into text."""
    path: tuple[str, ...] = ()
    """The fields that contain the value, outermost first. `#1` is an index in a tuple."""
    entry: Node | None = None
    """The node at which the value was stored in the innermost field of `path`."""
    runs_once: bool = False
    is_inferred: bool = False
    steps: tuple[Step, ...] = ()
    """The steps that were applied to a symbolic parameter, in order."""

    @property
    def fields(self) -> tuple[str, ...]:
        return self.path and tuple([key for key in self.path if not is_tuple_index(key)])

    def get_argument_projection(self, projection: Projection) -> Projection:
        """Return the projection of this parameter's argument, given that of the result."""
        projection = NO_FIELDS if self.site else projection[len(self.fields) :]
        for step in reversed(self.steps):
            if isinstance(step, Op):
                projection = {Op.FLATTEN: ALL, Op.ORDER: NO_FIELDS, Op.METHOD: NO_FIELDS}.get(
                    step, projection
                )
            elif step and not isinstance(step, Cadence):
                projection = prepend_field(step, projection)
        return projection


Origins = tuple[Origin, ...]


def merge_origins(groups: Iterable[Origins]) -> Origins:
    non_empty = list(filter(None, groups))
    if len(non_empty) < 2:
        return non_empty[0][:_MAX_ORIGINS] if non_empty else ()
    unique = dict.fromkeys(chain(*non_empty))
    if len(unique) <= _MAX_ORIGINS:
        return tuple(unique)
    return tuple(sorted(unique, key=lambda o: (o.kind is None, len(o.path)))[:_MAX_ORIGINS])


def has_volatile_value(origins: Origins) -> bool:
    return any(origin.kind and not origin.fields for origin in origins)


def exclude_rules(origins: Origins, *dropped: Rule) -> Origins:
    return tuple(o for o in origins if not (o.kind and o.kind.rule in dropped))


def interpolate_at(origins: Origins, site: Node) -> Origins:
    visible = (o for o in origins if not o.fields)
    return tuple(o._replace(site=o.site or o.entry or site, path=(), entry=None) for o in visible)


def nest_in_fields(origins: Origins, path: tuple[str, ...], entry: Node | None) -> Origins:
    within_limit = (o for o in origins if len(o.path) + len(path) <= _MAX_STEPS)
    return tuple(o._replace(path=path + o.path, entry=o.entry or entry) for o in within_limit)


def mark_uncertain(origins: Origins) -> Origins:
    """Mark `origins` as stored or default values, and drop those of `_DIRECT_KINDS`."""
    kept = (o for o in origins if o.kind not in _DIRECT_KINDS)
    return tuple(o._replace(kind=o.kind._replace(is_certain=False)) if o.kind else o for o in kept)


def exclude_persistent(origins: Origins, name: str) -> Origins:
    """Drop clocks and random values if `name` implies a stored value, such as `session_id`."""
    if origins and _PERSISTENT_NAME.search(" ".join(split_words(name))):
        return tuple(
            o for o in exclude_rules(origins, rules.RANDOM, rules.CLOCK, rules.DATE) if o.kind
        )
    return origins


def substitute_parameter(parameter: Origin, arguments: Origins) -> Origins:
    """Apply the steps recorded on `parameter` to the origins of its `arguments`."""
    arguments = exclude_persistent(arguments, parameter.name)
    for step in parameter.steps:
        arguments = apply_step(arguments, step)
    arguments = interpolate_at(arguments, parameter.site) if parameter.site else arguments
    return (
        nest_in_fields(arguments, parameter.path, parameter.entry) if parameter.path else arguments
    )


def apply_step(origins: Origins, step: Step) -> Origins:
    if step is Cadence.REQUEST:
        return origins
    return tuple([result for origin in origins if (result := _apply_to_origin(origin, step))])


def is_tuple_index(key: str) -> bool:
    return key[:1] == "#" and key[1:].isdecimal()


def _apply_to_origin(origin: Origin, step: Step) -> Origin | None:
    if isinstance(step, str) and not isinstance(step, Cadence):
        return _read_field(origin, step)
    if origin.fields and step is Op.FLATTEN:
        return origin._replace(path=()) if len(origin.fields) <= 2 else None
    if origin.fields:
        return None if step in (Op.ORDER, Op.METHOD) else origin
    if origin.kind is None:
        if origin.site and isinstance(step, Op):
            return None if step is Op.ORDER else origin
        return _defer_step(origin, step)
    if not isinstance(step, Op):
        kind = volatility.round_clock(origin.kind, step)
        return kind and origin._replace(kind=kind)
    unordered = origin.kind.rule is rules.UNORDERED
    if step in (Op.ELEMENT, Op.ORDER):
        is_order = unordered and not origin.site
        return origin if is_order == (step is Op.ORDER) else None
    return None if unordered and step is Op.SORT else origin


def _read_field(origin: Origin, key: str) -> Origin | None:
    """Read the field `key` of `origin`. `*` is a key that is known only at run time."""
    path = origin.path if is_tuple_index(key) else origin.fields
    if path and is_tuple_index(path[0]) == is_tuple_index(key):
        if key not in (path[0], "*") or (key == "*" and origin.is_inferred):
            return None
        if origin.kind == volatility.RANDOM and not is_tuple_index(key):
            return None  # an id in a record is usually persistent
        return origin._replace(
            path=path[1:], entry=origin.entry if path[1:] or key == "*" else None
        )
    if origin.kind is None and not origin.site and not path:
        return _defer_step(origin, key)
    if is_tuple_index(key) or key == "*":
        return origin
    if origin.site or not origin.kind:
        return None  # text has no fields
    if key in CADENCE_BY_ACCESSOR:
        return _apply_to_origin(origin, CADENCE_BY_ACCESSOR[key])
    if origin.kind == volatility.LISTING:
        return origin if key in ("name", "stem", "path") else None
    return (
        origin if key in _VALUE_PRESERVING_FIELDS or origin.kind.rule is rules.RETRIEVED else None
    )


def _defer_step(parameter: Origin, step: Step) -> Origin | None:
    if parameter.steps[-1:] == (step,) and not isinstance(step, str):
        return parameter
    if len(parameter.steps) == _MAX_STEPS:
        return None
    return parameter._replace(steps=(*parameter.steps, step))
