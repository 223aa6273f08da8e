"""`qmlx-plugins install` and `uninstall`: patch a server's environment, and undo the patch."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qmlx_plugins.cli.common import CommandError, print_line, report_errors
from qmlx_plugins.support.errors import ConfigError
from qmlx_plugins.support.paths import DIRECTORIES, find_config
from qmlx_plugins.web import discovery

if TYPE_CHECKING:
    from qmlx_plugins.install.environment import Program

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Answer yes to every question.")]


def install(
    server: Annotated[
        str | None, typer.Argument(help="The server's command or path. Default: all on PATH.")
    ] = None,
    yes: Yes = False,
) -> None:
    """Patch a server, so that its usual command starts it with the cache attached."""
    from qmlx_plugins.install.environment import InstallError, find_program, list_programs_on_path

    with report_errors(InstallError):
        if not (programs := [find_program(server)] if server else list_programs_on_path()):
            raise CommandError("no server is on PATH; name one: qmlx-plugins install PATH")
    installed_count = 0
    for program in programs:
        # Report a failure, then continue with the next program.
        with suppress(typer.Exit), report_errors(InstallError):
            installed_count += _install_program(program, yes)
    if installed_count:
        print_line(
            "Restart the server with your usual command; `qmlx-plugins status` then shows it."
        )
    raise typer.Exit(0 if installed_count == len(programs) else 1)


def _install_program(program: "Program", yes: bool) -> bool:
    """Patch `program` after confirmation. Return False if the user declines."""
    from qmlx_plugins.install import bundle, installation
    from qmlx_plugins.install.environment import format_version

    environment, host = program.inspect_environment(), program.host.name
    directory = installation.get_pth_path(program, environment).parent
    bundle.find_missing_requirements(environment)  # raises on a version conflict, before the prompt
    version, python_version = environment.packages[host], format_version(environment.version)
    print_line(f"{program.path}: {host} {version} on Python {python_version}", bold=True)
    print_line(f"This adds a file and a directory to {directory}, and changes no package.")
    if not (yes or _confirm_action("Patch it?", default=True)):
        print_line("Not patched. Pass --yes to skip the confirmation.")
        return False
    installation.install_bundle(program, environment, print_line)
    installed_version = environment.packages.get(bundle.DISTRIBUTION_NAME)
    print_line(
        f"Patched, with its environment's own {bundle.DISTRIBUTION_NAME} {installed_version}."
        if installed_version
        else "Patched."
    )
    return True


def uninstall(
    server: Annotated[
        str | None,
        typer.Argument(help="The server's command or path. Default: every patched server."),
    ] = None,
    yes: Yes = False,
    keep_data: Annotated[
        bool, typer.Option("--keep-data", help="Keep the store and the journals.")
    ] = False,
    delete_config: Annotated[
        bool, typer.Option("--delete-config", help="Also delete the config file. --yes does not.")
    ] = False,
) -> None:
    """Undo `install`, and offer to delete the store and the journals."""
    from qmlx_plugins.install import installation, launch
    from qmlx_plugins.install.environment import InstallError, find_program, list_programs_on_path

    if keep_data and delete_config:
        raise typer.BadParameter("give --keep-data or --delete-config, not both")
    with report_errors(InstallError):
        paths: list[Path | None] = [None, *(program.path for program in list_programs_on_path())]
        if server:
            recorded_path = Path(server).absolute()  # may no longer exist
            paths = [
                recorded_path
                if recorded_path in installation.read_records()
                else find_program(server).path
            ]
        removed_paths = [
            pth_path for path in paths for pth_path in installation.uninstall_bundle(path)
        ]
        for pth_path in removed_paths:
            print_line(f"Removed {pth_path} and its bundle directory.")
        if not removed_paths:
            print_line(f"{server} is not patched." if server else "No server is patched.")
        if keep_data or installation.read_records() or (server and not removed_paths):
            if delete_config:
                print_line(
                    "Kept the config: to delete it, run `qmlx-plugins uninstall` for all servers."
                )
            return
        if any(discovery.list_running_servers()):
            return print_line(
                "A server still runs patched. To delete its data, stop it and repeat this."
            )
        shutil.rmtree(launch.get_bundles_directory(), ignore_errors=True)
        for description, files in list(_list_user_data()):
            _confirm_and_delete(description, [file for file in files if file.exists()], yes)
        if (config := find_config()).is_file():
            if delete_config:
                config.unlink()
                print_line(f"Deleted {config}")
            else:
                print_line(f"Kept {config}; --delete-config deletes it.")


def _list_user_data() -> Iterator[tuple[str, list[Path]]]:
    """Yield a description and the paths of each kind of data that `uninstall` can delete."""
    from qmlx_plugins.config import load_config
    from qmlx_plugins.store import directories
    from qmlx_plugins.web import state_files

    config = find_config()
    try:
        yield (
            "the store, which holds your prompts",
            [load_config(config).store.dir / directories.STORE_DIRECTORY_NAME],
        )
    except ConfigError as error:
        raise CommandError(f"cannot find the store, so nothing is deleted: {error}") from None
    state_directory = DIRECTORIES.user_state_path
    yield (
        "the journals",
        [
            *sorted(state_directory.glob("*.jsonl")),
            state_directory / state_files.SPEEDS_FILENAME,
            state_directory / state_files.TODAY_FILENAME,
        ],
    )


def _confirm_and_delete(description: str, files: list[Path], yes: bool) -> None:
    names = ", ".join(map(str, files))
    if files and (yes or _confirm_action(f"Delete {description} ({names})?", default=False)):
        for file in files:
            if file.is_dir():
                shutil.rmtree(file)
            else:
                file.unlink()
        print_line(f"Deleted {names}")
    elif files:
        print_line(f"Kept {names}")


def _confirm_action(question: str, *, default: bool) -> bool:
    """Ask `question`. Return False if stdin is at end of file."""
    try:
        return typer.confirm(question, default=default)
    except typer.Abort as error:
        if not isinstance(error.__context__, EOFError):
            raise
        print_line()
        return False
