"""Discovers, validates, loads and registers plugins."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import pluggy

from qmlx_plugins.plugins import hookspecs
from qmlx_plugins.plugins.plugin import LOADING_STEP
from qmlx_plugins.plugins.plugin import Plugin as Plugin
from qmlx_plugins.support.defaults import BUILTINS, HOOK_TIMEOUT_SECONDS
from qmlx_plugins.support.errors import ConfigError, PluginError, suggest_name
from qmlx_plugins.support.paths import find_config, is_absent_default

if TYPE_CHECKING:
    from qmlx_plugins.config import Config
    from qmlx_plugins.types import Turn

ENTRY_POINT_GROUP = "qmlx_plugins"
HOOK_NAMES = [name for name in vars(hookspecs) if name.startswith("qmlx_")]
UNSUPPORTED_FUNCTION_CHECKS = (
    inspect.iscoroutinefunction,
    inspect.isgeneratorfunction,
    inspect.isasyncgenfunction,
)


def find_drop_ins(paths: Iterable[Path]) -> list[Path]:
    """Return the Python files that `paths` names, directly or by directory, without duplicates."""
    try:
        files = [file for path in paths for file in _list_python_files(path)]
    except OSError as error:
        raise ConfigError(f"hooks.paths: {error.filename}: {error.strerror}") from None
    return list({os.path.realpath(file): file for file in files}.values())


def _list_python_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.exists() else []
    visible = (file for file in sorted(path.iterdir()) if file.name[0] not in "._")
    return [file for file in visible if file.suffix.lower() == ".py" and not file.is_dir()]


class PluginRegistry:
    """The active plugins. `hook` is pluggy's relay; `load_plugins` replaces it atomically."""

    def __init__(self) -> None:
        self.active: list[Plugin] = []
        self.hook = _create_manager().hook
        self._timeout_seconds = HOOK_TIMEOUT_SECONDS
        self._installed_plugins: dict[str, Plugin] = {}
        self._drop_in_plugins: dict[Path, Plugin] = {}
        self._hooks_by_turn: WeakKeyDictionary[Turn, pluggy.HookRelay] = WeakKeyDictionary()

    def load_plugins(
        self,
        builtins: Sequence[str] = (),
        paths: Sequence[Path] = (),
        disabled: Sequence[str] = (),
        config: Config | None = None,
    ) -> None:
        """Replace the active plugins. Each receives `config` before any other hook call."""
        self._timeout_seconds = config.hooks.time_limit if config else HOOK_TIMEOUT_SECONDS
        entry_points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
        files = find_drop_ins(paths)
        names = {*BUILTINS, *entry_points.names, *(file.stem for file in files)}
        for name in set(disabled) - names:
            raise ConfigError(f"hooks.disabled: no plugin {name!r}; {suggest_name(name, names)}")
        active = [
            self._load_builtin(name) for name in dict.fromkeys(builtins) if name not in disabled
        ]
        active += [
            self._load_entry_point(entry_point)
            for entry_point in entry_points
            if entry_point.name not in disabled
        ]
        active += [self._load_drop_in(file) for file in files if file.stem not in disabled]
        self._drop_in_plugins = {
            file: self._drop_in_plugins[file] for file in files if file in self._drop_in_plugins
        }
        manager = _create_manager()
        for plugin in active:
            plugin.time_limit = self._timeout_seconds
            if plugin.code is not None and not manager.is_registered(plugin.code):
                _register_plugin(manager, plugin)
        if config:
            manager.hook.qmlx_config_changed(config=config)
        self.active, self.hook = active, manager.hook

    def get_turn_hooks(self, turn: Turn) -> pluggy.HookRelay:
        """Return the hooks that first saw `turn`, so that a reload never splits a request."""
        return self._hooks_by_turn.setdefault(turn, self.hook)

    def has_implementation(self, hook: str) -> bool:
        return bool(getattr(self.hook, hook).get_hookimpls())

    def _load_builtin(self, name: str) -> Plugin:
        module = importlib.import_module(f"qmlx_plugins.builtin.{name}")
        return self._load_once(Plugin(name, "built-in"), module.Plugin)

    def _load_entry_point(self, entry_point: importlib.metadata.EntryPoint) -> Plugin:
        def build() -> object:
            code = entry_point.load()
            return code() if inspect.isclass(code) else code

        return self._load_once(Plugin(entry_point.name, "entry point"), build)

    def _load_once(self, plugin: Plugin, build: Callable[[], object]) -> Plugin:
        if self._installed_plugins.setdefault(f"{plugin.origin}:{plugin.name}", plugin) is plugin:
            plugin.load_code(lambda: _validate_plugin(build()), self._timeout_seconds)
        return self._installed_plugins[f"{plugin.origin}:{plugin.name}"]

    def _load_drop_in(self, file: Path) -> Plugin:
        plugin = self._drop_in_plugins.setdefault(file, Plugin(file.stem, "drop-in"))
        with plugin.record_exceptions(LOADING_STEP):
            previous_source, plugin.source = plugin.source, None  # a failed read forces a reload
            plugin.source = source = file.read_bytes()
            if source != previous_source:
                plugin.load_code(
                    lambda: _validate_plugin(_execute_source(file, source)), self._timeout_seconds
                )
        return plugin


