"""Creates the servers of `check`: stock, patched, and patched with restores disabled."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from qmlx_plugins.check import split_plan
from qmlx_plugins.check.conversation import Progress
from qmlx_plugins.check.process import ServerError, ServerProcess
from qmlx_plugins.hosts.activate import DISABLE_VARIABLE
from qmlx_plugins.install import launch
from qmlx_plugins.install.environment import Program
from qmlx_plugins.support.paths import CONFIG_VARIABLE

TIMEOUT_SECONDS = 1800
_RECORDING_CONFIG = "store.dir = 'store'\nhooks.paths = ['recorder.py']\n"
_REPLAY_CONFIG = f"{_RECORDING_CONFIG}store.restore = false\nhooks.disabled = ['prefill_ahead']\n"
_BUILD_SCRIPT = (
    "import sys, pathlib, {module}; from qmlx_plugins.check.model import build_model;"
    "build_model(pathlib.Path(sys.argv[1]), vision={vision})"
)


class ServerFactory:
    """Creates servers with the host's defaults plus `flags`. Builds a model if `model` is None."""

    def __init__(
        self,
        program: Program,
        model: str | None,
        flags: Sequence[str],
        temporary_directory: Path,
        progress: Progress,
    ) -> None:
        self._program = program
        self._flags = flags
        self._temporary_directory = temporary_directory
        self._environment = environment = program.inspect_environment()
        self._launch = launch.prepare_launch(
            program, environment, progress, temporary_directory / "bundles"
        )
        self._env = {"PYTHONUSERBASE": environment.user_base}
        # Published models have a vision tower, so add one if the server can load it. The stock
        # vision lane gives a long prompt's later chunks wrong positions, so it is then no
        # reference.
        vision = program.host.vision_package in environment.packages
        self.stock_is_reference = model is None and not vision
        self.model = model or self._build_model(vision)
        shutil.copy(Path(__file__).with_name("recorder.py"), temporary_directory)

    def create_stock_server(self) -> ServerProcess:
        return self._create_server("stock", str(self._program.path), {DISABLE_VARIABLE: "1"})

    def create_patched_server(
        self, name: str = "patched", config: str = _RECORDING_CONFIG
    ) -> ServerProcess:
        file = self._temporary_directory / f"{name}.toml"
        file.write_text(config)
        return self._create_server(
            name, self._launch.program, self._launch.env | {CONFIG_VARIABLE: str(file)}
        )

    def rewrite_config(self, setting: str) -> None:
        """Give the running patched server one TOML `setting`, which it then reloads."""
        (self._temporary_directory / "patched.toml").write_text(f"{_RECORDING_CONFIG}{setting}\n")

    def run_python(self, *arguments: str) -> str:
        """Run the server's Python with this package on its path, and return its output."""
        command = [self._environment.python, "-P", *arguments]
        env = os.environ | self._launch.env | {DISABLE_VARIABLE: "1"}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        if result.returncode:
            raise ServerError(result.stderr.strip().rpartition("\n")[2])
        return result.stdout

    def create_uncached_server(self) -> ServerProcess | None:
        """Create a server that replays the patched run's splits.

        Return None if no run was logged.
        """
        if not (log := self._temporary_directory / "passes.jsonl").exists():
            return None
        split_plan.write_plan(log, self._temporary_directory / "plan.json")
        return self.create_patched_server("uncached", _REPLAY_CONFIG)

    def _create_server(self, name: str, program: str, env: dict[str, str]) -> ServerProcess:
        host = self._program.host
        home = self._temporary_directory / name
        env = self._env | env
        command = [program, *host.serve_command[1:], *self._flags]
        return ServerProcess(host, command, self.model, home, env=env, timeout=TIMEOUT_SECONDS)

    def _build_model(self, vision: bool) -> str:
        """Build the small model in the server's Python, since this one may not have MLX."""
        self._env["MLX_ENABLE_TF32"] = "0"  # or some GPUs multiply float32 at lower precision
        directory = str(self._temporary_directory / "model")
        code = _BUILD_SCRIPT.format(module=self._program.host.module, vision=vision)
        try:
            self.run_python("-c", code, directory)
        except ServerError as error:
            prefix = self._environment.prefix
            raise ServerError(f"cannot build a model in {prefix}: {error}") from None
        return directory
