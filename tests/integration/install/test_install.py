"""Tests `install`, `uninstall` and `run` on servers in other Python environments."""

import json
import os
import stat
import sys
from pathlib import Path

import pytest

from qmlx_plugins.store.directories import STORE_DIRECTORY_NAME
from tests.support.install_layouts import PLUGINS_COMMAND, UV, Account, build_wheel
from tests.support.servers import Server

ATTACHED = "qmlx-plugins attached"
LIST_VERSIONS_SCRIPT = (
    "from importlib.metadata import distributions as d;"
    "print(sorted((str(p.metadata['Name']), p.version) for p in d()))"
)


@pytest.fixture
def account(tmp_path, host):
    return Account(tmp_path / "home", host)


@pytest.fixture
def start_plain_server(account, host, model):
    """Starts the server's plain command, with only what launchd would give it."""

    def start_plain_server(*prefix, **env):
        variables = [f"{key}={value}" for key, value in (account.env | env).items()]
        variables += [f"{key}={value}" for key, value in account.host.offline_environment.items()]
        command = [
            "env",
            "-i",
            *variables,
            *map(str, prefix),
            str(account.program),
            *host.command[1:],
        ]
        return Server(command, model, home=account.home)

    return start_plain_server


def assert_success(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def is_patched(account):
    """Return whether importing the server loads the package. Assert that startup alone does not."""
    code = (
        "import importlib.util, sys; assert not importlib.util.find_spec('qmlx_plugins');"
        f"import {account.host.module}; print('qmlx_plugins' in sys.modules)"
    )
    return assert_success(account.run_python(code)) == "True\n"


@pytest.mark.skipif(not UV, reason="uv is not installed")
def test_install_fetches_missing_dependencies_and_keeps_installed_versions(
    account, start_plain_server, tmp_path
):
    account.install_venv(without=["pluggy", "pathspec", "tomlkit", "tree_sitter"])
    (account.bin / "uv").symlink_to(UV)
    files, versions = account.list_files(), assert_success(account.run_python(LIST_VERSIONS_SCRIPT))
    offline = {"UV_OFFLINE": "1", "UV_NO_CACHE": "1", "UV_FIND_LINKS": str(tmp_path)}
    failed = account.run_cli("install", "--yes", RUST_BACKTRACE="1", **offline)
    assert (failed.returncode, account.list_files()) == (1, files)
    assert "cannot fetch pluggy" in failed.stderr
    assert "pluggy was not found" in " ".join(failed.stderr.replace("qmlx-plugins:", "").split())
    assert "backtrace" not in failed.stderr.lower()

    build_wheel("pluggy", tmp_path)
    assert "Fetching pluggy\n" in assert_success(account.run_cli("install", "--yes", **offline))
    assert assert_success(account.run_python(LIST_VERSIONS_SCRIPT)) == versions
    with start_plain_server() as server:
        assert ATTACHED in server.log
        assert json.loads(assert_success(account.run_cli("status", "--json")))["url"] == server.url
        assert "still runs" in assert_success(account.run_cli("uninstall", "--yes"))
    assert account.list_files() == files


@pytest.mark.parametrize(
    "layout", [pytest.param("install_uv_tool", marks=pytest.mark.long), "install_pipx"]
)
def test_status_prints_the_install_command_after_a_reinstall(account, layout):
    getattr(account, layout)()
    assert_success(account.run_cli("install", account.program.name, "--yes"))
    assert is_patched(account)
    assert "qmlx-plugins install" not in account.run_cli("status").stderr
    getattr(account, layout)()
    assert f"Run `qmlx-plugins install {account.program}`" in account.run_cli("status").stderr


def test_homebrew_directory_is_unchanged_and_an_upgrade_stays_patched(account, start_plain_server):
    account.install_homebrew()
    files = account.list_files()
    assert_success(account.run_cli("install", "--yes"))
    assert account.list_files() == files
    account.install_homebrew("2.0")
    with start_plain_server() as server:
        assert ATTACHED in server.log
    account.install_venv(user_site=True)  # another environment, which reads the same user packages
    assert not is_patched(account)
    assert_success(account.run_cli("uninstall", "--keep-data"))
    assert not list(account.home.rglob("qmlx_plugins_*"))


def test_server_starts_unpatched_after_an_upgrade_removes_a_dependency(account):
    account.install_venv()
    assert_success(account.run_cli("install", "--yes"))
    for entry in account.site.glob("xxhash*"):
        entry.unlink()
    started = account.run_python(f"import {account.host.module}")
    assert started.returncode == 0
    assert "NOT attached" in started.stderr
    assert "lacks xxhash" in account.run_cli("status").stderr


def test_nothing_changes_without_consent(account):
    account.install_venv()
    files = account.list_files()
    assert [account.run_cli("install", answers=text).returncode for text in ("", "n\n")] == [1, 1]
    assert account.list_files() == files


def test_a_package_that_is_too_old_is_named_and_kept(account):
    account.install_venv(without=["wrapt"])
    (account.site / "wrapt-1.0.dist-info").mkdir()
    (account.site / "wrapt-1.0.dist-info/METADATA").write_text("Name: wrapt\nVersion: 1.0\n")
    files, result = account.list_files(), account.run_cli("install", "--yes")
    assert (result.returncode, account.list_files()) == (1, files)
    assert "has wrapt 1.0" in result.stderr


def test_a_python_that_is_too_old_is_named(account):
    account.install_venv()
    (account.site / "old.pth").write_text("import sys; sys.version_info = (3, 10, 0)\n")
    for arguments in (["install", "--yes"], ["run", account.program]):
        assert (
            "runs on Python 3.10, and qmlx-plugins needs 3.11" in account.run_cli(*arguments).stderr
        )


def test_uninstall_deletes_only_what_the_user_agrees_to(account):
    assert_success(account.run_cli("init"))
    (config,) = account.home.rglob("qmlx.toml")
    assert stat.S_IMODE(config.stat().st_mode) == 0o600
    config.write_text("[store]\ndir = '~/mine'\n")
    store, unrelated_file = (
        account.home / "mine" / STORE_DIRECTORY_NAME,
        account.home / "mine/notes.txt",
    )
    store.mkdir(parents=True)
    unrelated_file.touch()
    assert_success(account.run_cli("uninstall"))
    assert store.exists()
    assert_success(account.run_cli("uninstall", answers="y\nn\n"))
    assert (store.exists(), config.exists()) == (False, True)
    assert "--delete-config" in assert_success(account.run_cli("uninstall", "--yes", answers="y\n"))
    assert account.run_cli("uninstall", "--keep-data", "--delete-config").returncode == 2
    assert config.read_text() == "[store]\ndir = '~/mine'\n"
    assert_success(account.run_cli("uninstall", "--delete-config"))
    assert (config.exists(), unrelated_file.exists()) == (False, True)


def test_run_patches_a_server_that_install_cannot(account, start_plain_server):
    account.install_homebrew(user_site=False)
    (account.site / "sitecustomize.py").write_text("print('its own start-up', flush=True)")
    files = account.list_files()
    assert f"qmlx-plugins run {account.program}" in account.run_cli("install", "--yes").stderr
    with start_plain_server(
        PLUGINS_COMMAND, "run", PYTHONPATH=os.environ.get("PYTHONPATH", "")
    ) as server:
        assert ATTACHED in server.log
        assert "its own start-up" in server.log
    assert account.list_files() == files


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["/no/such/bin/mlx_lm.server"], "/no/such/bin/mlx_lm.server is not a program"),
        (["mlx-lm.server"], "did you mean 'mlx_lm.server'"),
        ([Path(sys.executable), "server.py"], "must be followed by -m"),
    ],
)
def test_run_rejects_an_invalid_command(account, command, message):
    result = account.run_cli("run", *command)
    assert result.returncode == 2
    assert message in result.stderr
