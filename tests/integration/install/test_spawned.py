"""Rapid-MLX starts its server as a child process from `start`, `chat`, `launch` and `service`."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.helpers import wait_until
from tests.support.install_layouts import PLUGINS_COMMAND, Account

pytestmark = pytest.mark.rapid_mlx


@pytest.fixture
def account(tmp_path, host):
    account = Account(tmp_path / "home", host)
    account.env |= account.host.offline_environment
    return account


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_patched(account, *arguments):
    """Yields the status of the server that the command spawns."""
    env = account.env | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    command = [PLUGINS_COMMAND, "run", *map(str, arguments)]
    parent = psutil.Popen(command, env=env, stdin=subprocess.PIPE, cwd=account.home)
    try:
        status = json.loads(wait_until(lambda: account.run_cli("status", "--json").stdout))
        assert status["pid"] != parent.pid
        yield status
    finally:
        detached = (int(file.read_text()) for file in account.home.glob(".rapid-mlx/launch.pid"))
        for pid in [*(child.pid for child in parent.children(True)), parent.pid, *detached]:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
        parent.communicate()


@pytest.mark.long
def test_start_under_run_spawns_a_patched_server(account, model, port):
    flags = ["--model", model, "--port", port, "--no-setup", "--yes"]
    with run_patched(account, "rapid-mlx", "start", *flags) as status:
        assert status["url"].endswith(f":{port}")


@pytest.mark.long
def test_launch_from_pipx_under_run_spawns_a_patched_server(account, model, port):
    account.install_pipx()
    (account.home / ".continue").mkdir()
    flags = ["--model", model, "--port", port, "--server-url", f"http://127.0.0.1:{port}"]
    with run_patched(
        account, "rapid-mlx", "launch", "continue-dev", "--start-server", *flags
    ) as status:
        assert status["url"].endswith(f":{port}")


def test_run_rejects_service_installation(account):
    result = account.run_cli("run", "rapid-mlx", "service", "install", "--dry-run")
    assert result.returncode == 2
    assert "qmlx-plugins install" in result.stderr
