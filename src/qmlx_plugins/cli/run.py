"""`qmlx-plugins run`: run the user's server command with the package attached."""

import importlib.metadata
import os
import sys
import sysconfig
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qmlx_plugins.cli.common import ConfigOption, print_line, report_errors
from qmlx_plugins.support.paths import CONFIG_VARIABLE, find_config

if TYPE_CHECKING:
    from qmlx_plugins.install.environment import Program


def run(
    command: Annotated[list[str], typer.Argument(help="Your usual command for the server.")],
    config: ConfigOption = None,
) -> None:
    """Start a server with the cache attached, without installing into it."""
    from qmlx_plugins.hosts.activate import DISABLE_VARIABLE, register_import_hooks
    from qmlx_plugins.install import launch
    from qmlx_plugins.install.environment import InstallError

    try:
        program = launch.resolve_program(command)
    except InstallError as error:
        raise typer.BadParameter(str(error)) from None
    if program.host.service_command in list(pairwise(command)):
        raise typer.BadParameter(
            "a service starts without this prefix; run `qmlx-plugins install` in its account"
        )
    # inherited by the servers that it spawns
    os.environ[CONFIG_VARIABLE] = str(find_config(config))
    os.environ.pop(DISABLE_VARIABLE, None)
    if entry_point := _find_local_entry_point(program):
        register_import_hooks(config)
        sys.argv = [str(program.path), *command[1:]]
        sys.exit(entry_point.load()())
    with report_errors(InstallError):
        progress = partial(print_line, err=True)
        launch_spec = launch.prepare_launch(
            program, program.inspect_environment(), progress, launch.get_bundles_directory()
        )
        os.execve(
            launch_spec.program, [launch_spec.program, *command[1:]], os.environ | launch_spec.env
        )


def _find_local_entry_point(program: "Program") -> importlib.metadata.EntryPoint | None:
    """Return the entry point of `program` if it is in this environment, and can run in-process."""
    path = program.path.resolve()
    if path.parent != Path(sysconfig.get_path("scripts")).resolve():
        return None
    scripts = importlib.metadata.entry_points(group="console_scripts", name=path.name)
    return next(iter(scripts), None)
