"""The `stability` plugin in a real server: cold-turn diagnosis and the prompt settings."""

import copy
import json
import re
import runpy
import shutil
import signal
import stat
from pathlib import Path

import pytest

from qmlx_plugins.builtin.stability.diagnosis import MIN_LOST_TOKENS
from qmlx_plugins.check.script import TOOLS
from qmlx_plugins.cli.warm_input import read_request
from qmlx_plugins.store.directories import STORE_DIRECTORY_NAME
from tests.support import model_factory
from tests.support.commands import fetch_report, run_command
from tests.support.helpers import MAX_DRIFT, ScriptedChat, wait_until
from tests.support.servers import Server, build_patched_command

AGENT_SOURCE = """
import json
import uuid

RULES = "Check each branch of the parser before the module returns.\\n" * 12


def ask(send, log, history, question):
    system = f"You review code.\\nmessage_id: {uuid.uuid4()}\\n{RULES}"
    history.append({"role": "user", "content": question})
    messages = [{"role": "system", "content": system}, *history]
    with log.open("a") as file:
        print(json.dumps({"messages": messages}), file=file)
    reply = send(messages, final=True)
    history.append(reply.message())
    return reply
"""
PIN_DATE_CONFIG = "[stability]\npin_lines = ['^Today is']"
NO_PREFILL_AHEAD_CONFIG = "[hooks]\ndisabled = ['prefill_ahead']"


class VariableLineChat(ScriptedChat):
    """A conversation whose system prompt has a line that the client keeps changing."""

    def __init__(self, server, seed=0, **extra):
        super().__init__(server, seed=seed, **extra)
        self.rules = self.messages[0]["content"]

    def set_variable_line(self, line):
        self.messages[0] = {"role": "system", "content": f"Be brief.\n{line}\n{self.rules}"}
        return self


