"""The `qmlx-plugins` command. Subcommands import slow modules only when they run."""

import typer

from qmlx_plugins.check.command import check
from qmlx_plugins.cli.cache import cache
from qmlx_plugins.cli.connect import connect
from qmlx_plugins.cli.hooks import hooks
from qmlx_plugins.cli.init import init
from qmlx_plugins.cli.install import install, uninstall
from qmlx_plugins.cli.run import run
from qmlx_plugins.cli.status import status
from qmlx_plugins.cli.warm import warm
from qmlx_plugins.cli.why import why

app = typer.Typer(
    help="Keep the prompt cache of a local model server warm.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(install)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(connect)
app.command()(check)
app.command()(status)
app.command()(why)
app.command()(warm)
app.add_typer(cache, name="cache")
app.command()(hooks)
app.command()(init)
app.command()(uninstall)


def main() -> None:
    app()
