"""Declares the host symbols that an adapter patches or uses, and checks them before patching.

A patch class marks each wrapper with `@patches`. It lists the symbols that it only calls or
reads in `REQUIRED_SYMBOLS`.
"""

import dis
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeVar

import wrapt

Wrapped = Callable[..., Any]
Kwargs = dict[str, Any]
Wrapper = TypeVar("Wrapper", bound=Wrapped)


@dataclass(frozen=True)
class PatchPoint:
    """A host's symbol, named as "module:Class.method", and the adapter's assumptions about it."""

    target: str
    # Its parameters' names, such as "self, request". A final "..." allows more, for a wrapper
    # that passes them on. For a function that is called, it allows only optional ones.
    # Where supported versions differ, "|" separates their signatures.
    signature: str = "..."
    uses: str = ""  # the functions and attributes that its own code must name
    has: str = ""  # of a class: the attributes of its instances
    is_wrapped: bool = False
    parameters: tuple[str, ...] = ()  # the host's parameters that the wrapper takes by name

    def find_mismatches(self) -> list[str]:
        """Return a description of each assumption that the installed host does not meet."""
        try:
            symbol = pkgutil.resolve_name(self.target)
        except (ImportError, AttributeError):
            return [self.target]
        mismatches = []
        if not self._matches_signature(symbol):
            mismatches.append(f"{self.target}({self.signature})")
        if self.parameters:
            mismatches += [
                f"parameter {name} of {self.target}" for name in self._find_unbound(symbol)
            ]
        if self.uses:
            mismatches += [
                f"{name} in {self.target}"
                for name in _find_missing(self.uses, _get_referenced_names(symbol))
            ]
        if self.has:
            mismatches += [
                f"{self.target}.{name}" for name in _find_missing_attributes(self.has, symbol)
            ]
        return mismatches

    def _find_unbound(self, function: Any) -> list[str]:
        actual = inspect.signature(function).parameters
        takes_keywords = any(
            parameter.kind == parameter.VAR_KEYWORD for parameter in actual.values()
        )
        return [name for name in self.parameters if not (takes_keywords or name in actual)]

    def _matches_signature(self, function: Any) -> bool:
        if self.signature == "...":
            return True
        parameters = list(inspect.signature(function).parameters.values())
        actual = [parameter.name for parameter in parameters]
        for signature in self.signature.split("|"):
            expected = signature.replace(",", " ").split()
            named_count = len(expected) - 1
            allows_more = self.is_wrapped or all(map(_is_optional, parameters[named_count:]))
            if expected == actual or (allows_more and expected == [*actual[:named_count], "..."]):
                return True
        return False


class HostCall:
    """One intercepted call of a host's `function`. Calling it runs the host's own code."""

    __slots__ = ("_args", "_kwargs", "_names", "function")

    def __init__(
        self, function: Wrapped, names: Sequence[str], args: Sequence[Any], kwargs: Kwargs
    ) -> None:
        self.function, self._names, self._args, self._kwargs = function, names, args, kwargs

    def __call__(self, **overrides: Any) -> Any:
        """Pass on the caller's arguments, with `overrides` replacing those of the same names."""
        if overrides:
            return self.function(**self.get_arguments() | overrides)
        return self.function(*self._args, **self._kwargs)

    def get_arguments(self) -> Kwargs:
        """Return the arguments that the caller passed, by parameter name."""
        return dict(zip(self._names, self._args, strict=False)) | self._kwargs


def patches(target: str, signature: str, *, uses: str = "") -> Callable[[Wrapper], Wrapper]:
    """Mark a method as a wrapper of `target`. It may be marked for several.

    The method takes a `HostCall`, the host's instance, and then any of the host's parameters by
    name, whether the host's caller passes them by position or by keyword.
    """

    def mark_wrapper(wrapper: Wrapper) -> Wrapper:
        parameters = tuple(inspect.signature(wrapper).parameters)[3:]
        point = PatchPoint(target, signature, uses, is_wrapped=True, parameters=parameters)
        vars(wrapper).setdefault("patch_points", []).append(point)
        return wrapper

    return mark_wrapper


def list_patch_points(*owners: type) -> list[PatchPoint]:
    return [point for owner in owners for _, point in _list_wrappers(owner)]


def list_required_symbols(*owners: type) -> list[PatchPoint]:
    return [point for owner in owners for point in getattr(owner, "REQUIRED_SYMBOLS", ())]


def find_mismatches(*owners: type) -> list[str]:
    """Return the assumptions of the `owners` classes that the installed host does not meet."""
    return [
        mismatch
        for point in list_patch_points(*owners) + list_required_symbols(*owners)
        for mismatch in point.find_mismatches()
    ]


def apply_patches(*owners: object) -> None:
    """Install the wrappers of `owners`. A later wrapper runs before an earlier one."""
    for owner in owners:
        for name, point in _list_wrappers(type(owner)):
            wrapt.wrap_function_wrapper(
                *point.target.split(":"), _bind_wrapper(getattr(owner, name), point)
            )


def _bind_wrapper(wrapper: Wrapped, point: PatchPoint) -> Wrapped:
    """Return a wrapt wrapper. Parameter names are mapped to indices once, here."""
    declared: dict[str, inspect.Parameter] = {}
    if point.parameters or point.signature != "...":
        declared = dict(inspect.signature(pkgutil.resolve_name(point.target)).parameters)
    names = [
        name
        for name, parameter in declared.items()
        if name != "self" and parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    ]
    defaults = {
        name: parameter.default
        for name, parameter in declared.items()
        if parameter.default is not parameter.empty
    }
    bindings = [
        (name, names.index(name) if name in names else sys.maxsize, defaults.get(name))
        for name in point.parameters
    ]

    def call_wrapper(function: Wrapped, instance: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
        values = [
            args[index] if index < len(args) else kwargs.get(name, default)
            for name, index, default in bindings
        ]
        return wrapper(HostCall(function, names, args, kwargs), instance, *values)

    return call_wrapper


def _list_wrappers(owner: type) -> list[tuple[str, PatchPoint]]:
    members = inspect.getmembers(owner, inspect.isfunction)
    return [
        (name, point) for name, member in members for point in getattr(member, "patch_points", ())
    ]


def _is_optional(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return is_variadic or parameter.default is not parameter.empty


def _find_missing(expected: str, present: set[str]) -> list[str]:
    return [name for name in expected.split() if name not in present]


def walk_code_objects(function: Any) -> Iterator[CodeType]:
    """Yield the code of `function` and of its nested functions."""
    code_objects = [getattr(function, "__code__", None)]
    for code in code_objects:
        if isinstance(code, CodeType):
            code_objects += code.co_consts
            yield code


def _get_referenced_names(function: Any) -> set[str]:
    return {name for code in walk_code_objects(inspect.unwrap(function)) for name in code.co_names}


def _find_missing_attributes(expected: str, cls: type) -> list[str]:
    """Return the `expected` names that `cls` neither defines, annotates nor assigns in a method."""
    missing = set(expected.split()).difference(dir(cls), *map(inspect.get_annotations, cls.__mro__))
    methods = (member for base in cls.__mro__ for member in vars(base).values() if callable(member))
    for method in map(inspect.unwrap, methods):
        for code in walk_code_objects(method):
            if not missing.isdisjoint(code.co_names):  # disassembly is slow
                missing -= {
                    instruction.argval
                    for instruction in dis.get_instructions(code)
                    if instruction.opname == "STORE_ATTR"
                }
    return sorted(missing)
