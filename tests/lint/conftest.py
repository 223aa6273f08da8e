"""The `lint` fixture, which runs `qmlx-lint` in a temporary directory."""

import json

import pytest

from qmlx_plugins.lint.cli import main


class Linter:
    """Runs the command in an empty directory."""

    def __init__(self, directory, capsys):
        self.directory, self._capsys = directory, capsys

    def write_file(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def run(self, *arguments):
        status = main([str(argument) for argument in arguments])
        self.out, self.err = self._capsys.readouterr()
        return status

    def get_findings(self, *arguments):
        assert self.run("--output-format", "json", *arguments) != 2, self.err
        return json.loads(self.out)

    def get_codes(self, name, content, *arguments):
        return [f["code"] for f in self.get_findings(self.write_file(name, content), *arguments)]

    def get_locations(self, name, content):
        findings = self.get_findings(self.write_file(name, content))
        return [(f["code"], f["location"]["row"], f["location"]["column"]) for f in findings]


@pytest.fixture
def lint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("QMLX_PLUGINS_CONFIG", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    return Linter(tmp_path, capsys)
