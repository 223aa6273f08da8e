"""Loads the agent profiles in `profiles/`, and fills in their placeholders."""

import json
import shlex
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import tomlkit

MAX_OUTPUT_TOKENS = 32_000
TIMEOUT_MS = 3_600_000  # longer than a cold prefill of a full context window
PLACEHOLDER_API_KEY = "none"  # agents refuse to start without a key


@dataclass(frozen=True)
class Endpoint:
    """The server and model that an agent connects to."""

    url: str  # without /v1
    model: str
    context_window: int
    api_key: str = field(default=PLACEHOLDER_API_KEY, repr=False)

    def get_placeholders(self) -> dict[str, Any]:
        max_output_tokens = min(MAX_OUTPUT_TOKENS, self.context_window // 4)
        return asdict(self) | {"max_output_tokens": max_output_tokens, "timeout_ms": TIMEOUT_MS}


@dataclass(frozen=True)
class Launch:
    arguments: list[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class SettingsFile:
    """Settings that belong at `path` for permanent use.

    For one run, `launch_arguments` and `launch_environment` pass them instead. Those may contain
    `{file}`, the path of a temporary copy, and `{json}`, the settings themselves.
    """

    path: str
    content: Any
    launch_arguments: list[str] = field(default_factory=list)
    launch_environment: dict[str, str] = field(default_factory=dict)
    override_option: str = ""  # an option that takes one `dotted.key=value` setting
    temporary_name: str = ""  # default: the name in `path`
    temporary_template: str = "{json}"

    def create_launch(self, placeholders: Mapping[str, Any], directory: Path) -> Launch:
        content = _substitute_placeholders(self.content, placeholders)
        file = directory / (self.temporary_name or Path(self.path).name)
        values = {"file": str(file), "json": json.dumps(content)}
        file.write_text(self.temporary_template.format_map(values), encoding="utf-8")
        arguments = _substitute_placeholders(self.launch_arguments, values)
        if self.override_option:
            for override in _flatten_settings(content):
                arguments += [self.override_option, override]
        return Launch(arguments, _substitute_placeholders(self.launch_environment, values))

    def format_content(self, placeholders: Mapping[str, Any]) -> str:
        content = _substitute_placeholders(self.content, placeholders)
        if self.path.endswith(".toml"):
            return tomlkit.dumps(content).rstrip()
        return json.dumps(content, indent=2)  # also valid YAML


@dataclass(frozen=True)
class Profile:
    name: str
    title: str
    program: str
    tested_version: str
    install_command: str
    api_route: str
    files: list[SettingsFile]
    arguments: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    preamble_changes: str = ""  # when it changes its preamble; empty if append_only saves nothing
    # An administrator's settings files, which a launch would hide. May contain $VARIABLES.
    managed_paths: list[str] = field(default_factory=list)
    # Whether our options must follow the user's arguments, to apply to a subcommand among them.
    appends_options: bool = False
    # More launch arguments, by the major version from which they are needed.
    version_arguments: dict[str, list[str]] = field(default_factory=dict)

    def create_launch(
        self, endpoint: Endpoint, directory: Path, user_arguments: list[str]
    ) -> Launch:
        """Write the temporary files to the private `directory`, and return how to start."""
        placeholders = endpoint.get_placeholders()
        arguments = _substitute_placeholders(self.arguments, placeholders)
        environment = _substitute_placeholders(self.environment, placeholders)
        for file in self.files:
            launch = file.create_launch(placeholders, directory)
            arguments += launch.arguments
            environment |= launch.environment
        index = [*user_arguments, "--"].index("--") if self.appends_options else 0
        return Launch([*user_arguments[:index], *arguments, *user_arguments[index:]], environment)

    def format_instructions(self, endpoint: Endpoint) -> str:
        """Return the same settings for permanent use."""
        placeholders = endpoint.get_placeholders()
        sections = [
            f"# Merge into {file.path}:\n{file.format_content(placeholders)}" for file in self.files
        ]
        environment = _substitute_placeholders(self.environment, placeholders)
        exports = [f"export {name}={shlex.quote(value)}" for name, value in environment.items()]
        command = shlex.join(
            [self.program, *_substitute_placeholders(self.arguments, placeholders)]
        )
        return "\n\n".join([*sections, "\n".join(["# Then run:", *exports, command])])


def load_profiles() -> dict[str, Profile]:
    profiles = {}
    for resource in resources.files(__package__).joinpath("profiles").iterdir():
        name = resource.name.removesuffix(".toml")
        if name != resource.name:
            fields = tomllib.loads(resource.read_text(encoding="utf-8"))
            files = [SettingsFile(**file) for file in fields.pop("files")]
            profiles[name] = Profile(name, files=files, **fields)
    return dict(sorted(profiles.items()))


def _substitute_placeholders(template: Any, values: Mapping[str, Any]) -> Any:
    """Format each string. One that is exactly `{name}` keeps the type of `values[name]`."""
    match template:
        case dict():
            return {
                key.format_map(values): _substitute_placeholders(value, values)
                for key, value in template.items()
            }
        case list():
            return [_substitute_placeholders(item, values) for item in template]
        case str() if template[:1] == "{" and template[1:-1] in values:
            return values[template[1:-1]]
        case str():
            return template.format_map(values)
    return template


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={tomlkit.item(value).as_string()}"
