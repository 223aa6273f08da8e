"""`qmlx-plugins check`. Imports are deferred, so that the other commands start quickly."""

import signal
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from qmlx_plugins.install.environment import Program


def check(
    flags: Annotated[
        list[str] | None, typer.Argument(help="Your own flags for the server, after --.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="The server's model name or path. Default: a small test model."),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The server's name or path. Default: the first on PATH.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=400, help="System prompt length, in tokens.")] = 2000,
) -> None:
    """Run an agent conversation on the stock and the patched server, and compare the results."""
    from rich.console import Console

    from qmlx_plugins.check.comparison import compare_servers
    from qmlx_plugins.check.process import ServerError
    from qmlx_plugins.check.servers import ServerFactory
    from qmlx_plugins.install.environment import InstallError

    program = _resolve_program(host)
    model = _resolve_model(model) if model else None
    flags = flags or []
    flag_names = (flag.partition("=")[0] for flag in flags if flag.startswith("--"))
    if reserved_flags := [name for name in flag_names if name in program.host.serve_command]:
        raise typer.BadParameter(f"leave out {reserved_flags[0]}, which check sets itself")
    # Raise KeyboardInterrupt on these signals, so that the `with` blocks stop the servers.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(f"Checking {program.path}", *flags)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="qmlx-check-") as directory,
            console.status("Checking"),
        ):
            servers = ServerFactory(program, model, flags, Path(directory), console.print)
            comparison = compare_servers(
                servers, tokens, console.print, evaluate_notices=bool(model)
            )
        passed = comparison.print_report(console)
    except (InstallError, ServerError, ValueError) as error:
        console.print(f"check failed: {error}")
        raise typer.Exit(1) from error
    raise typer.Exit(0 if passed else 1)


def _resolve_program(name: str | None) -> "Program":
    from qmlx_plugins.hosts.registry import HOSTS
    from qmlx_plugins.install.environment import InstallError, find_program, list_programs_on_path

    if name is None and (programs := list_programs_on_path()):
        return programs[0]
    name = name or next(iter(HOSTS))
    try:
        return find_program(HOSTS[name].programs[0] if name in HOSTS else name)
    except InstallError as error:
        raise typer.BadParameter(str(error), param_hint="--host") from None


def _resolve_model(model: str) -> str:
    """Validate a local path. Return a model name unchanged: the server's defaults depend on it."""
    directory = Path(model).expanduser()
    if not (directory.exists() or model.startswith(("/", ".", "~"))):
        return model
    if not (directory / "config.json").is_file():
        raise typer.BadParameter(f"{model} has no config.json", param_hint="--model")
    return str(directory)
