"""Every setting, with its type and default."""

import os
import re
from pathlib import Path
from typing import Annotated

import regex
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StrictBool,
    ValidationInfo,
)

from qmlx_plugins.support.defaults import BUILTINS, HOOK_TIMEOUT_SECONDS
from qmlx_plugins.support.errors import suggest_name
from qmlx_plugins.support.paths import DIRECTORIES

SIZE_HINT = 'write a size, such as "20GB" or "512 MiB"'


def _require_unit(value: object) -> object:
    # ByteSize would read 20 as 20 bytes and "1,5GB" as one, and either would empty the store.
    if not re.fullmatch(r"0|\s*\d*\.?\d+\s*[a-zA-Z]+\s*", str(value)):
        raise ValueError(f"{SIZE_HINT}: a number with no comma, then a unit")
    return value


def _reject_bare_zero(value: object) -> object:
    if value in (0, "0") and value is not False:
        raise ValueError('0 is ambiguous: leave the key out for the default, or write "0GB"')
    return value


def _validate_path(value: object) -> object:
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise ValueError("not a path")
    if isinstance(value, str) and value.startswith("$"):
        raise ValueError("variables are not expanded; write ~ for your home directory")
    return value


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    directory: Path = info.context or Path()
    try:
        return directory / path.expanduser()
    except RuntimeError:
        raise ValueError(f"there is no home directory {path.parts[0]}; did you mean ~/?") from None


def _validate_plugin_path(path: Path) -> Path:
    if os.path.isfile(path) and path.suffix.lower() != ".py":  # noqa: PTH113 (it never raises)
        raise ValueError("neither a .py file nor a directory")
    return path


def _validate_builtin(name: str) -> str:
    if name not in BUILTINS:
        raise ValueError(f"no built-in plugin is named {name!r}; {suggest_name(name, BUILTINS)}")
    return name


def _validate_pattern(text: str) -> str:
    try:
        regex.compile(text)
    except (regex.error, OverflowError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


Size = Annotated[ByteSize, BeforeValidator(_require_unit)]
Location = Annotated[Path, BeforeValidator(_validate_path), AfterValidator(_resolve_path)]
Pattern = Annotated[str, AfterValidator(_validate_pattern)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class HooksConfig(Section):
    enabled: list[Annotated[str, AfterValidator(_validate_builtin)]] = list(BUILTINS)
    paths: list[Annotated[Location, AfterValidator(_validate_plugin_path)]] = Field(
        default_factory=list
    )
    disabled: list[str] = Field(default_factory=list)
    time_limit: Annotated[float, Field(strict=True, gt=0, le=600)] = HOOK_TIMEOUT_SECONDS


class StoreConfig(Section):
    dir: Location = Field(default_factory=lambda: DIRECTORIES.user_cache_path)
    restore: StrictBool = True
    disk_limit: Annotated[Size, BeforeValidator(_reject_bare_zero)] | None = None
    memory_limit: Size | None = None
    keep_free: Size | None = None


class SchedulerConfig(Section):
    keep_gpu_awake: StrictBool = True


class StabilityConfig(Section):
    drop_lines: list[Pattern] = Field(default_factory=list)
    pin_lines: list[Pattern] = Field(default_factory=list)
    sort_tools: StrictBool = False
    append_only: StrictBool = False


class Config(Section):
    hooks: HooksConfig = Field(default_factory=HooksConfig)
    store: StoreConfig = Field(default_factory=StoreConfig)
    stability: StabilityConfig = Field(default_factory=StabilityConfig)
    scheduler: SchedulerConfig = Field(default_factory=SchedulerConfig)
