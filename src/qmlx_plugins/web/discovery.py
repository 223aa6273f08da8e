"""Server discovery: each server writes a private announcement file, so commands need no port.

The server locks the file until it exits, so an unlocked file is stale. The file holds the secret
that a request for prompt text must send.
"""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from qmlx_plugins.support.paths import DIRECTORIES

SECRET_HEADER = "X-Qmlx-Secret"
TIMEOUT_SECONDS = 10.0
_WILDCARDS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}

_announcement_paths: list[Path] = []  # this process's announcement


class ServerUnreachableError(Exception):
    """No server returned the report. The message names the cause."""


@dataclass(frozen=True)
class Server:
    address: str
    port: int
    host: str = ""  # the package name; empty if it did not announce itself
    key_variable: str = ""  # the environment variable with its API key, if it can have one
    secret: str = field(default="", repr=False)
    why_unreachable: str = ""  # the reason, while it has no port that serves /qmlx/

    @property
    def url(self) -> str:
        address = f"[{self.address}]" if ":" in self.address else self.address
        return f"http://{address}:{self.port}"

    @property
    def page_url(self) -> str:
        """The URL of the page. The secret is in the fragment, which browsers do not send."""
        return f"{self.url}/qmlx/#{self.secret}" if self.secret else f"{self.url}/qmlx/"

    @property
    def headers(self) -> dict[str, str]:
        """The authentication headers for a request to this server."""
        key = os.environ.get(self.key_variable, "").strip()
        if not key:
            return {}
        if not (key.isascii() and key.isprintable()):
            raise ServerUnreachableError(
                f"{self.key_variable} contains a character that is invalid in an HTTP header"
            )
        return {"Authorization": f"Bearer {key}"}

    def open_connection(self, timeout: float | None = TIMEOUT_SECONDS) -> HTTPConnection:
        """Return a direct connection, which uses no proxy and follows no redirect."""
        return HTTPConnection(self.address, self.port, timeout=timeout)

    def fetch_report(self, report: str) -> Any:
        """Return the JSON at /qmlx/`report`, which is "status" or "why"."""
        headers = self.headers | {SECRET_HEADER: self.secret}
        try:
            with closing(self.open_connection()) as connection:
                connection.request("GET", f"/qmlx/{report}", headers=headers)
                response = connection.getresponse()
                status, body = response.status, response.read()
        except (OSError, HTTPException) as error:
            raise ServerUnreachableError(f"no answer from {self.url}: {error}") from None
        if status == HTTPStatus.OK:
            with suppress(ValueError):
                return json.loads(body)
        if status == HTTPStatus.UNAUTHORIZED:
            problem = "refused the API key in" if self.headers else "requires an API key; set"
            raise ServerUnreachableError(f"{self.url} {problem} {self.key_variable}")
        if status == HTTPStatus.FORBIDDEN:
            raise ServerUnreachableError(
                f"{self.url}: {body[:200].decode(errors='replace').strip()}"
            )
        raise ServerUnreachableError(
            f"{self.url} is not a server with qmlx-plugins attached (HTTP {status})"
        )


def announce_server(host: str, address: str, port: int, secret: str = "") -> Server:
    """Announce this process until it exits."""
    server = Server(_WILDCARDS.get(address, address), port, host, secret=secret)
    _write_announcement(server)
    return server


def announce_unreachable(host: str, reason: str) -> None:
    """Announce a server with no routes. `reason` completes a sentence that starts with `host`."""
    _write_announcement(Server("", 0, host, why_unreachable=reason))


def list_running_servers() -> Iterator[Server]:
    return (server for server in _list_announcements() if server.port)


def list_unreachable_reasons() -> list[str]:
    return [
        f"{server.host} {server.why_unreachable}"
        for server in _list_announcements()
        if server.why_unreachable
    ]


def find_server(port: int | None = None) -> Server:
    """Return the server on `port`, or else this user's only running server."""
    servers = sorted(list_running_servers(), key=lambda server: server.port)
    if port is not None:
        return next(
            (server for server in servers if server.port == port), Server("127.0.0.1", port)
        )
    if not servers:
        raise ServerUnreachableError(
            "; ".join(list_unreachable_reasons()) or "no server with qmlx-plugins is running"
        )
    if len(servers) > 1:
        choices = ", ".join(f"{server.port} ({server.host})" for server in servers)
        raise ServerUnreachableError(
            f"{len(servers)} servers are running; choose with --port: {choices}"
        )
    return servers[0]


def _get_servers_directory() -> Path:
    return DIRECTORIES.user_state_path / "servers"


def _write_announcement(server: Server) -> None:
    directory = _get_servers_directory()
    for path in (directory.parent, directory):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    stale = [path for path in directory.glob("*.json") if _read_announcement(path) is None]
    descriptor, name = tempfile.mkstemp(dir=directory)  # never closed: that would release the lock
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.write(descriptor, json.dumps(asdict(server)).encode())
    _announcement_paths[:] = [
        Path(name).rename(_announcement_paths[0] if _announcement_paths else f"{name}.json")
    ]
    for path in stale:
        path.unlink(missing_ok=True)


def _list_announcements() -> Iterator[Server]:
    return filter(None, map(_read_announcement, _get_servers_directory().glob("*.json")))


def _read_announcement(path: Path) -> Server | None:
    with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            fields = json.load(file)
            return Server(**{key: fields[key] for key in fields if key in Server.__annotations__})
    return None