@pytest.fixture(scope="module")
def shared_server(host_command, model, tmp_path_factory):
    config = tmp_path_factory.mktemp("stability") / "qmlx.toml"
    config.write_text('[store]\ndir = "store"\n')
    with Server(
        build_patched_command(host_command, config), model, home=config.with_name("home")
    ) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Yield the shared server, and restore its default settings after the test."""
    before = fetch_report(shared_server)["config"]
    yield shared_server
    if fetch_report(shared_server)["config"] != before:
        update_config(shared_server, "")


def update_config(server, text):
    before = fetch_report(server)["config"]
    Path(before["path"]).write_text(f'{text}\n[store]\ndir = "store"\n')
    wait_until(lambda: fetch_report(server)["config"]["settings"] != before["settings"])


def fetch_diagnosis(server):
    """Return the diagnosis of the latest turn, or None."""
    uid = fetch_report(server)["turns"][0]["uid"]
    return next((t for t in fetch_report(server, "why")["turns"] if t["uid"] == uid), None)


def test_a_message_id_is_linted_diagnosed_and_fixed_without_a_restart(server, tmp_path):
    source, log = tmp_path / "agent.py", tmp_path / "requests.jsonl"
    source.write_text(AGENT_SOURCE)
    agent = runpy.run_path(str(source))["ask"]
    history = []

    def ask_question(question):
        return agent(server.stream_chat, log, history, question)

    log_offset = len(server.log)
    assert all(
        ask_question(question).prefilled_tokens > MIN_LOST_TOKENS
        for question in ("one", "two", "three")
    )
    for path, code in ((source, "QL10[23]"), (log, "QL301")):
        lint = run_command(server.home, path, program="qmlx-lint")
        assert lint.returncode == 1
        assert re.search(code, lint.stdout)

    ids = re.findall(r"message_id: [\w-]+", log.read_text())
    why = run_command(server.home, "why").stdout
    assert f"  - {ids[1]}\n  + {ids[2]}\n" in why
    logged = re.findall(r"COLD lost=\d+ cause=prompt rule=QL301 message=0", server.log[log_offset:])
    assert len(logged) == 2
    assert "message_id" not in server.log

    (setting,) = re.findall(r"^ +(drop_lines = .*message_id.*)$", why, re.MULTILINE)
    update_config(server, f"[stability]\n{setting}")
    previous_reply = ask_question("four")
    assert fetch_diagnosis(server)["kind"] == "settings"
    assert ask_question("five").cached_tokens > previous_reply.prompt_tokens - 16
    assert fetch_diagnosis(server) is None
    assert f"Now in force: {setting}" in run_command(server.home, "why").stdout


def test_settings_change_only_what_they_name(server):
    other_tool = copy.deepcopy(TOOLS[0])
    other_tool["function"]["name"] = "grep"

    def build_messages(system):
        return [{"role": "system", "content": system}, {"role": "user", "content": "id: 7"}]

    expected = server.complete_chat(
        build_messages("Be brief.\nBe kind."), tools=[other_tool, *TOOLS]
    )
    as_sent = server.complete_chat(
        build_messages("Be brief.\nid: 7\r\nBe kind."), tools=[*TOOLS, other_tool]
    )
    assert as_sent.prompt_tokens > expected.prompt_tokens
    update_config(server, "[stability]\ndrop_lines = ['^id: 7$']\nsort_tools = true")
    parts = [{"type": "text", "text": text} for text in ("id: 7", "Be brief.\nBe kind.")]
    for system in ("Be brief.\nid: 7\r\nBe kind.", parts):
        reply = server.complete_chat(build_messages(system), tools=[*TOOLS, other_tool])
        assert reply.prompt_tokens == expected.prompt_tokens < reply.cached_tokens + 16
        assert reply.measure_drift(expected) < MAX_DRIFT

    chat = VariableLineChat(server)
    chat.set_variable_line("request_id: 17").ask_question()
    chat.set_variable_line("request_id: 18").ask_question()
    assert fetch_diagnosis(server)["setting"] == "drop_lines = ['^id: 7$', '^request_id: .*$']"


@pytest.mark.every_host
def test_a_recorded_request_keeps_what_the_template_prints(server, host):
    drop_in = Path(__file__).parents[3] / "hooks" / "record_requests.py"
    update_config(server, f"[hooks]\npaths = [{json.dumps(str(drop_in))}]")
    wait_until(lambda: "record_requests" in str(fetch_report(server)["plugins"]))
    fields = {"chat_template_kwargs": {"enable_thinking": False}}
    if host == "rapid-mlx":  # mlx-lm ignores these
        fields |= {"reasoning_effort": "low", "enable_thinking": False}
    server.complete_chat(ScriptedChat(server, system=24).add_user_message(), **fields)
    (log,) = wait_until(lambda: [p for p in server.home.rglob("requests.jsonl") if p.read_text()])
    assert read_request(log, None).request.items() >= fields.items()


def test_a_pinned_date_survives_a_restart(start_server, config_file, tmp_path):
    server = start_server(config=PIN_DATE_CONFIG)
    # Their questions and the scripted replies are equal, so only the session tells them apart.
    yesterday, today = (VariableLineChat(server, metadata={"session": number}) for number in (1, 2))
    yesterday.set_variable_line("Today is 2026-03-01.").ask_question()
    previous_reply = yesterday.ask_question()
    server.restart()

    assert (
        today.set_variable_line("Today is 2026-03-02.").ask_question().prefilled_tokens
        > MIN_LOST_TOKENS
    )
    assert fetch_diagnosis(server) is None
    assert (
        today.set_variable_line("Today is 2026-03-03.").ask_question(12).prefilled_tokens
        < MIN_LOST_TOKENS
    )
    assert (
        yesterday.set_variable_line("Today is 2026-03-03.").ask_question().cached_tokens
        > previous_reply.prompt_tokens - 16
    )

    server.stop()  # so that no temporary file is renamed while it is listed
    for name in ("pins-v1", "turns-v1"):
        directory = tmp_path / "store" / STORE_DIRECTORY_NAME / name
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        assert {stat.S_IMODE(file.stat().st_mode) for file in directory.iterdir()} == {0o600}
    assert run_command(server.home, "cache", "clear", "--config", config_file).returncode == 0
    files = [path for path in (tmp_path / "store").rglob("*") if path.is_file()]
    assert not any(b"Today is" in file.read_bytes() for file in files)


def test_without_restore_pins_apply_and_an_eviction_is_diagnosed(start_server, tmp_path):
    server = start_server(config=PIN_DATE_CONFIG, store="restore = false\nmemory_limit = 0")
    assert "No turn has gone cold" in run_command(server.home, "why").stdout
    chat = VariableLineChat(server)
    chat.set_variable_line("Today is 2026-03-01.").ask_question()
    chat.set_variable_line("Today is 2026-03-02.").ask_question()
    assert fetch_diagnosis(server)["kind"] == "eviction"  # not the date
    assert not (tmp_path / "store").exists()


def test_a_template_rewrite_is_distinguished_from_client_changes(server):
    update_config(server, NO_PREFILL_AHEAD_CONFIG)
    chat = ScriptedChat(server, system=24, seed=2)
    chat.add_user_message()
    chat.call_tool(320)
    chat.request_reply()
    assert fetch_diagnosis(server) is None
    chat.ask_question()
    assert (fetch_diagnosis(server)["kind"], fetch_diagnosis(server)["code"]) == (
        "template",
        "QL202",
    )

    chat.messages[3]["content"] += " (checked)"
    chat.ask_question()
    assert (fetch_diagnosis(server)["code"], fetch_diagnosis(server)["message"]) == ("QL323", 3)

    chat.ask_question(tools=[])
    assert (fetch_diagnosis(server)["code"], fetch_diagnosis(server)["subject"]) == (
        "QL312",
        "read_file",
    )

    assert ScriptedChat(server, seed=1).ask_question().prefilled_tokens > MIN_LOST_TOKENS
    assert fetch_diagnosis(server) is None


@pytest.mark.long
def test_causes_are_distinguished_across_a_restart(start_server, tmp_path):
    server = start_server()
    store = tmp_path / "store" / STORE_DIRECTORY_NAME
    chats = dated, evicted, moved, corrupted = [VariableLineChat(server, seed) for seed in range(4)]
    for chat in chats:
        chat.set_variable_line("Today is 2026-03-01.").ask_question()
    record_directory = store / "turns-v1"
    wait_until(
        lambda: (
            sum("Today is" in p.read_text() for p in record_directory.glob("?" * 32)) == len(chats)
        )
    )
    server.stop(signal.SIGKILL)
    shutil.rmtree(store / "v1", ignore_errors=True)
    for record_path in record_directory.iterdir():
        if json.dumps(corrupted.rules)[1:-1] in record_path.read_text():
            record_path.write_text('{"model": 3}')
    server.start()

    dated.set_variable_line("Today is 2026-03-02.").ask_question()
    assert (fetch_diagnosis(server)["code"], fetch_diagnosis(server)["old_text"]) == (
        "QL303",
        "Today is 2026-03-01.",
    )
    evicted.ask_question()
    assert fetch_diagnosis(server)["kind"] == "eviction"
    assert corrupted.ask_question().prefilled_tokens > MIN_LOST_TOKENS
    assert fetch_diagnosis(server) is None
    assert not any(plugin["errors"] for plugin in fetch_report(server)["plugins"])

    server.stop()
    moved.server = start_server(model=model_factory.build_quick_model(tmp_path / "other", seed=1))
    moved.ask_question()
    assert fetch_diagnosis(moved.server)["kind"] == "model"
