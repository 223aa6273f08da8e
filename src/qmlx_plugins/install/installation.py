"""Installs and removes a bundle, and the .pth file that makes the server's Python load it.

Installations are recorded outside the server's environment, so that `status` can detect one that an
upgrade removed.
"""

import json
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from qmlx_plugins.install.bundle import Bundle, PrintLine, compute_environment_key
from qmlx_plugins.install.environment import Environment, InstallError, Program, find_program
from qmlx_plugins.support.paths import DIRECTORIES

# This line does nothing if the bundle has been deleted.
_PTH_TEMPLATE = (
    "import os, importlib.machinery; os.path.isfile({boot!a}) and exec("
    "importlib.machinery.SourceFileLoader('boot', {boot!a}).get_code('boot'), "
    "{{'__name__': 'qmlx_plugins_boot'}})\n"
)


def get_pth_path(program: Program, environment: Environment) -> Path:
    """Return the .pth path: in site-packages, or the user's if that is Homebrew's or read-only."""
    is_homebrew = environment.identity != os.path.realpath(environment.prefix)
    can_use_site = not is_homebrew and os.access(environment.site, os.W_OK)
    if not (can_use_site or environment.user_site):
        raise InstallError(
            f"{environment.site} is read-only or managed by Homebrew, and its Python reads no "
            "user packages. "
            f"Start the server with `qmlx-plugins run {shlex.quote(str(program.path))} ...`."
        )
    directory = environment.site if can_use_site else environment.user_site
    return Path(directory, f"qmlx_plugins_{compute_environment_key(environment)}.pth")


def install_bundle(program: Program, environment: Environment, print_line: PrintLine) -> None:
    """Build the bundle if needed, write and verify its .pth file, and record the installation."""
    pth = get_pth_path(program, environment)
    bundle = _get_bundle(pth, environment)
    if bundle.find_problem():
        bundle.build(print_line)
    pth.unlink(missing_ok=True)  # also clears macOS's hidden flag, which makes Python skip it
    pth.write_text(_PTH_TEMPLATE.format(boot=str(bundle.boot_file)))
    if not program.inspect_environment().has_trigger:
        _delete_installation(pth)
        raise InstallError(f"the Python of {program.path} does not read {pth}")
    records = read_records()
    previous_pth = records.get(program.path)
    records[program.path] = pth
    if previous_pth and previous_pth not in records.values():
        _delete_installation(previous_pth)
    _write_records(records)


def uninstall_bundle(path: Path | None) -> list[Path]:
    """Undo `install` for the server at `path`, or for all if None.

    Return the removed .pth files.
    """
    records = read_records()
    pth_paths = {pth for program_path, pth in records.items() if path in (None, program_path)}
    with suppress(InstallError):  # it may be recorded under another path, or not at all
        if path:
            program = find_program(str(path))
            pth_paths.add(get_pth_path(program, program.inspect_environment()))
    removed = sorted(pth for pth in pth_paths if pth.exists())
    for pth in pth_paths:
        _delete_installation(pth)
    _write_records(
        {program_path: pth for program_path, pth in records.items() if pth not in pth_paths}
    )
    return removed


def find_problem(program: Program, environment: Environment) -> str:
    """Return why `program` does not load this version of the package, or an empty string."""
    if not environment.has_trigger:
        return "is not patched"
    return _get_bundle(get_pth_path(program, environment), environment).find_problem()


def list_problems() -> Iterator[str]:
    """Yield a message, with the command that fixes it, for each broken installation."""
    for path in filter(Path.exists, read_records()):
        try:
            program = find_program(str(path))
            if problem := find_problem(program, program.inspect_environment()):
                fix_command = f"qmlx-plugins install {shlex.quote(str(path))}"
                yield (
                    f"Since an upgrade, {path} {problem}. "
                    f"Run `{fix_command}`, and restart the server."
                )
        except InstallError as error:
            yield str(error)


def read_records() -> dict[Path, Path]:
    """Return the .pth path of each patched program, keyed by the program's path."""
    with suppress(OSError, ValueError):
        return {
            Path(path): Path(pth)
            for path, pth in json.loads(_get_records_path().read_bytes()).items()
        }
    return {}


def _write_records(records: dict[Path, Path]) -> None:
    file = _get_records_path()
    if not records:
        return file.unlink(missing_ok=True)
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.write_text(json.dumps({str(path): str(pth) for path, pth in records.items()}, indent=2))


def _get_records_path() -> Path:
    return DIRECTORIES.user_state_path / "installed.json"


def _get_bundle(pth: Path, environment: Environment) -> Bundle:
    return Bundle(pth.with_suffix(".bundle"), environment)


def _delete_installation(pth: Path) -> None:
    pth.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(pth.with_suffix(".bundle"))
