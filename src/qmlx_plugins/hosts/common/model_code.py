"""Finds the source files that compute a loaded model, including those patched into it.

The search follows references between live objects, starting from the model's layers. It
therefore sees monkey patches, and branches that only run on other hardware or at other lengths.
"""

import dis
import functools
import gc
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import mlx.nn as nn

from qmlx_plugins.hosts.patching.patch_points import walk_code_objects

OWN_PACKAGE = __name__.partition(".")[0]
# Packages with a stable numerical contract, or that only load and configure a model.
LIBRARIES = sys.stdlib_module_names | {
    *("mlx", "numpy", "torch", "PIL", "cv2", "transformers", "tokenizers", "huggingface_hub"),
    *("requests", "wrapt"),
}
# Functions of MLX that compute nothing, so a replacement cannot change a result.
RUNTIME_FUNCTIONS = {
    *("eval", "async_eval", "synchronize", "clear_cache", "is_available", "device_info"),
    *("get_active_memory", "get_peak_memory", "reset_peak_memory"),
}
# Annotations are functions only from Python 3.14. The result of `sanitize` is hashed as weights.
IGNORED_ATTRIBUTES = ("__annotate__", "__annotate_func__", "__annotations_cache__", "sanitize")
# Server modules that hold a little model code and change in every release. Only the functions that
# the model refers to count, not the whole file.
SERVER_MODULES = ("rapid_mlx.engine.batched", "rapid_mlx.scheduler", "rapid_mlx.models.mllm")


@dataclass
class ModelCode:
    paths: set[Path] = field(default_factory=set)
    server_paths: set[Path] = field(default_factory=set)  # of `SERVER_MODULES`
    # What `paths` may not hold: layers' float attributes, kernel sources and server functions.
    fragments: set[str] = field(default_factory=set)


def find_model_code(roots: Iterable[object]) -> ModelCode:
    """Collect the code that is reachable from `roots`: layers, caches or processors."""
    code, pending = ModelCode(), list(roots)
    visited: dict[int, object] = {}  # holds each value, so that its id is not reused
    while pending:
        if id(value := pending.pop()) not in visited:
            visited[id(value)] = value
            pending += _get_references(value, code)
    for path in list(code.paths):
        code.paths.update(path.parent.glob(f"{path.stem}.metal"))
    return code


def _get_references(value: Any, code: ModelCode) -> Iterable[object]:
    """Add the file that defines `value` to `code`, and return the objects to visit next."""
    value_type = type(value)  # isinstance would be forwarded by a proxy
    if hasattr(value_type, "_self_wrapper"):  # one of wrapt's function wrappers
        return [value.__wrapped__, *([] if _is_observer(value) else [value._self_wrapper])]
    if value_type is FunctionType:
        return _get_function_references(value, code)
    if issubclass(value_type, type):
        return _get_class_references(value, code)
    if issubclass(value_type, nn.Module):
        attributes = vars(value).items()
        code.fragments.update(
            f"{name}={number!r}" for name, number in attributes if type(number) is float
        )
        return [value_type, *dict.values(value), *vars(value).values()]
    if value_type in (list, tuple, dict):
        return list(value.values() if value_type is dict else value)
    if value_type in (MethodType, classmethod, staticmethod):
        return [value.__func__]
    if value_type is property:
        return [value.fget, value.fset]
    if value_type is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if (package := _get_package(value_type.__module__)) not in LIBRARIES:
        return [value_type, *filter(callable, getattr(value, "__dict__", {}).values())]
    # The results of mx.compile, mx.custom_function and functools.cache hold a Python function.
    is_decorated = callable(value) and package in ("mlx", "functools")
    return gc.get_referents(value) if is_decorated else ()


def _is_observer(wrapper: Any) -> bool:
    """Return whether a wrapt wrapper is around MLX or a cache class, as a profiler's would be."""
    module_name = getattr(wrapper.__wrapped__, "__module__", None) or "mlx"
    return _get_package(module_name) == "mlx" or module_name.endswith(".cache")


def _get_class_references(cls: type, code: ModelCode) -> Iterator[object]:
    package = _get_package(cls.__module__)
    if package in LIBRARIES - {"mlx"}:  # the methods of MLX's layers may have been replaced
        return
    if package not in ("mlx", OWN_PACKAGE) and (module := sys.modules.get(cls.__module__)):
        _add_file(vars(module), code)
    yield from cls.__bases__
    yield from (value for name, value in vars(cls).items() if name not in IGNORED_ATTRIBUTES)


def _get_function_references(function: FunctionType, code: ModelCode) -> Iterator[object]:
    namespace = function.__globals__
    package = _get_package(namespace.get("__name__"))
    if wrapped := vars(function).get("__wrapped__"):
        yield wrapped
    if package in LIBRARIES or package == OWN_PACKAGE:
        return
    _add_file(namespace, code)
    if namespace.get("__name__") in SERVER_MODULES:
        with suppress(OSError):  # a generated function has no source
            code.fragments.add(inspect.getsource(function.__code__))
    yield from (function.__defaults__, function.__kwdefaults__)
    code_objects = list(walk_code_objects(function))
    for code_object in code_objects:
        code.paths.update(_find_local_imports(code_object, namespace))
    names = {name for code_object in code_objects for name in code_object.co_names}
    values = [namespace[name] for name in names & namespace.keys()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is unassigned
            values.append(cell.cell_contents)
    modules: set[ModuleType] = set()
    for value in values:  # grows by the attributes that the function reads from modules
        if issubclass(type(value), ModuleType) and value not in modules:
            modules.add(value)
            values += _get_module_attributes(value, names)
        elif type(value) is str and "\n" in value:
            code.fragments.add(value)
    yield from values


def _get_module_attributes(module: ModuleType, names: set[str]) -> list[object]:
    package = _get_package(module.__name__)
    if package == "mlx":
        names = names - RUNTIME_FUNCTIONS
    elif package in LIBRARIES:
        return []
    return [vars(module)[name] for name in names & vars(module).keys()]


def _find_local_imports(code_object: CodeType, namespace: dict[str, Any]) -> Iterator[Path]:
    """Yield the files of its own package that a function imports, without importing them."""
    if dis.opmap["IMPORT_NAME"] not in code_object.co_code[::2]:
        return
    package = _get_package(namespace.get("__name__"))
    directories = getattr(sys.modules.get(package), "__path__", ())
    parent = getattr(namespace.get("__spec__"), "parent", None) or package
    instructions = [
        instruction
        for instruction in dis.get_instructions(code_object)
        if instruction.opname != "EXTENDED_ARG"
    ]
    for index, instruction in enumerate(instructions):
        if instruction.opname != "IMPORT_NAME":
            continue
        level, members = (operand.argval for operand in instructions[index - 2 : index])
        name = "." * level + instruction.argval
        module_name = importlib.util.resolve_name(name, parent)
        top_level, *parts = module_name.split(".")
        if top_level != package or module_name in SERVER_MODULES:
            continue
        for directory in directories:
            base = Path(directory, *parts)
            candidates = [f"{base}.py", *(f"{base / member}.py" for member in members or ())]
            yield from filter(Path.is_file, map(Path, candidates))


def _add_file(namespace: dict[str, Any], code: ModelCode) -> None:
    if filename := namespace.get("__file__"):
        is_server = namespace.get("__name__") in SERVER_MODULES
        (code.server_paths if is_server else code.paths).add(Path(filename).absolute())


def _get_package(module_name: object) -> str:
    return str(module_name).partition(".")[0]
