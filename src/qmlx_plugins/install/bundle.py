"""Builds a bundle: a directory with this package and the dependencies that a server lacks.

The bundle is appended to the server's `sys.path`, and only when the server is imported. So no
installed version changes, and neither pip nor another program sees it.
"""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from qmlx_plugins.hosts.registry import HOSTS
from qmlx_plugins.install import boot
from qmlx_plugins.install.environment import Environment, InstallError, run_command

PrintLine = Callable[[str], None]

DISTRIBUTION_NAME = "qmlx-plugins"
SOURCE_DIRECTORY = Path(__file__).parent.parent
# Name prefixes of the dependencies that only the CLI and the linter import.
COMMANDS_ONLY = ("packaging", "pathspec", "rich", "tomlkit", "tree-sitter", "typer")
FETCH_TIMEOUT_SECONDS = 900
_IMPORT_CHECK = (
    "import sys; sys.path.append(sys.argv[1]); "
    "import qmlx_plugins.plugins.runtime, qmlx_plugins.web.routes"
)


@dataclass(frozen=True)
class Bundle:
    directory: Path
    environment: Environment

    @property
    def boot_file(self) -> Path:
        return self.directory / "boot" / "sitecustomize.py"

    @property
    def packages_directory(self) -> Path:
        return self.directory / "packages"

    def find_problem(self) -> str:
        """Return why the bundle must be rebuilt, or an empty string if it is current."""
        if not self.boot_file.is_file():
            return "is not patched"
        if self.boot_file.read_text(encoding="utf-8") != self._generate_boot_code():
            return f"has another version of {DISTRIBUTION_NAME}"
        bundled = importlib.metadata.distributions(path=[str(self.packages_directory)])
        versions = {
            str(canonicalize_name(distribution.name)): distribution.version
            for distribution in bundled
        }
        unmet = _find_unmet(versions | self.environment.packages)
        return f"lacks {', '.join(map(str, unmet))}" if unmet else ""

    def build(self, print_line: PrintLine) -> None:
        """Build in a temporary directory, check the imports, then replace `self.directory`."""
        missing = find_missing_requirements(self.environment)
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".qmlx-", dir=self.directory.parent
        ) as temporary_directory:
            staged = Bundle(Path(temporary_directory, "new"), self.environment)
            staged.packages_directory.mkdir(parents=True)
            if missing:
                print_line(f"Fetching {', '.join(requirement.name for requirement in missing)}")
                _fetch_packages(
                    missing,
                    self.environment,
                    staged.packages_directory,
                    Path(temporary_directory, "versions.txt"),
                )
            if not self.environment.has_package:
                _copy_package(staged.packages_directory)
                run_command(
                    [self.environment.python, "-P", "-c", _IMPORT_CHECK, staged.packages_directory]
                )
            staged.boot_file.parent.mkdir()
            staged.boot_file.write_text(self._generate_boot_code(), encoding="utf-8")
            if self.directory.exists():
                self.directory.rename(Path(temporary_directory, "old"))
            staged.directory.rename(self.directory)

    def _generate_boot_code(self) -> str:
        modules = [host.module for host in HOSTS.values()]
        required_packages = (
            []
            if self.environment.has_package
            else [requirement.name for requirement in _list_requirements()]
        )
        settings = (
            self.environment.identity,
            str(self.packages_directory),
            modules,
            required_packages,
        )
        source_hash = "" if self.environment.has_package else _hash_source()
        source = Path(boot.__file__).read_text(encoding="utf-8")
        return (
            f"{source}\ninstall_trigger{settings!a}  # {self.environment.version} {source_hash}\n"
        )


def compute_environment_key(environment: Environment) -> str:
    return hashlib.sha256(ascii(environment.identity).encode()).hexdigest()[:8]


def find_missing_requirements(environment: Environment) -> list[Requirement]:
    """Return the dependencies to fetch. Raise InstallError if one is installed but too old."""
    missing = [] if environment.has_package else _find_unmet(environment.packages)
    for requirement in missing:
        if version := environment.packages.get(canonicalize_name(requirement.name)):
            raise InstallError(
                f"{environment.prefix} has {requirement.name} {version}, and "
                f"{DISTRIBUTION_NAME} needs {requirement}. The server's packages are never "
                "modified: upgrade that package, or the server, first."
            )
    return missing


def _list_requirements() -> list[Requirement]:
    declared = map(Requirement, importlib.metadata.requires(DISTRIBUTION_NAME) or [])
    applicable = (
        requirement
        for requirement in declared
        if not requirement.marker or requirement.marker.evaluate({"extra": ""})
    )
    return [
        requirement for requirement in applicable if not requirement.name.startswith(COMMANDS_ONLY)
    ]


def _find_unmet(versions: dict[str, str]) -> list[Requirement]:
    installed = (
        (requirement, versions.get(canonicalize_name(requirement.name)))
        for requirement in _list_requirements()
    )
    return [
        requirement
        for requirement, version in installed
        if not (version and requirement.specifier.contains(version, prereleases=True))
    ]


def _fetch_packages(
    missing: list[Requirement],
    environment: Environment,
    target_directory: Path,
    constraints_path: Path,
) -> None:
    """Install `missing` in `target_directory`, constrained to the server's package versions."""
    constraints_path.write_text(
        "".join(
            f"{name}=={version}\n"
            for name, version in environment.packages.items()
            if name and version
        )
    )
    if uv := shutil.which("uv"):
        installer = [uv, "pip", "install", "--python", environment.python]
    elif "pip" in environment.packages:
        installer = [environment.python, "-m", "pip", "install", "--no-user"]
    elif importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "--python", environment.python, "install"]
    else:
        raise InstallError(
            "fetching needs uv on PATH, or pip in the environment of the server or of qmlx-plugins"
        )
    # Pass the constraints as a URL, because uv splits a path at each space.
    arguments = [
        "--target",
        str(target_directory),
        "--constraint",
        constraints_path.as_uri(),
        *map(str, missing),
    ]
    try:
        run_command([*installer, "--quiet", *arguments], timeout=FETCH_TIMEOUT_SECONDS)
    except InstallError as error:
        names = ", ".join(requirement.name for requirement in missing)
        raise InstallError(
            f"cannot fetch {names} for {environment.prefix}, which is unchanged. {error}"
        ) from None


def _copy_package(target_directory: Path) -> None:
    shutil.copytree(
        SOURCE_DIRECTORY,
        target_directory / SOURCE_DIRECTORY.name,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    version = importlib.metadata.version(DISTRIBUTION_NAME)
    metadata_directory = target_directory / f"{SOURCE_DIRECTORY.name}-{version}.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {DISTRIBUTION_NAME}\nVersion: {version}\n"
    )


def _hash_source() -> str:
    files = (
        path for path in sorted(SOURCE_DIRECTORY.rglob("*")) if "__pycache__" not in path.parts
    )
    contents = (path.read_bytes() for path in files if path.is_file())
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]