def _execute_source(file: Path, source: bytes) -> types.ModuleType:
    """Execute a drop-in. An import's bytecode cache misses a same-size edit within one second."""
    name = f"qmlx_drop_in_{file.stem}"
    spec = spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert spec
    module = module_from_spec(spec)
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def _create_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(ENTRY_POINT_GROUP)
    manager.add_hookspecs(hookspecs)
    return manager


def _validate_plugin(code: object) -> object:
    manager = _create_manager()
    manager.register(code)
    decorated = {caller.name for caller in manager.get_hookcallers(code) or []}
    named = [
        member
        for member in dir(code)
        if member.startswith("qmlx_") and inspect.isroutine(getattr(code, member))
    ]
    undecorated = {name for name in named if manager.parse_hookimpl_opts(code, name) is None}
    for name in (decorated | undecorated) - set(HOOK_NAMES):
        raise PluginError(f"there is no hook {name}; {suggest_name(name, HOOK_NAMES)}")
    for name in undecorated:
        raise PluginError(f"{name} lacks the @hookimpl decorator")
    for name in decorated:
        for impl in getattr(manager.hook, name).get_hookimpls():
            _check_function(name, impl)
    return code


def _check_function(hook: str, impl: pluggy.HookImpl) -> None:
    is_unsupported = any(is_kind(impl.function) for is_kind in UNSUPPORTED_FUNCTION_CHECKS)
    if is_unsupported or impl.wrapper or impl.hookwrapper:
        raise PluginError(f"{hook} must be a plain function: no async, yield or wrapper")
    expected = tuple(inspect.signature(getattr(hookspecs, hook)).parameters)
    if tuple(inspect.signature(impl.function).parameters) != impl.argnames or impl.kwargnames:
        raise PluginError(f"write it as {hook}({', '.join(expected)}), with no defaults or *")


def _register_plugin(manager: pluggy.PluginManager, plugin: Plugin) -> None:
    manager.register(plugin.code, str(id(plugin)))
    callers = manager.get_hookcallers(plugin.code) or []
    plugin.hooks = sorted(caller.name for caller in callers)
    for caller in callers:
        for impl in caller.get_hookimpls():
            if impl.plugin is plugin.code:
                impl.function = functools.partial(plugin.call_hook, caller.name, impl.function)  # type: ignore[misc]


def load_lint_rules(config_path: Path | None) -> tuple[list[Any], list[str]]:
    """Return the lint rules of all plugins, and the names of the plugins that failed."""
    plugins, path = PluginRegistry(), find_config(config_path)
    if is_absent_default(path):
        plugins.load_plugins()
    else:
        from qmlx_plugins.config import load_config  # deferred: pydantic is slow to import

        hooks = load_config(path).hooks
        plugins.load_plugins((), hooks.paths, hooks.disabled)
    lint_rules = [rule for rules in plugins.hook.qmlx_lint_rules() for rule in rules]
    return lint_rules, [plugin.name for plugin in plugins.active if plugin.error_count]
