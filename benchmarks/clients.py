"""Drives each real agent's command line, with the settings of its `connect` profile."""

import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

from qmlx_plugins.agents.profile import Endpoint, load_profiles

PROFILES = {profile.program: profile for profile in load_profiles().values()}
CONTEXT_WINDOW = 128_000


def remove_timeouts(settings):
    """Return `settings` without timeouts, so that a benchmark measures the agent's defaults."""
    if isinstance(settings, list):
        return [remove_timeouts(item) for item in settings]
    if isinstance(settings, dict):
        keys = [key for key in settings if not re.search("(?i)timeout|lifetime", key)]
        return {key: remove_timeouts(settings[key]) for key in keys}
    return settings


class Client:
    """Each step is a new process that continues the last conversation."""

    program: str
    host = "mlx-lm"
    tool: str  # the tool that reads a file
    argument: tuple[str, str]  # the name and value of that tool's argument
    argument_aliases: tuple[str, ...] = ()  # that argument's name in other versions
    rules_file = "AGENTS.md"
    start_arguments: tuple[str, ...]
    continue_arguments: tuple[str, ...]
    plan_arguments: tuple[str, ...]

    def __init__(self, home: Path, project: Path, url: str, env: dict[str, str]) -> None:
        self.home = home
        self.project = project
        self.url = url
        self.env = env
        self.mode_arguments: tuple[str, ...] = ()
        self.context_window = CONTEXT_WINDOW
        home.mkdir(parents=True, exist_ok=True)
        self.set_up()

    def set_up(self) -> None:
        """Apply what an unattended run needs besides the profile: no telemetry and no updates."""

    def create_command(self, arguments: list[str]) -> tuple[list[str], dict[str, str]]:
        profile = PROFILES[self.program]
        files = [replace(file, content=remove_timeouts(file.content)) for file in profile.files]
        profile = replace(profile, files=files, environment=remove_timeouts(profile.environment))
        model = "default" if self.host == "rapid-mlx" else "default_model"
        (directory := self.home / "launch").mkdir(exist_ok=True)
        endpoint = Endpoint(self.url, model, self.context_window)
        launch = profile.create_launch(endpoint, directory, arguments)
        return [self.program, *launch.arguments], launch.environment

    def write_file(self, name: str, content: object) -> None:
        (file := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))

    def run_command(self, *arguments: str) -> str:
        command, environment = self.create_command(list(arguments))
        result = subprocess.run(
            command,
            cwd=self.project,
            env=self.env | environment | {"HOME": str(self.home), "PWD": str(self.project)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert not result.returncode, result.stdout[-2000:] + result.stderr[-2000:]
        return result.stdout

    def start_conversation(self, text: str) -> str:
        return self.run_command(*self.start_arguments, text)

    def send_message(self, text: str) -> str:
        return self.run_command(
            *self.continue_arguments[:-1], *self.mode_arguments, self.continue_arguments[-1], text
        )

    def compact_history(self) -> None:
        raise NotImplementedError


class ClaudeCode(Client):
    program, host, rules_file = "claude", "rapid-mlx", "CLAUDE.md"
    tool, argument = "Read", ("file_path", "{project}/src/app.py")
    start_arguments = ("-p",)
    continue_arguments = ("--continue", "-p")
    plan_arguments = ("--permission-mode", "plan")

    def compact_history(self):
        self.send_message("/compact")


class Codex(Client):
    program, host = "codex", "rapid-mlx"
    tool, argument = "exec_command", ("cmd", "cat src/app.py")
    start_arguments, continue_arguments = ("exec",), ("exec", "resume", "--last")
    plan_arguments = ("-c", 'sandbox_mode="read-only"')

    def set_up(self):
        settings = 'sandbox_mode = "workspace-write"\ncheck_for_update_on_startup = false\n'
        self.write_file(".codex/config.toml", f"{settings}analytics.enabled = false\n")

    def compact_history(self):
        limit = ["-c", "model_auto_compact_token_limit=1000"]
        self.run_command(*self.continue_arguments, *self.mode_arguments, *limit, "Go on.")


class QwenCode(Client):
    program, rules_file = "qwen", "QWEN.md"
    tool, argument = "read_file", ("file_path", "{project}/src/app.py")
    start_arguments = ("-p",)
    continue_arguments = ("--continue", "-p")
    plan_arguments = ("--approval-mode", "plan")

    def set_up(self):
        settings = {
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False},
        }
        self.write_file(".qwen/settings.json", settings)

    def compact_history(self):
        self.send_message("/compress")


class Pi(Client):
    program = "pi"
    tool, argument = "read", ("path", "src/app.py")
    start_arguments = ("-p",)
    continue_arguments = ("--continue", "-p")
    plan_arguments = ("--tools", "read,grep,find,ls")

    def set_up(self, **compaction):
        self.env |= {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}
        self.write_file(".pi/agent/settings.json", {"compaction": compaction})

    def compact_history(self):
        self.set_up(reserveTokens=CONTEXT_WINDOW - 1000, keepRecentTokens=100)
        self.send_message("Go on.")
        self.set_up()


class Opencode(Client):
    program = "opencode"
    tool, argument = "read", ("filePath", "{project}/src/app.py")
    argument_aliases = ("path",)  # version 2
    start_arguments = ("run",)
    continue_arguments = ("run", "--continue")
    plan_arguments = ("--agent", "plan")

    def set_up(self):
        disabled_features = "AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"
        self.env |= {f"OPENCODE_DISABLE_{name}": "1" for name in disabled_features}

    def compact_history(self):
        self.context_window = 12_000
        self.send_message("Go on.")
        self.context_window = CONTEXT_WINDOW


class Aider(Client):
    """It calls no tools. Its modes are chat modes, and it summarizes a history that is too long."""

    program, rules_file = "aider", "CONVENTIONS.md"
    tool, argument = "none", ("none", "none")
    start_arguments, continue_arguments = ("--message",), ("--restore-chat-history", "--message")
    plan_arguments = ("--chat-mode", "ask")

    def set_up(self):
        self.env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        settings = {
            "read": [self.rules_file],
            "max-chat-history-tokens": 100_000,
            "show-release-notes": False,
            "check-update": False,
            "analytics-disable": True,
            "gitignore": False,
        }
        self.write_file(".aider.conf.yml", settings)

    def compact_history(self):
        self.run_command(
            "--max-chat-history-tokens",
            "1000",
            *self.mode_arguments,
            *self.continue_arguments,
            "Go on.",
        )


CLIENTS = {
    client_class.program: client_class
    for client_class in (ClaudeCode, Codex, QwenCode, Pi, Opencode, Aider)
}
