"""Runs an agent in the foreground, with settings that last for that run."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import FrameType
from urllib.parse import urlsplit

from qmlx_plugins.agents.profile import Endpoint, Profile

VERSION_TIMEOUT_SECONDS = 60
# The terminal sends these to the whole process group, so the agent already receives them.
_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def run_agent(profile: Profile, endpoint: Endpoint, user_arguments: list[str]) -> int:
    """Return the agent's exit status, or 128 plus the number of the signal that ended it."""
    profile = _adapt_to_version(profile)
    process: subprocess.Popen[bytes] | None = None

    def forward_signal(number: int, _: FrameType | None) -> None:
        if process is None:
            raise SystemExit(128 + number)
        if number in _FORWARDED_SIGNALS:
            process.send_signal(number)

    numbers = (*_TERMINAL_SIGNALS, *_FORWARDED_SIGNALS)
    previous_handlers = {
        number: signal.signal(number, forward_signal)
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        with tempfile.TemporaryDirectory(prefix="qmlx-connect-") as directory:
            launch = profile.create_launch(endpoint, Path(directory), user_arguments)
            environment = os.environ | launch.environment | _bypass_proxy(os.environ, endpoint)
            process = subprocess.Popen([profile.program, *launch.arguments], env=environment)
            exit_status = process.wait()
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    return exit_status if exit_status >= 0 else 128 - exit_status


def _adapt_to_version(profile: Profile) -> Profile:
    """Add the arguments that the installed version needs. Raises SubprocessError."""
    if not profile.version_arguments:
        return profile
    output = subprocess.check_output(
        [profile.program, "--version"], stdin=subprocess.DEVNULL, timeout=VERSION_TIMEOUT_SECONDS
    )
    if not (version := re.search(rb"(\d+)\.\d+", output)):
        raise subprocess.SubprocessError(f"`{profile.program} --version` printed no version")
    arguments = list(profile.arguments)
    for min_version, extra_arguments in profile.version_arguments.items():
        if int(version[1]) >= int(min_version):
            arguments += extra_arguments
    return replace(profile, arguments=arguments)


def _bypass_proxy(environment: Mapping[str, str], endpoint: Endpoint) -> dict[str, str]:
    """Return the variables that keep prompts for `endpoint` away from an HTTP proxy."""
    hosts = environment.get("no_proxy") or environment.get("NO_PROXY")
    if hosts == "*":
        return {}
    hosts = ",".join(filter(None, [hosts, urlsplit(endpoint.url).hostname]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
