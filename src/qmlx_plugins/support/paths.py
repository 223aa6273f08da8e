"""The locations of the config and the user directories. Fast to import, for the linter."""

import os
from pathlib import Path

import platformdirs

CONFIG_VARIABLE = "QMLX_PLUGINS_CONFIG"
PRIVATE_FILE_MODE = 0o600
DIRECTORIES = platformdirs.PlatformDirs("qmlx-plugins")


def get_default_config_path() -> Path:
    return DIRECTORIES.user_config_path / "qmlx.toml"


def find_config(explicit_path: Path | None = None) -> Path:
    """Return the config path, which need not exist.

    The working directory is never searched, because a config can load code.
    """
    path = Path(explicit_path or os.environ.get(CONFIG_VARIABLE) or get_default_config_path())
    return path.expanduser().absolute()


def is_absent_default(path: Path) -> bool:
    """Return whether `path` is the default config and is missing. A broken symlink is not."""
    return path == get_default_config_path() and not os.path.lexists(path)
