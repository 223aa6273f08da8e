"""Describes a server to the rest of the package, without importing that server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

ConfigPath = Callable[[], Path | None]


@dataclass(frozen=True)
class Host:
    name: str  # the name of its distribution
    programs: tuple[str, ...]  # its executables, the usual one first
    module: str  # importing this module triggers `attach`
    attach: Callable[[ModuleType, ConfigPath], None]  # called with that module, once imported
    serve_command: tuple[str, ...]  # serves {model} on {port} with the host's defaults
    model_name: str = "{model}"  # the `model` field of a request for the served model
    offline_environment: Mapping[str, str] = field(default_factory=dict)  # disables network use
    key_variable: str = ""  # the environment variable with its API key, if it supports one
    vision_package: str = ""  # the package that it needs to load a vision tower, if any
    service_command: tuple[str, str] | None = None  # the subcommand that installs a launchd service
