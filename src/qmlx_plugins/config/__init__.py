"""The config file: its schema, how it is found and read, and the watcher that reloads it."""

from qmlx_plugins.config.loading import load_config
from qmlx_plugins.config.schema import Config
from qmlx_plugins.support.defaults import BUILTINS

__all__ = ["BUILTINS", "Config", "load_config"]
