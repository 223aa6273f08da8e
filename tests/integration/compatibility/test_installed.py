"""A server that release 0.2.1 patched starts, upgrades and uninstalls with this package.

tests/data/interface-0.2.1/installed holds what its `install` wrote, with placeholders for paths.
The bundle's copy of the package is not stored, so the current package substitutes for it.
"""

import hashlib
import shutil
import sys
from pathlib import Path

import pytest

import qmlx_plugins
from tests.support.install_layouts import Account
from tests.support.servers import Server

INSTALLED_DIRECTORY = Path(__file__).parents[2] / "data/interface-0.2.1/installed"
STATE_DIRECTORY = "Library/Application Support" if sys.platform == "darwin" else ".local/state"


def copy_package(directory):
    shutil.copytree(Path(qmlx_plugins.__file__).parent, directory / "qmlx_plugins")
    metadata = directory / "qmlx_plugins-0.2.1.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Metadata-Version: 2.1\nName: qmlx-plugins\nVersion: 0.2.1\n")


def restore_installation(account):
    """Write the released files into `account`. Returns the .pth file and the boot file."""
    prefix = str(account.prefix.resolve())
    stem = account.site / f"qmlx_plugins_{hashlib.sha256(ascii(prefix).encode()).hexdigest()[:8]}"
    paths = {
        "pth.txt": stem.with_suffix(".pth"),
        "sitecustomize.txt": stem.with_suffix(".bundle") / "boot/sitecustomize.py",
        "installed.json": account.home / STATE_DIRECTORY / "qmlx-plugins/installed.json",
    }
    for name, path in paths.items():
        text = (INSTALLED_DIRECTORY / name).read_text()
        for placeholder, value in (
            ("STEM", stem),
            ("PREFIX", prefix),
            ("PROGRAM", account.program),
        ):
            text = text.replace(f"@{placeholder}@", str(value))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    copy_package(stem.with_suffix(".bundle") / "packages")
    return paths["pth.txt"], paths["sitecustomize.txt"]


@pytest.fixture
def account(tmp_path, host):
    account = Account(tmp_path / "home", host)
    account.install_venv()
    return account


@pytest.mark.every_python
def test_the_released_boot_file_starts_this_package_and_is_upgraded(account, host, model):
    pth_file, boot_file = restore_installation(account)
    released_boot_code = boot_file.read_text()
    variables = [
        f"{key}={value}" for key, value in (account.env | account.host.offline_environment).items()
    ]
    command = ["env", "-i", *variables, str(account.program), *host.command[1:]]
    with Server(command, model, home=account.home) as server:
        assert "qmlx-plugins attached" in server.log
        assert "has another version of qmlx-plugins" in account.run_cli("status").stdout

    assert account.run_cli("install", "--yes").returncode == 0
    assert list(account.site.glob("qmlx_plugins_*.pth")) == [pth_file]
    assert boot_file.read_text() != released_boot_code
    assert "qmlx-plugins install" not in account.run_cli("status").stderr


def test_the_released_installation_is_uninstalled(account):
    original_files = account.list_files()
    restore_installation(account)
    account.program.unlink()  # only installed.json leads to the files now
    assert "Removed" in account.run_cli("uninstall", "--keep-data").stdout
    assert account.list_files() == original_files
    assert not list(account.home.rglob("installed.json"))
