"""Starts a patched server, and the servers that it spawns, without modifying its environment."""

import os
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from qmlx_plugins.hosts.registry import HOSTS
from qmlx_plugins.install import installation
from qmlx_plugins.install.bundle import Bundle, PrintLine, compute_environment_key
from qmlx_plugins.install.environment import (
    Environment,
    InstallError,
    Program,
    find_program,
    is_python,
)
from qmlx_plugins.support.paths import DIRECTORIES


class LaunchSpec(NamedTuple):
    program: str
    env: dict[str, str]  # variables to add to the environment


def resolve_program(command: list[str]) -> Program:
    """Return the server that `command` starts, by name or as `python -m module`."""
    if not is_python(command[0]):
        return find_program(command[0])
    package = command[2].partition(".")[0] if command[1:2] == ["-m"] and command[2:] else ""
    for host in HOSTS.values():
        if host.module.partition(".")[0] == package:
            return find_program(command[0], host)
    raise InstallError(f"{command[0]} must be followed by -m and a server's module")


def prepare_launch(
    program: Program, environment: Environment, print_line: PrintLine, directory: Path
) -> LaunchSpec:
    """Return how to start `program` patched.

    Unless it is already patched, build a bundle in `directory`.
    """
    if not installation.find_problem(program, environment):
        return LaunchSpec(str(program.path), {})
    bundle = Bundle(directory / compute_environment_key(environment), environment)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(bundle.directory.with_suffix(".lock")):
        if bundle.find_problem():
            bundle.build(print_line)
        path = _strip_interpreter_flags(program, bundle.directory)
    paths = filter(None, [str(bundle.boot_file.parent), os.environ.get("PYTHONPATH")])
    return LaunchSpec(str(path), {"PYTHONPATH": os.pathsep.join(paths)})


def _strip_interpreter_flags(program: Program, directory: Path) -> Path:
    """Return a copy of the script without Python flags, since pipx's -E ignores PYTHONPATH.

    Changing the command line is not enough, because a server may run its own command again.
    """
    if len(program.interpreter) < 2:
        return program.path
    copy, body = directory / program.path.name, program.path.read_bytes().partition(b"\n")[2]
    copy.write_bytes(os.fsencode(f"#!{program.interpreter[0]}\n") + body)
    copy.chmod(0o700)
    return copy


def get_bundles_directory() -> Path:
    return DIRECTORIES.user_data_path / "bundles"
