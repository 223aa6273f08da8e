"""`find_mismatches` detects a change to each declared patch point of the installed host.

It may accept one change: more arguments for a wrapper that passes them on.
tests/integration/hosts/test_patch_points.py shows that they do.
"""

import importlib
import inspect
import pkgutil
import sys
import types
from contextlib import contextmanager

import pytest

from qmlx_plugins.hosts.patching import patch_points

pytestmark = [pytest.mark.every_host, pytest.mark.every_version]
ADDED = inspect.Parameter("added", inspect.Parameter.KEYWORD_ONLY)


@pytest.fixture(scope="module")
def declared_points(host):
    adapter = importlib.import_module(f"qmlx_plugins.hosts.{host.replace('-', '_')}")
    patch_classes = adapter.EntryPoint(host, None).list_patch_classes()
    assert patch_points.find_mismatches(*patch_classes) == []
    return patch_points.list_patch_points(*patch_classes) + patch_points.list_required_symbols(
        *patch_classes
    )


def resolve_owner(point):
    module, _, path = point.target.partition(":")
    parent, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{parent}"), name


@contextmanager
def replace_symbol(point, new):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*resolve_owner(point), new)
        yield patch


def copy_with_parameters(function, parameters):
    def replacement():
        pass

    replacement.__wrapped__, replacement.__signature__ = function, inspect.Signature(parameters)
    return replacement


def copy_with_renamed_reference(function, old):
    def rename(code):
        constants = [rename(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
        names = [f"new_{name}" if name == old else name for name in code.co_names]
        return code.replace(co_consts=tuple(constants), co_names=tuple(names))

    def replacement():
        pass

    inner = inspect.unwrap(function)
    replacement.__wrapped__ = types.FunctionType(
        rename(inner.__code__), {}, closure=inner.__closure__
    )
    replacement.__signature__ = inspect.signature(function)
    return replacement


def test_a_renamed_symbol_is_a_mismatch(declared_points):
    for point in declared_points:
        owner, name = resolve_owner(point)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, f"new_{name}", getattr(owner, name), raising=False)
            for holder in getattr(owner, "__mro__", [owner, object])[:-1]:
                if name in vars(holder):
                    patch.delattr(holder, name)
            assert point.target in point.find_mismatches()[0]


def test_an_added_parameter_is_a_mismatch_unless_it_is_passed_on(declared_points):
    for point in (point for point in declared_points if point.signature != "..."):
        function = pkgutil.resolve_name(point.target)
        parameters = [*inspect.signature(function).parameters.values()]
        index = len(parameters) - any(p.kind == p.VAR_KEYWORD for p in parameters)
        with replace_symbol(
            point, copy_with_parameters(function, [*parameters[:index], ADDED, *parameters[index:]])
        ):
            is_passed_on = point.is_wrapped and point.signature.endswith("...")
            assert point.find_mismatches() or is_passed_on, point


def test_a_renamed_parameter_is_a_mismatch(declared_points):
    for point in declared_points:
        function = pkgutil.resolve_name(point.target)
        declared_names = point.signature.replace(",", " ").split()
        parameters = (
            [*inspect.signature(function).parameters.values()] if declared_names != ["..."] else []
        )
        for index, parameter in enumerate(parameters):
            renamed = [*parameters[:index], parameter.replace(name="new"), *parameters[index + 1 :]]
            with replace_symbol(point, copy_with_parameters(function, renamed)):
                assert point.find_mismatches() or parameter.name not in declared_names, point


def test_a_renamed_call_is_a_mismatch(declared_points):
    for point in declared_points:
        for name in point.uses.split():
            with replace_symbol(
                point, copy_with_renamed_reference(pkgutil.resolve_name(point.target), name)
            ):
                assert f"{name} in {point.target}" in point.find_mismatches()


def test_a_renamed_attribute_is_a_mismatch(declared_points):
    for point in declared_points:
        for name in point.has.split():
            members, annotations = {}, {}
            for base in reversed(pkgutil.resolve_name(point.target).__mro__[:-1]):
                annotations |= inspect.get_annotations(base)
                members |= {k: v for k, v in vars(base).items() if inspect.isfunction(v)}
            for definitions in (members, annotations):
                definitions.pop(name, None)
            referring_members = {
                k: v for k, v in members.items() if name in patch_points._get_referenced_names(v)
            }
            members = {
                k: copy_with_renamed_reference(v, name) for k, v in referring_members.items()
            }
            with replace_symbol(
                point, type("Changed", (), members | {"__annotations__": annotations})
            ):
                assert f"{point.target}.{name}" in point.find_mismatches()


def split_text(text, separator=" ", limit=-1):
    return text.split(separator, limit)


@pytest.mark.parametrize(
    ("args", "kwargs"), [(("a,b,c", ","), {}), ((), {"separator": ",", "text": "a,b,c"})]
)
def test_a_wrapper_gets_arguments_by_name_however_they_are_passed(monkeypatch, args, kwargs):
    host = types.ModuleType("example_host")
    host.split_text = split_text
    monkeypatch.setitem(sys.modules, host.__name__, host)

    class Wrappers:
        @patch_points.patches("example_host:split_text", "text, ...")
        def _split_once(self, call, _, limit, separator):
            return separator, limit, call(), call(limit=1)

    patch_points.apply_patches(Wrappers())
    assert host.split_text(*args, **kwargs) == (",", -1, ["a", "b", "c"], ["a", "b,c"])
