"""Finds the running server and fetches its reports, for the commands that query it."""

import time
from dataclasses import replace
from typing import Annotated

import typer

from qmlx_plugins.cli.common import Json, print_line
from qmlx_plugins.web import discovery

Port = Annotated[
    int | None, typer.Option(min=1, max=65535, help="The server's port, if several are running.")
]


def find_server(port: int | None) -> discovery.Server:
    """Return the running server, with `key_variable` set. Raises ServerUnreachableError."""
    from qmlx_plugins.hosts.registry import HOSTS

    server = discovery.find_server(port)
    key_variables = (host.key_variable for host in HOSTS.values() if server.host in ("", host.name))
    return replace(server, key_variable=next(filter(None, key_variables), ""))


def fetch_report(report: str, port: int | None) -> Json:
    """Fetch the named `report` from the running server, or print the cause and exit with 1."""
    try:
        server = find_server(port)
        response: Json = server.fetch_report(report)
    except discovery.ServerUnreachableError as error:
        print_line(f"qmlx-plugins: {error}", err=True)
        for line in list_resolutions():
            print_line(line, err=True, fg="yellow")
        raise typer.Exit(1) from None
    return {"url": server.url, "page": server.page_url} | response


def list_resolutions() -> list[str]:
    """Return the steps that the user can take when no patched server is running."""
    from qmlx_plugins.install import installation

    if any(discovery.list_running_servers()) or discovery.list_unreachable_reasons():
        return []
    if not installation.read_records():
        return ["Run `qmlx-plugins install`, then start your server as usual."]
    return list(installation.list_problems()) or ["Start your server as usual, or restart it."]


def format_timestamp(timestamp: float) -> str:
    """Format a Unix time as local time, omitting the date if it is today."""
    local_time = time.localtime(timestamp)
    is_today = local_time[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if is_today else "%Y-%m-%d %H:%M:%S", local_time)
