"""The config and plugins of a running server, reloaded when their files change."""

from contextlib import suppress
from pathlib import Path

from qmlx_plugins.config import Config, load_config
from qmlx_plugins.config.watcher import FileWatcher
from qmlx_plugins.plugins.manager import PluginRegistry, find_drop_ins
from qmlx_plugins.support.errors import ConfigError, log, log_exceptions
from qmlx_plugins.support.paths import find_config

RESTART_KEYS = ("dir", "restore")
DIRECTORY_KEYS = ("disk_limit", "keep_free")  # meant for a new `dir`, they could empty this one


class Runtime:
    """Raises ConfigError for an invalid config at startup. A reload keeps the last valid one."""

    def __init__(self, config_path: Path | None = None, *, disk: bool = True) -> None:
        self.path = find_config(config_path)
        self._allows_disk = disk  # False where the host forbids it, whatever the file says
        self.plugins = PluginRegistry()
        self.problem = ""  # why the file differs from the active config
        self.is_config_rejected = False  # `problem` is an error, and may quote the file
        self._watcher: FileWatcher | None = None
        self._apply_config(self._apply_host_limits(load_config(self.path)))

    def start_watcher(self) -> None:
        with log_exceptions("starting to watch the config"):
            self._watcher = FileWatcher(self._list_watched_paths, self.reload_config)

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    def reload_config(self) -> None:
        try:
            saved = load_config(self.path, required=bool(self.config.model_fields_set))
            config, deferred_keys = self._defer_restart_keys(self._apply_host_limits(saved))
            self._apply_config(config)
        except ConfigError as error:
            with suppress(ConfigError):
                self._apply_config(self.config)  # edited drop-ins are still reloaded
            self.is_config_rejected = True
            self.problem = str(error)
            log.error("qmlx-plugins keeps the last good config: %s", error)
            return
        self.problem = (
            f"{', '.join(deferred_keys)}: a change needs a restart" if deferred_keys else ""
        )
        self.is_config_rejected = False
        log.info("qmlx-plugins reloaded %s", self.path)
        if self.problem:
            log.warning("%s: %s", self.path, self.problem)

    def _apply_host_limits(self, saved: Config) -> Config:
        store = saved.store.model_copy(update={"restore": False})
        return saved if self._allows_disk else saved.model_copy(update={"store": store})

    def _defer_restart_keys(self, saved: Config) -> tuple[Config, list[str]]:
        """Return the part of `saved` that can apply now, and the keys that need a restart."""
        old, new = dict(self.config.store), dict(saved.store)
        keys = RESTART_KEYS + (DIRECTORY_KEYS if old["dir"] != new["dir"] else ())
        deferred = {key: old[key] for key in keys if old[key] != new[key]}
        if deferred:
            saved = saved.model_copy(update={"store": saved.store.model_copy(update=deferred)})
        return saved, [f"store.{key}" for key in deferred]

    def _apply_config(self, config: Config) -> None:
        hooks = config.hooks
        try:
            self.plugins.load_plugins(hooks.enabled, hooks.paths, hooks.disabled, config)
        except ConfigError as error:
            raise ConfigError(f"{self.path}: {error}") from None
        for path in hooks.paths:
            if not path.exists():
                log.warning("%s: hooks.paths: %s does not exist yet", self.path, path)
        self.config = config

    def _list_watched_paths(self) -> list[Path]:
        paths = [self.path, *self.config.hooks.paths]
        with suppress(ConfigError):  # the reload that follows reports it
            paths += find_drop_ins(self.config.hooks.paths)
        return paths
