"""Reproduces each installer's layout of a server, with symlinks to this environment's packages."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from qmlx_plugins.hosts.registry import HOSTS

PACKAGES = Path(sysconfig.get_path("purelib"))
PLUGINS_COMMAND = Path(sys.executable).with_name("qmlx-plugins")
UV = shutil.which("uv") or shutil.which("uv", path=Path(__file__).parents[2] / ".venv-uv/bin")


class Account:
    """A user with a server of one host, and qmlx-plugins in an environment of its own."""

    def __init__(self, home, host):
        self.home = home
        self.host = HOSTS[host]
        self.bin = home / "bin"
        self.program = self.bin / self.host.programs[0]
        self.bin.mkdir(parents=True)
        self.env = {
            "HOME": str(home),
            "PATH": f"{self.bin}:/usr/bin:/bin",
            "PYTHONUSERBASE": str(home / ".local"),
            "PYTHONPATH": "",
            "PYTHONDONTWRITEBYTECODE": "1",  # the links lead into the tests' own environment
            "COLUMNS": "400",
        }

    def run_cli(self, *arguments, answers="", **env):
        env = self.env | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")} | env
        command = [PLUGINS_COMMAND, *map(str, arguments)]
        return subprocess.run(command, env=env, input=answers, capture_output=True, text=True)

    def run_python(self, code):
        command = [self.prefix / "bin/python", "-c", code, self.host.module]  # as in `pip show`
        return subprocess.run(command, env=self.env, capture_output=True, text=True)

    def install_venv(self, **options):
        self._create_environment(self.home / "venv", "#!{python}", **options)

    def install_uv_tool(self):
        """Install under a path with a space, for which uv writes a shell-script shebang."""
        shebang = "#!/bin/sh\n'''exec' '{python}' \"$0\" \"$@\"\n' '''"
        self._create_environment(self.home / "uv tools" / self.host.name, shebang)

    def install_pipx(self):
        self._create_environment(self.home / "pipx/venvs" / self.host.name, "#!{python} -E")

    def install_homebrew(self, version="1.0", user_site=True):
        """Install `version` in its own directory, replacing the previous version."""
        rack = self.home / "brew/Cellar" / self.host.name
        shutil.rmtree(rack, ignore_errors=True)
        self._create_environment(rack / version / "libexec", "#!{python}", user_site=user_site)
        wrapper = rack / version / self.program.name
        _write_script(wrapper, f'#!/bin/bash\nexec "{self.program.resolve()}" "$@"\n')
        self._link_program(wrapper)

    def list_files(self):
        """Return every path in the server's environment."""
        return {
            Path(parent, name)
            for parent, dirs, names in os.walk(self.prefix)
            for name in dirs + names
        }

    def _create_environment(self, prefix, shebang, without=(), user_site=False):
        venv.create(prefix, system_site_packages=user_site, clear=True, symlinks=True)
        self.prefix, self.site = prefix, next(prefix.glob("lib/*/site-packages"))
        for entry in PACKAGES.iterdir():
            if not any(name in entry.name for name in ("qmlx", "__pycache__", *without)):
                (self.site / entry.name).symlink_to(entry)
        (entry,) = importlib.metadata.entry_points(group="console_scripts", name=self.program.name)
        body = f"import sys\nfrom {entry.module} import {entry.attr}\nsys.exit({entry.attr}())\n"
        script = prefix / "bin" / self.program.name
        _write_script(script, f"{shebang.format(python=prefix / 'bin/python')}\n{body}")
        self._link_program(script)

    def _link_program(self, target):
        self.program.unlink(missing_ok=True)
        self.program.symlink_to(target)


def build_wheel(name, directory):
    """Build a wheel from the installed pure-Python package `name`, for offline installation."""
    package = importlib.metadata.distribution(name)
    with zipfile.ZipFile(directory / f"{name}-{package.version}-py3-none-any.whl", "w") as archive:
        for file in package.files:
            if file.locate().exists():
                archive.write(file.locate(), str(file))


def _write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)
