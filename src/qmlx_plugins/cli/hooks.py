"""`qmlx-plugins hooks`: list the active plugins and their errors."""

import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path

import typer

from qmlx_plugins.cli.common import (
    AsJson,
    ConfigOption,
    Json,
    print_json,
    print_line,
    print_table,
    report_errors,
)
from qmlx_plugins.cli.reports import Port, find_server
from qmlx_plugins.support.errors import log
from qmlx_plugins.web import discovery


def hooks(config: ConfigOption = None, port: Port = None, as_json: AsJson = False) -> None:
    """List the running server's plugins and their errors.

    With --config, or if no server is running, load and list the config's plugins instead.
    """
    if config and port:
        raise typer.BadParameter("give --config or --port, not both")
    with report_errors():
        if config or not (port or any(discovery.list_running_servers())):
            report = _load_report(config)
        else:
            server = find_server(port)
            status = server.fetch_report("status")
            report = {"server": server.url, "config": status["config"]["path"]}
            report |= {"problem": status["config"]["problem"], "plugins": status["plugins"]}
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    if report["problem"] or any(plugin["errors"] for plugin in report["plugins"]):
        raise typer.Exit(1)


def _load_report(path: Path | None) -> Json:
    """Load the plugins of the config at `path` in this process, and return their report."""
    from qmlx_plugins.plugins.runtime import Runtime

    def is_below_error_level(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    log.addFilter(is_below_error_level)  # the report already includes the errors
    try:
        with redirect_stdout(sys.stderr):  # a plugin may print
            runtime = Runtime(path)
    finally:
        log.removeFilter(is_below_error_level)
    plugins = [plugin.build_report() for plugin in runtime.plugins.active]
    return {"server": None, "config": str(runtime.path), "problem": "", "plugins": plugins}


def _print_report(report: Json) -> None:
    source = f"In the server at {report['server']}" if report["server"] else "Loaded here"
    has_config_file = Path(report["config"]).exists() or report["problem"]
    print_line(f"{source}, with {report['config'] if has_config_file else 'the default config'}")
    rows = (
        [
            plugin["name"],
            plugin["origin"],
            str(plugin["errors"]),
            ", ".join(plugin["hooks"]).replace("qmlx_", ""),
        ]
        for plugin in report["plugins"]
    )
    print_table(["PLUGIN", "FROM", "ERRORS", "HOOKS"], rows, right=["ERRORS"])
    for plugin in report["plugins"]:
        if plugin["errors"]:
            print_line(f"{plugin['name']} last failed in {plugin['last_error']}")
    for line in report["problem"].splitlines():
        print_line(f"Not applied: {line}")
