"""Reads a config file, and explains the errors in an invalid one."""

import tomllib
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from qmlx_plugins.config.schema import SIZE_HINT, Config
from qmlx_plugins.support.errors import ConfigError, suggest_name
from qmlx_plugins.support.paths import is_absent_default
from qmlx_plugins.support.text import escape_unprintable

MAX_BYTES = 1 << 20
DUPLICATE_HINT = "a key or [section] can appear only once, so merge the two"
TYPE_HINTS = {
    "bool_type": "write true or false, without quotes",
    "list_type": 'write a list, such as ["a", "b"]',
    "string_type": "write text in quotes",
    "path_type": "write a path in quotes",
    "model_type": "write it as a [section]",
    "byte_size": SIZE_HINT,
    "byte_size_unit": SIZE_HINT,
}


def load_config(path: Path, *, required: bool = False) -> Config:
    """Load the config at `path`, or raise ConfigError.

    Unless `required`, the file may be empty, and the default file may be missing.
    """
    if not required and is_absent_default(path):
        return Config()
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ConfigError(f"{path}: larger than 1 MiB, so it cannot be a config")
        settings = tomllib.loads(text)
        if required and not settings:
            raise ConfigError(f"{path}: the file is empty; for the defaults, keep a [store] line")
        return Config.model_validate(settings, context=path.parent)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        is_duplicate = str(error).startswith(("Cannot overwrite", "Cannot declare"))
        hint = f"; {DUPLICATE_HINT}" if is_duplicate else ""
        raise ConfigError(f"{path}: not valid TOML: {error}{hint}") from None
    except ValidationError as error:
        lines = (
            escape_unprintable(f"{path}: {_format_error(details)}") for details in error.errors()
        )
        raise ConfigError("\n".join(lines)) from None


def _format_error(error: ErrorDetails) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        return f"{key}: unknown key; {_suggest_key(key)}"
    problem = TYPE_HINTS.get(error["type"], error["msg"].removeprefix("Value error, "))
    return f"{key} = {repr(error['input'])[:80]}: {problem}"


def _suggest_key(key: str) -> str:
    sections: dict[str, BaseModel] = dict(Config())
    keys = [f"{name}.{key}" for name, part in sections.items() for key in type(part).model_fields]
    misplaced = [known for known in keys if known.split(".")[1] == key.split(".")[-1].lower()]
    if misplaced:
        return f"did you mean {misplaced[0]!r}?"
    return suggest_name(key, keys if "." in key else sections)
