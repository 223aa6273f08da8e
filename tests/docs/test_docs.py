"""Checks the example config and the manual against the code."""

import inspect
import re
import tomllib
from importlib import resources
from pathlib import Path

import pytest
import typer

from qmlx_plugins.cli import app
from qmlx_plugins.config import BUILTINS, Config, load_config
from qmlx_plugins.lint.cli import main as lint
from qmlx_plugins.plugins import hookspecs
from qmlx_plugins.plugins.manager import HOOK_NAMES, PluginRegistry
from qmlx_plugins.plugins.runtime import RESTART_KEYS
from qmlx_plugins.types import Entry, Mark, Prompt, Request, Turn, Write

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "config.example.toml"
KEYS = [f"{name}.{key}" for name, section in Config() for key, _ in section]


def read_page(name):
    return (ROOT / "docs/reference" / f"{name}.md").read_text()


def list_first_cells(text):
    return re.findall(r"^\| `([^`]+)` \|", text, re.MULTILINE)


def read_hook_sections():
    """Return each hook's section of the hooks page, keyed by its signature."""
    parts = re.split(r"^## `(.*)`$", read_page("hooks"), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_the_example_has_every_key_and_sets_none(config_file):
    assert load_config(EXAMPLE) == Config()
    text = re.sub(r"^# (?=\w+ = )", "", EXAMPLE.read_text(), flags=re.MULTILINE)
    keys = [f"{name}.{key}" for name, section in tomllib.loads(text).items() for key in section]
    assert sorted(keys) == sorted(KEYS)
    config_file.write_text(text)
    assert load_config(config_file).hooks.enabled == list(BUILTINS)
    packaged = resources.files("qmlx_plugins").joinpath("config/example.toml")
    assert packaged.read_text() == EXAMPLE.read_text()


def test_the_config_page_has_every_key_and_built_in():
    assert sorted(list_first_cells(read_page("config"))) == sorted([*KEYS, *BUILTINS])
    restart_keys = re.findall(
        r"^\| `store\.(\w+)` .*Needs a restart", read_page("config"), re.MULTILINE
    )
    assert restart_keys == list(RESTART_KEYS)


def test_the_hooks_page_has_every_hook_and_drop_in():
    arguments = {
        name: inspect.signature(getattr(hookspecs, name)).parameters for name in HOOK_NAMES
    }
    assert list(read_hook_sections()) == [
        f"{name}({', '.join(arguments[name])})" for name in HOOK_NAMES
    ]
    assert all("```python" in section for section in read_hook_sections().values())
    files = [cell for cell in list_first_cells(read_page("hooks")) if cell.endswith(".py")]
    assert files == sorted(path.name for path in ROOT.glob("hooks/*.py"))


@pytest.fixture
def call_example(tmp_path, monkeypatch):
    """Calls a hook with only its documented example loaded, and returns the result."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)

    def call_hook(name, **arguments):
        (section,) = (
            text for key, text in read_hook_sections().items() if key.startswith(f"qmlx_{name}(")
        )
        (tmp_path / "example.py").write_text(re.search(r"(?s)```python\n(.*?)```", section)[1])
        plugins = PluginRegistry()
        plugins.load_plugins(paths=[tmp_path / "example.py"])
        result = getattr(plugins.hook, f"qmlx_{name}")(**arguments)
        assert (plugins.active[-1].hooks, plugins.active[-1].last_error) == ([f"qmlx_{name}"], "")
        return result

    return call_hook


def test_observing_and_editing_hook_examples(call_example, tmp_path, caplog):
    call_example("config_changed", config=Config(store={"restore": False}))
    assert "will be cold" in caplog.text
    tools = [{"function": {"name": name}} for name in ("read", "web_search")]
    call_example(
        "prepare_request", request=(request := Request(tools=tools, client="nightly-eval"))
    )
    assert request.tools == tools[:1]
    call_example("turn_started", turn=(turn := Turn(1, request, outcome="error")))
    assert "evaluation" in turn.cause
    call_example("turn_ended", turn=turn)
    assert '"outcome": "error"' in next(tmp_path.rglob("usage.jsonl")).read_text()


def test_hook_examples_with_a_return_value(call_example):
    prompt = Prompt(Request(), 20_000, 0, 0, 0, [], None, 0, 0, 0)
    assert call_example("plan_checkpoints", prompt=prompt) == [[Mark(16_384, "boundary")]]
    assert call_example("keep_interrupted", turn=Turn(1, Request(client="autocomplete"))) is False
    assert call_example("allow_write", write=Write("turn")) is False
    pinned, unmatchable = Entry("disk", 1, 0.0, "pinned"), Entry("disk", 1, 0.0, unmatchable="torn")
    assert call_example("rank_eviction", entries=[pinned, unmatchable]) == [unmatchable, pinned]
    (prediction,) = call_example("predict_prompts", turn=Turn(1, Request(client="autopilot")))
    assert prediction.first[-1]["content"] == "Continue."


def test_the_example_lint_rule(call_example, tmp_path, config_file, capsys):
    call_example("lint_rules")
    config_file.write_text('hooks.paths = ["example.py"]')
    (tmp_path / "system.md").write_text("You are a helpful assistant.\nBuild #4711\n")
    lint([str(tmp_path / "system.md"), "--config", str(config_file)])
    assert "ACME001" in capsys.readouterr().out


def test_the_commands_page_has_every_option():
    commands = typer.main.get_command(app).commands
    cache = commands["cache"].commands
    assert [
        cell.split()[1] for cell in list_first_cells(read_page("commands")) if "cache " in cell
    ] == [*cache]
    for command in (commands["init"], commands["hooks"], commands["warm"], *cache.values()):
        options = [
            name for parameter in command.params for name in parameter.opts if name.startswith("--")
        ]
        assert [name for name in options if name not in read_page("commands")] == []
