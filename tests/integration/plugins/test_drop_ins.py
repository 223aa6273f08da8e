"""The plugins in hooks/, and one that comes as a package, in a real server."""

import json
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from qmlx_plugins import journal
from tests.support.commands import fetch_report, run_command
from tests.support.helpers import MAX_DRIFT, ScriptedChat, wait_until
from tests.support.servers import Server, ServerError, build_patched_command

HOOKS = Path(__file__).parents[3] / "hooks"
USER = {"role": "user", "content": "Read the parser."}
PROJECT = """
[project]
name = "qmlx-sign"
version = "1.0"

[project.entry-points.qmlx_plugins]
sign = "qmlx_sign"
"""
PLUGIN = """
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_turn_ended(turn):
    print(f"signed: {turn.outcome} {turn.prompt_tokens}")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A directory into which a plugin's wheel is unpacked, as an installer would."""
    project = tmp_path_factory.mktemp("package")
    (project / "pyproject.toml").write_text(PROJECT)
    (project / "qmlx_sign.py").write_text(PLUGIN)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=project, check=True, capture_output=True)
    shutil.unpack_archive(next(project.glob("dist/*.whl")), project / "site", "zip")
    return project / "site"


@pytest.fixture(scope="module")
def server(host, model, site, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "qmlx.toml").write_text(f"hooks.paths = [{json.dumps(str(HOOKS))}]")
    serve = build_patched_command(host.command, home / "qmlx.toml")
    with Server(serve, model, home=home, env={"PYTHONPATH": str(site)}) as server:
        yield server
        assert not any(plugin["errors"] for plugin in fetch_report(server)["plugins"])


def wait_for_private_journal(server, name):
    fetch_report(server)
    (path,) = wait_until(lambda: list(server.home.rglob(f"{name}.jsonl")))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    return path


def test_a_packaged_plugin_loads_through_its_entry_point(server):
    reply = ScriptedChat(server, system=40).ask_question()
    wait_until(lambda: f"signed: finished {reply.prompt_tokens}" in server.log)
    assert ("sign", "entry point") in [
        (p["name"], p["origin"]) for p in fetch_report(server)["plugins"]
    ]


def test_only_interrupted_replies_are_journaled(server):
    server.stream_chat([USER], final=True)

    def interrupt_reply():  # a short reply can end before the server sees the disconnect
        partial_reply = server.stream_chat([USER], disconnect_after=2)
        return fetch_report(server)["turns"][0]["outcome"] == "interrupted" and partial_reply

    partial_reply = wait_until(interrupt_reply)
    path = wait_for_private_journal(server, "interrupted")
    (record,) = map(json.loads, wait_until(path.read_text).splitlines())
    assert record["outcome"] == "interrupted"
    assert record["reasoning"].startswith(partial_reply.reasoning)
    assert partial_reply.reasoning.strip()


def test_the_developer_role_becomes_the_system_prompt(server, cold_server):
    sent = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": [{"type": "text", "text": "Use tools."}]},
        USER,
        {"role": "developer", "content": "Stop now."},
    ]
    expected_messages = [
        {"role": "system", "content": "Be brief.\n\nUse tools."},
        USER,
        {"role": "user", "content": "Stop now."},
    ]
    with pytest.raises(ServerError, match="cannot have the role"):
        cold_server.complete_chat(sent)
    actual, reference = server.complete_chat(sent), cold_server.complete_chat(expected_messages)
    assert actual.prompt_tokens == reference.prompt_tokens
    assert actual.measure_drift(reference) < MAX_DRIFT


def test_recorded_requests_feed_the_linter_and_warm(server):
    chat = ScriptedChat(server, seed=5)
    stable = chat.messages[0]["content"]
    for time in ("10:15:01", "10:15:09"):
        chat.messages[0]["content"] = f"{stable}\nCurrent time: {time}"
        chat.ask_question()
    path = wait_for_private_journal(server, "requests")
    recorded = json.loads(path.read_text().splitlines()[-1])["messages"]
    assert [m["content"] for m in recorded] == [m["content"] for m in chat.messages[:-1]]
    assert "10:15:09" in run_command(server.home, path, program="qmlx-lint").stdout
    assert "Pinned the system prompt" in run_command(server.home, "warm", path).stdout


def test_a_full_journal_is_rotated(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    for record in ("first", "two\nlines", "third"):
        path = journal.append("small", record, max_bytes=24)
    assert path.read_text() == '"third"\n'
    assert path.with_name("small.old.jsonl").read_text() == '"first"\n"two\\nlines"\n'
