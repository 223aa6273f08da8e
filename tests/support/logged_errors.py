"""Fails a test if its server, or its own process, logged an unexpected error.

A test that causes one declares it: `@pytest.mark.logged_error("a pattern for its log line")`.
"""

import re

import pytest

from qmlx_plugins.check.process import ServerProcess

LOGGED_ERROR = re.compile(r"qmlx-plugins failed while .*|plugin \S+ failed in .*")


class ServerLogs:
    """Collects the text that the servers have logged since the previous `pop_unread_text`."""

    def __init__(self):
        self.read_offsets, self.unread_text = {}, ""

    def read_server_log(self, server):
        if server.log_file.exists():
            log = server.log
            self.unread_text += log[self.read_offsets.get(server.log_file, (None, 0))[1] :]
            self.read_offsets[server.log_file] = server, len(log)

    def pop_unread_text(self):
        for server, _ in list(self.read_offsets.values()):
            if server.process.poll() is None:
                self.read_server_log(server)
        text, self.unread_text = self.unread_text, ""
        return text


@pytest.fixture(scope="session", autouse=True)
def server_logs():
    logs = ServerLogs()

    def read_log_after(method):
        def wrapper(server, *args, **kwargs):
            try:
                return method(server, *args, **kwargs)
            finally:
                logs.read_server_log(server)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in ("start", "stop"):
            patch.setattr(ServerProcess, name, read_log_after(getattr(ServerProcess, name)))
        yield logs


def find_unexpected_errors(log, expected):
    """Return a log excerpt for each error that matches none of the `expected` patterns."""
    return [
        log[match.start() : match.start() + 3000]
        for match in LOGGED_ERROR.finditer(log)
        if not any(re.search(pattern, match[0]) for pattern in expected)
    ]


@pytest.fixture(autouse=True)
def _fail_on_unexpected_error(request, server_logs, caplog):
    yield
    process_log = "\n".join(map(caplog.handler.format, caplog.get_records("call")))
    expected = [
        pattern for mark in request.node.iter_markers("logged_error") for pattern in mark.args
    ]
    for error in find_unexpected_errors(
        f"{server_logs.pop_unread_text()}\n{process_log}", expected
    ):
        pytest.fail(f"an unexpected error was logged: {error}", pytrace=False)
