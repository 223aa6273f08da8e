"""Finds the server that a user names, and the Python environment that it runs in."""

import json
import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from qmlx_plugins.hosts.interface import Host
from qmlx_plugins.hosts.registry import HOSTS, PROGRAMS
from qmlx_plugins.install.boot import normalize_prefix
from qmlx_plugins.support.errors import suggest_name

MIN_PYTHON_VERSION = (3, 11)
TIMEOUT_SECONDS = 60

# These scripts run in the server's Python, which may be older than MIN_PYTHON_VERSION.
_DESCRIBE_SCRIPT = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.metadata, json, site, sysconfig
installed = reversed(list(importlib.metadata.distributions()))
print("\\n" + json.dumps({
    "python": sys.executable,
    "version": sys.version_info[:2],
    "prefix": sys.prefix,
    "site": sysconfig.get_path("purelib"),
    "user_base": site.getuserbase(),
    "user_site": site.getusersitepackages() if site.ENABLE_USER_SITE else "",
    "packages": {package.metadata["Name"] or "": package.version for package in installed},
    "has_trigger": any(hasattr(finder, "qmlx_packages") for finder in sys.meta_path),
}))
"""
_PRINT_EXECUTABLE_SCRIPT = (
    "import os, sys; print('\\npython=' + sys.executable, flush=True); os._exit(0)"
)


class InstallError(Exception):
    """A server cannot be found or patched. The message names the cause and the fix."""


@dataclass(frozen=True)
class Environment:
    """A server's Python environment, as reported by its own interpreter."""

    python: str
    version: tuple[int, int]
    prefix: str
    site: str
    user_base: str
    user_site: str  # empty if this Python does not read one
    packages: dict[str, str]  # versions, by canonical name
    has_trigger: bool  # whether the interpreter starts with the import trigger installed

    @property
    def identity(self) -> str:
        return normalize_prefix(self.prefix)

    @property
    def has_package(self) -> bool:
        return "qmlx-plugins" in self.packages


@dataclass(frozen=True)
class Program:
    """A server's command, or a Python that is to run one with -m."""

    path: Path  # symlinks are not resolved, because they survive an upgrade
    host: Host

    @property
    def interpreter(self) -> list[str]:
        """The shebang's Python and its flags. Empty for a shell script or a binary."""
        with self.path.open("rb") as file:
            line = os.fsdecode(file.readline(4096))
        words = line[2:].split() if line.startswith("#!") else []
        return words if words and is_python(words[0]) else []

    def inspect_environment(self) -> Environment:
        """Run the program's Python to describe it. Raise InstallError if it is unsupported."""
        python = (
            [str(self.path)]
            if is_python(self.path)
            else self.interpreter or self._detect_interpreter()
        )
        try:
            fields = json.loads(run_command([*python, "-c", _DESCRIBE_SCRIPT]).splitlines()[-1])
        except (InstallError, ValueError, IndexError) as error:
            raise InstallError(f"the Python of {self.path} does not run: {error}") from None
        fields["version"] = version = tuple(fields["version"])
        fields["packages"] = {
            canonicalize_name(name): value for name, value in fields["packages"].items()
        }
        if version < MIN_PYTHON_VERSION:
            raise InstallError(
                f"{self.path} runs on Python {format_version(version)}, and qmlx-plugins needs "
                f"{format_version(MIN_PYTHON_VERSION)} or later. Reinstall the server, for example "
                f"with `uv tool install --force --python 3.13 {self.host.name}`."
            )
        if self.host.name not in fields["packages"]:
            raise InstallError(f"{self.host.name} is not installed in {fields['prefix']}")
        return Environment(**fields)

    def _detect_interpreter(self) -> list[str]:
        """Run a wrapper or shim with a sitecustomize that prints `sys.executable` and exits."""
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "sitecustomize.py").write_text(_PRINT_EXECUTABLE_SCRIPT)
            _, separator, python = run_command([self.path, "--help"], directory).rpartition(
                "\npython="
            )
        if not separator:
            raise InstallError(
                f"cannot tell which Python {self.path} starts; name the script inside it"
            )
        return [python.strip()]


def find_program(name: str, host: Host | None = None) -> Program:
    """Find the server command `name` on PATH, or else in this environment's scripts."""
    host = host or PROGRAMS.get(Path(name).name)
    if host is None:
        suggestion = suggest_name(Path(name).name, PROGRAMS)
        raise InstallError(f"{name} is not a supported server; {suggestion}")
    path = shutil.which(Path(name).expanduser() if name.startswith("~") else name)
    if path := path or shutil.which(name, path=sysconfig.get_path("scripts")):
        return Program(Path(path).absolute(), host)
    raise InstallError(f"{name} is not {'a program' if os.sep in name else 'on PATH'}")


def list_programs_on_path() -> list[Program]:
    candidates = ((shutil.which(host.programs[0]), host) for host in HOSTS.values())
    return [Program(Path(path).absolute(), host) for path, host in candidates if path]


def is_python(path: str | Path) -> bool:
    return Path(path).name.lower().startswith("python")


def format_version(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def run_command(
    command: Sequence[str | Path], pythonpath: str = "", *, timeout: float = TIMEOUT_SECONDS
) -> str:
    """Run `command` and return its stdout. Raise InstallError on failure.

    PYTHONPATH is replaced and `QMLX_PLUGINS_*` removed, since a service would not have them. Rust
    backtraces are disabled, because uv would print one after the cause of its error.
    """
    env = {
        name: value for name, value in os.environ.items() if not name.startswith("QMLX_PLUGINS_")
    }
    try:
        result = subprocess.run(
            command,
            env=env | {"PYTHONPATH": pythonpath, "RUST_BACKTRACE": "0", "RUST_LIB_BACKTRACE": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InstallError(str(error)) from None
    if result.returncode:
        stderr_tail = "\n".join(result.stderr.strip().splitlines()[-10:])
        raise InstallError(f"{shlex.quote(str(command[0]))} failed:\n{stderr_tail}")
    return result.stdout
