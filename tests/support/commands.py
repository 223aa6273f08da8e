"""Runs the installed commands as the user who started a server."""

import json
import os
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from qmlx_plugins.web.discovery import SECRET_HEADER
from tests.support.helpers import wait_until


def run_command(home, *arguments, program="qmlx-plugins", **env):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "QMLX_PLUGINS_"))}
    return subprocess.run(
        [Path(sys.executable).with_name(program), *map(str, arguments)],
        env=inherited | {"HOME": str(home)} | env,
        capture_output=True,
        text=True,
        check=False,
    )


def read_secret(server):
    """Return the secret from the server's announcement file, which is in its home directory."""
    announcements = (json.loads(file.read_text()) for file in server.home.rglob("servers/*.json"))
    return next(
        (
            announcement["secret"]
            for announcement in announcements
            if announcement["port"] == server.port
        ),
        "",
    )


def http_get(server, path, **headers):
    """Return the response, with its text in `body`. By default, send the owner's secret."""
    headers.setdefault(SECRET_HEADER, read_secret(server))
    connection = HTTPConnection("127.0.0.1", server.port, timeout=server.timeout)
    with closing(connection):
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        response.body = response.read().decode()
    return response


def fetch_report(server, name="status"):
    """Fetch a report once all turns have ended, which is just after their replies arrive."""
    wait_until(lambda: not json.loads(http_get(server, "/qmlx/status").body)["running"])
    return json.loads(http_get(server, f"/qmlx/{name}").body)
