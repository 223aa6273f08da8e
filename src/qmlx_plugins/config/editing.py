"""Adds `[stability]` settings to a config file, preserving its other content and formatting."""

import codecs
import stat
import tempfile
import tomllib
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

import tomlkit

from qmlx_plugins.config.loading import load_config
from qmlx_plugins.support.errors import ConfigError
from qmlx_plugins.support.paths import PRIVATE_FILE_MODE


def add_settings(path: Path, settings: Iterable[str]) -> None:
    """Apply `settings`, each a line of TOML. Lists are extended; other values are replaced.

    Patterns quote prompts, so only the owner can access the file afterwards.
    """
    target = path.resolve()  # so that a symlink is preserved
    if exists := target.exists():
        load_config(path)  # raises if the file is already invalid
        target.open("r+b").close()  # raises if it is read-only, which a rename ignores
    source = target if exists else resources.files("qmlx_plugins").joinpath("config/example.toml")
    data = source.read_bytes()
    text = _apply_settings(data.decode("utf-8-sig").replace("\r\n", "\n"), settings)
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".qmlx-") as directory:
        temporary_path = Path(directory, target.name)
        encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
        temporary_path.write_text(text, encoding, newline="\r\n" if b"\r\n" in data else "\n")
        try:
            load_config(temporary_path)
        except ConfigError as error:
            problem = str(error).replace(f"{temporary_path}: ", "")
            raise ConfigError(
                f"{path} was not changed, because the result would be invalid: {problem}"
            ) from None
        temporary_path.chmod(target.stat().st_mode & stat.S_IRWXU if exists else PRIVATE_FILE_MODE)
        temporary_path.replace(target)


def _apply_settings(text: str, settings: Iterable[str]) -> str:
    document = tomlkit.parse(text)
    for setting in settings:
        for key, value in tomllib.loads(setting).items():
            table = document.setdefault("stability", tomlkit.table())
            if isinstance(value, list) and key in table:
                table[key].extend(item for item in value if item not in table[key])
            else:
                table[key] = tomlkit.parse(setting)[key]
    return document.as_string()
