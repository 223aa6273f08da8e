"""`qmlx-plugins connect`: start an agent against the running server."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from subprocess import SubprocessError
from typing import TYPE_CHECKING, Annotated

import typer

from qmlx_plugins.cli.common import CommandError, Json, print_line, report_errors
from qmlx_plugins.cli.reports import Port, find_server, list_resolutions
from qmlx_plugins.support.errors import suggest_name
from qmlx_plugins.support.paths import DIRECTORIES
from qmlx_plugins.web import discovery

if TYPE_CHECKING:
    from qmlx_plugins.agents.profile import Profile

MIN_CONTEXT_WINDOW = 1024


def connect(
    agent: Annotated[
        str, typer.Argument(help="aider, claude-code, codex, opencode, pi or qwen-code.")
    ],
    agent_arguments: Annotated[
        list[str] | None, typer.Argument(help="Arguments for the agent, after `--`.")
    ] = None,
    print_settings: Annotated[
        bool, typer.Option("--print", help="Print the settings for permanent use instead.")
    ] = False,
    context_window: Annotated[
        int | None,
        typer.Option(min=MIN_CONTEXT_WINDOW, help="Limit the context window to this many tokens."),
    ] = None,
    port: Port = None,
) -> None:
    """Start an agent against the running server, without editing the agent's files."""
    from qmlx_plugins.agents.process import run_agent
    from qmlx_plugins.agents.profile import Endpoint, load_profiles

    profiles = load_profiles()
    aliases = {profile.program: profile for profile in profiles.values()}
    if (profile := (profiles | aliases).get(agent.lower())) is None:
        raise typer.BadParameter(f"unknown agent {agent!r}; {suggest_name(agent, profiles)}")
    if print_settings and agent_arguments:
        raise typer.BadParameter("--print starts no agent, so it takes no arguments for one")
    with report_errors(SubprocessError):
        server, report = _fetch_status(port)
        _check_server(profile, report)
        if not print_settings:
            _check_installation(profile)
        window, window_source = select_context_window(report, context_window)
        endpoint = Endpoint(server.url, report["model"]["request_name"], window)
        if server.headers:
            api_key = os.environ[server.key_variable].strip()
            endpoint = replace(endpoint, api_key="YOUR_API_KEY" if print_settings else api_key)
        print_line(
            f"Server: {server.url}. Context window: {window:,} tokens, {window_source}.", err=True
        )
        can_ask = not print_settings and sys.stdin.isatty() and sys.stderr.isatty()
        suggest_append_only(profile, report, can_ask=can_ask)
        if print_settings:
            for line in profile.format_instructions(endpoint).split("\n"):
                print_line(line)
            return
        exit_status = run_agent(profile, endpoint, agent_arguments or [])
    raise typer.Exit(exit_status)


def select_context_window(report: Json, requested_window: int | None) -> tuple[int, str]:
    """Return the smallest known limit in tokens, and a description of its source."""
    model_window = report["model"]["context_window"]
    memory_window = report["scheduler"]["max_prompt_tokens"]
    if memory_window is not None and memory_window < MIN_CONTEXT_WINDOW:
        raise CommandError(
            f"this machine's memory holds only {memory_window:,} tokens beside the model. Raise "
            "the limit with `sudo sysctl iogpu.wired_limit_mb=N`, and restart the server."
        )
    if not (model_window or requested_window):
        raise CommandError("the model declares no context window. Add `--context-window TOKENS`.")
    comparison = f" (the model's is {model_window:,})" if model_window else ""
    limits = [
        (model_window, "the model's"),
        (memory_window, f"as many as this machine's memory holds{comparison}"),
        (requested_window, f"from --context-window{comparison}"),
    ]
    known_limits = [(tokens, source) for tokens, source in limits if tokens]
    return min(known_limits, key=lambda limit: limit[0])


def suggest_append_only(profile: "Profile", report: Json, *, can_ask: bool) -> None:
    """Explain `append_only` until the user has answered once. Only a yes edits the config."""
    answer_marker = DIRECTORIES.user_state_path / "append-only-offered"
    config = report["config"]
    is_available = any(plugin["name"] == "stability" for plugin in report["plugins"])
    is_enabled = config["settings"]["stability"]["append_only"]
    if is_enabled or answer_marker.exists() or not (is_available and profile.preamble_changes):
        return
    print_line(
        f"{profile.title} changes the start of its prompt {profile.preamble_changes}, "
        "and the server then prefills the whole conversation again.",
        err=True,
    )
    print_line(
        "With `append_only = true` under [stability], the model keeps the old start and gets the "
        "change as a short notice, so only that notice is prefilled.",
        err=True,
    )
    if not (can_ask and report["is_owner"]) or config["problem"]:
        return
    if typer.confirm(f"Turn it on in {config['short_path']}?", default=False, err=True):
        from qmlx_plugins.config.editing import add_settings

        add_settings(Path(config["path"]), ["append_only = true"])
    answer_marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    answer_marker.touch()


def _fetch_status(port: int | None) -> tuple[discovery.Server, Json]:
    try:
        server = find_server(port)
        return server, server.fetch_report("status")
    except discovery.ServerUnreachableError as error:
        resolutions = list_resolutions()
        ports = [str(server.port) for server in discovery.list_running_servers()]
        if port and ports and str(port) not in ports:
            resolutions = [f"Use `--port {ports[0]}`, where a patched server is running."]
        raise CommandError(" ".join([f"{str(error).rstrip('.')}.", *resolutions])) from None


def _check_server(profile: "Profile", report: Json) -> None:
    from qmlx_plugins.hosts.mlx_lm.hints import describe_missing_api

    model = report["model"]
    if report["host"]["name"] == "mlx-lm" and (error := describe_missing_api(profile.api_route)):
        raise CommandError(error)
    if "request_name" not in model:
        raise CommandError(
            "the server runs an older qmlx-plugins. Run `qmlx-plugins install`, and restart it."
        )
    if model["request_name"]:
        return
    if model["state"] == "loading":
        raise CommandError(
            f"{model['name']} is still loading. Run this command again when it is ready."
        )
    raise CommandError("the server has no usable model. Run `qmlx-plugins status` for the cause.")


def _check_installation(profile: "Profile") -> None:
    if not shutil.which(profile.program):
        raise CommandError(f"`{profile.program}` is not on PATH. Run `{profile.install_command}`.")
    for path in map(os.path.expandvars, profile.managed_paths):
        if Path(path).exists():
            raise CommandError(
                f"temporary settings would hide the system settings in {path}. "
                f"Run `qmlx-plugins connect {profile.name} --print` instead."
            )
