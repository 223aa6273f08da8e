"""`why` in a real server, and `qmlx-lint` on a log of the same requests."""

import itertools
import json
import re
import shutil
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from qmlx_plugins.builtin.stability.diagnosis import MIN_LOST_TOKENS
from qmlx_plugins.check.script import TOOLS
from qmlx_plugins.lint.cli import main as lint
from tests.support.commands import fetch_report, run_command
from tests.support.helpers import ScriptedChat, wait_until
from tests.support.request_builders import (
    build_assistant_message,
    build_system_message,
    build_tool,
    build_tool_call,
    build_tool_result,
    build_user_message,
)
from tests.support.servers import Server, build_patched_command

CONFIG = (
    '# My settings\n[hooks]\ndisabled = ["prefill_ahead"]\n[store]\ndir = "store"  # beside it\n'
)
# It prints an argument, and refuses a late system message in Qwen's words.
PRELUDE = """\
{% if reasoning_effort | default("low") not in ("low", "medium", "high") %}
{{ raise_exception("Unknown effort") }}
{% endif %}
{% if effort or reasoning_effort %}Effort: {{ effort or reasoning_effort }}
{% endif %}
{% if "system" in messages[1:] | map(attribute="role") %}
{{ raise_exception("System message must be at the beginning.") }}
{% endif %}
"""
SPARSE_CHECKPOINTS = """
from qmlx_plugins import hookimpl
from qmlx_plugins.types import Mark


@hookimpl
def qmlx_plan_checkpoints(prompt):
    return [Mark(prompt.system_end, "system"), Mark(prompt.history_end, "history")]
"""
REPORT_ALL_WAITS = """
from qmlx_plugins import hookimpl
from qmlx_plugins.web import waits


@hookimpl
def qmlx_turn_started(turn):
    waits.MIN_WAIT_SECONDS = 0
"""
SEEDS = itertools.count()


@pytest.fixture(scope="module")
def server(host_command, model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("why")
    template = shutil.copytree(model, directory / "model") / "chat_template.jinja"
    template.write_text(PRELUDE + template.read_text())
    (directory / "qmlx.toml").write_text(CONFIG)
    argv = build_patched_command(host_command, directory / "qmlx.toml")
    with Server(argv, directory / "model", home=directory / "home") as server:
        server.directory = directory
        yield server


@pytest.fixture
def config(server):
    """The config path, for a test that edits the file. It is restored afterwards."""
    before = fetch_report(server)["config"]["settings"]
    yield server.directory / "qmlx.toml"
    (server.directory / "qmlx.toml").write_text(CONFIG)
    wait_until(lambda: fetch_report(server)["config"]["settings"] == before)


class LoggedChat(ScriptedChat):
    """A conversation with distinct replies, which logs its requests."""

    def __init__(self, server, system=300):
        super().__init__(server, system, seed=next(SEEDS))
        self.log = []

    def send_request(self, messages=None, **extra):
        """Send a request, and return its diagnosis from `why`, or None."""
        body = self.server.build_body(messages or self.messages, max_tokens=1, **extra)
        self.log.append(json.dumps(body))
        self.reply = self.server.stream_reply(body)
        return fetch_diagnosis(self.server)

    def run_turn(self, tokens=24, **extra):
        self.add_user_message(tokens)
        diagnosis = self.send_request(**extra)
        self.messages.append(build_assistant_message(self.generate_text(12)))
        return diagnosis

    def lint_log(self, capsys):
        (log := self.server.directory / "log.jsonl").write_text("\n".join(self.log))
        lint([str(log), "--output-format", "json", "--model", str(self.server.directory / "model")])
        findings = json.loads(capsys.readouterr().out)
        return [finding for finding in findings if finding["evidence"]]


def fetch_diagnosis(server):
    uid = fetch_report(server)["turns"][0]["uid"]
    return next((turn for turn in fetch_report(server, "why")["turns"] if turn["uid"] == uid), None)


def assert_lint_agrees(cold, chat, capsys):
    (finding,) = chat.lint_log(capsys)
    evidence = finding["evidence"]
    assert (finding["code"], evidence["old_text"], evidence["new_text"], finding["setting"]) == (
        (cold["code"], cold["old_text"], cold["new_text"], cold["setting"])
    )
    assert (
        MIN_LOST_TOKENS
        < evidence["read_again"]
        <= cold["lost_tokens"]
        <= chat.reply.prefilled_tokens
    )


@pytest.fixture
def chat(server):
    return LoggedChat(server)


def add_listing(chat):
    chat.messages += [
        build_user_message("The folder holds:\nsrc/a.py\nsrc/b.py"),
        build_assistant_message("Noted."),
    ]
    chat.run_turn(300)


def test_a_change_in_the_first_message(server, capsys):
    chat = LoggedChat(server, 24)
    add_listing(chat)
    chat.messages[1]["content"] += "\nsrc/new.py"
    cold = chat.run_turn()
    assert (cold["message"], cold["new_text"]) == (1, "src/new.py")
    assert MIN_LOST_TOKENS < cold["append_only_tokens"] < cold["lost_tokens"]
    assert_lint_agrees(cold, chat, capsys)


def test_text_added_to_the_last_message(server, config):
    """The built-in plan has a checkpoint near the end of a message, so it is replaced."""
    config.with_name("few.py").write_text(SPARSE_CHECKPOINTS)
    config.write_text(CONFIG.replace('"]', '", "hybrid_cache"]\npaths = ["few.py"]'))
    wait_until(lambda: fetch_report(server)["config"]["settings"]["hooks"]["paths"])
    for is_first in (True, False):
        chat = LoggedChat(server, 24)
        if not is_first:
            chat.run_turn()
        chat.add_user_message(300)
        chat.send_request()
        chat.messages[-1]["content"] += " And the tests too."
        cold = chat.send_request()
        assert (cold["kind"], cold["message"]) == ("prompt", len(chat.messages) - 1)
        assert "text added" in cold["summary"]


@pytest.mark.parametrize("forked", [False, True])
def test_a_sub_agent_with_fewer_tools(server, capsys, forked):
    chat = LoggedChat(server, 24)
    add_listing(chat)
    instruction, diagnoses = chat.generate_text(300), []
    for _ in range(3):
        diagnoses.append(chat.run_turn(tools=[*TOOLS, build_tool("edit")] if diagnoses else TOOLS))
        task = [*chat.messages, build_user_message(instruction)]
        diagnoses.append(
            chat.send_request(
                task if forked else [*task[:3], build_user_message(chat.generate_text(24))],
                tools=[],
            )
        )
    # The main agent gained a tool once, and a sub-agent that is sent the history first reads it.
    summaries = [cold and cold["summary"].split()[3] for cold in diagnoses]
    assert summaries == [None, "removed" if forked else None, "added", None, None, None]
    assert sum(finding["evidence"]["turns"] for finding in chat.lint_log(capsys)) == 1 + forked


def test_a_preamble_that_is_prefilled_again_after_a_summary(chat, capsys):
    rules = chat.messages[0]["content"]
    chat.messages[0] = build_system_message(f"Branch: main\n{rules}")
    chat.run_turn()
    chat.run_turn()
    chat.messages = [
        build_system_message(f"Branch: mended\n{rules}"),
        build_user_message(f"Summary:\n{chat.generate_text(200)}"),
    ]
    cold = chat.send_request()
    assert "after a summary" in cold["summary"]
    assert (cold["new_text"], cold["append_only_tokens"]) == ("Branch: mended", 0)
    assert cold["lost_tokens"] < chat.reply.prefilled_tokens - 150
    assert_lint_agrees(cold, chat, capsys)
    assert (
        chat.send_request(
            [build_system_message(f"Branch: other\n{rules}"), build_user_message("Mend the tests.")]
        )
        is None
    )


@pytest.mark.parametrize("question_tokens", [24, 360])
def test_discarded_tokens_are_not_lost(server, capsys, question_tokens):
    chat = LoggedChat(server, 24)
    chat.run_turn()
    question = chat.generate_text(question_tokens)
    chat.send_request(
        [
            *chat.messages,
            build_user_message(f"<context>\n{chat.generate_text(400)}\n</context>\n{question}"),
        ]
    )
    chat.messages += [build_user_message(question), build_assistant_message("Yes.")]
    cold = chat.run_turn(400)
    (finding,) = chat.lint_log(capsys)
    assert finding["evidence"]["read_again"] == pytest.approx(question_tokens, abs=12)
    assert (
        cold["lost_tokens"] == pytest.approx(question_tokens, abs=32)
        if question_tokens > MIN_LOST_TOKENS
        else not cold
    )


@pytest.mark.every_host
def test_a_template_argument(chat, capsys):
    chat.run_turn(chat_template_kwargs={"effort": "low", "enable_thinking": True})
    cold = chat.run_turn(chat_template_kwargs={"effort": "high", "enable_thinking": True})
    assert (cold["code"], cold["subject"]) == ("QL331", "effort")
    assert "preserve_thinking" not in cold["fix"]
    assert_lint_agrees(cold, chat, capsys)


def test_a_note_that_moves(server, capsys):
    chat, note = LoggedChat(server, 24), build_user_message("[Keep it short.]")
    chat.run_turn()
    for _ in range(2):
        *history, question = chat.add_user_message(300)
        cold = chat.send_request([*history, note, question])
        chat.messages.append(build_assistant_message(chat.generate_text(12)))
    assert (cold["code"], cold["old_text"]) == ("QL328", note["content"])
    assert_lint_agrees(cold, chat, capsys)


def test_order_and_white_space(chat, capsys):
    rules, codes = chat.messages[0]["content"], []
    for lines in ("- a\n- b", "- b\n- a", "- b\n\n- a", "- b\r\n- a", "- b \n- a"):
        chat.messages[0] = build_system_message(f"Do this:\n{lines}\n{rules}")
        if cold := chat.run_turn(12):
            codes.append(cold["code"])
            assert cold["old_text"].split() != cold["new_text"].split()
            assert_lint_agrees(cold, chat, capsys)
            del chat.log[0]
    assert codes == ["QL308", "QL309", "QL309", "QL309"]


@pytest.mark.rapid_mlx
def test_a_reasoning_effort_that_the_host_hands_to_the_template(chat):
    chat.run_turn(reasoning_effort="low")
    cold = chat.run_turn(reasoning_effort="high")
    assert (cold["code"], cold["subject"]) == ("QL331", "reasoning_effort")


@pytest.mark.rapid_mlx
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_a_late_system_message_that_the_host_merges(server, chat, path):
    rules, history = chat.messages.pop()["content"], chat.add_user_message(300)
    for messages in (
        history,
        [
            *history,
            build_assistant_message("Yes."),
            build_system_message("Plan only."),
            build_user_message("Go on."),
        ],
    ):
        fields = {
            "/v1/messages": {"system": rules, "messages": messages, "max_tokens": 1},
            "/v1/responses": {"instructions": rules, "input": messages, "max_output_tokens": 16},
        }.get(path, {"messages": [build_system_message(rules), *messages], "max_tokens": 1})
        server.post_json({"model": server.model_name, **fields}, path)
    assert (fetch_diagnosis(server)["code"], fetch_diagnosis(server)["new_text"]) == (
        "QL307",
        "Plan only.",
    )


@pytest.mark.parametrize(
    "form", ["without the tools", "with another system prompt", "as a transcript"]
)
def test_a_summary_request_is_named(server, form):
    chat = LoggedChat(server, 24)
    chat.run_turn(300, tools=TOOLS)
    chat.run_turn(tools=TOOLS)
    system, *history = chat.messages
    instruction = "Summarize this conversation."
    if form != "without the tools":
        system = build_system_message("You write notes for a colleague.")
    if form == "as a transcript":
        lines = [f"[{message['role']}]: {message['content']}" for message in history]
        history, instruction = [], "\n\n".join([*lines, instruction])
    cold = chat.send_request([system, *history, build_user_message(instruction)], tools=[])
    assert (cold["kind"], form in cold["summary"]) == ("summary", True)
    assert MIN_LOST_TOKENS < cold["lost_tokens"] <= chat.reply.prefilled_tokens


def test_one_shot_requests_with_a_clock(chat):
    rules = chat.messages[0]["content"]
    first, second = (
        chat.send_request(
            [build_system_message(f"Now: {clock}\n{rules}"), build_user_message(question)]
        )
        for clock, question in (("10:00:01", "Lights on."), ("10:00:09", "Open the door."))
    )
    assert first is None
    assert (second["code"], second["new_text"], second["setting"]) == (
        "QL302",
        "Now: 10:00:09",
        None,
    )
    assert "user message" in second["user_fix"]


def test_a_context_block_that_moves_in_a_tool_loop(server):
    chat = LoggedChat(server, 24)
    call = build_tool_call("{}")
    history, result = [*chat.add_user_message(), call], chat.generate_text(300)
    chat.send_request([*history, build_tool_result(f"<info>10:00</info>\n{result}")])
    cold = chat.send_request(
        [*history, build_tool_result(result), call, build_tool_result("<info>10:01</info>\nDone.")]
    )
    assert (cold["code"], "moved to a newer message" in cold["summary"]) == ("QL328", True)


def test_a_window_that_drops_the_oldest_messages(server):
    chat = LoggedChat(server, 24)
    for token_count in (24, 24, 300):
        chat.run_turn(token_count)
    del chat.messages[1:3]
    cold = chat.run_turn()
    assert (cold["code"], "dropped 2 oldest messages" in cold["summary"]) == ("QL326", True)
    assert "context size" in cold["user_fix"]


def set_stability(server, config, setting):
    previous_settings = fetch_report(server)["config"]["settings"]
    config.write_text(f"{CONFIG}[stability]\n{setting}\n")
    wait_until(lambda: fetch_report(server)["config"]["settings"] != previous_settings)


def test_an_edit_of_the_settings_is_named_only_if_it_changed_the_prompt(server, chat, config):
    rules, diagnoses = chat.messages[0]["content"], []
    for setting, mode in (
        ("sort_tools = true", "plan"),
        ("drop_lines = ['^absent']", "edit"),
        ("drop_lines = ['^Build']", "edit"),
        ("drop_lines = []", "test"),
    ):
        set_stability(server, config, setting)
        chat.messages[0] = build_system_message(f"Hello.\nBuild one\nOnly {mode}.\n{rules}")
        cold = chat.run_turn()
        diagnoses.append(cold and (cold["kind"], cold["new_text"]))
    assert diagnoses == [None, ("prompt", "Only edit."), ("settings", ""), ("prompt", "Only test.")]


def test_a_restart_of_append_only_is_named(server, chat, config):
    set_stability(server, config, "append_only = true")
    chat.messages[0] = build_system_message(f"You write code.\n{chat.messages[0]['content']}")
    chat.run_turn(600)
    chat.messages[-1] = chat.reply.message()
    chat.messages[0] = build_system_message(f"You write code.\n{chat.generate_text(600)}")
    cold = chat.run_turn()
    assert cold["kind"] == "append_only"
    assert re.search("because (most of the preamble|the change notices)", cold["summary"])


@pytest.mark.every_host
def test_a_wait_behind_another_request_is_reported(server, config):
    config.with_name("all_waits.py").write_text(REPORT_ALL_WAITS)
    config.write_text(CONFIG.replace('"]', '"]\npaths = ["all_waits.py"]'))
    wait_until(lambda: fetch_report(server)["config"]["settings"]["hooks"]["paths"])
    chats = [LoggedChat(server, 2500) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(LoggedChat.run_turn, chats))
    waits = fetch_report(server, "why")["waits"][:2]
    for wait in waits:
        assert wait["seconds"] == wait["first_token_seconds"]
        assert "input" in [part["kind"] for part in wait["parts"]]
    output = run_command(server.home, "why").stdout
    assert re.search(r"waited [\d.]+ s for its first token", output)
    assert any(f"Waited behind another request (turn {wait['uid']}" in output for wait in waits)


def test_fix_writes_append_only_and_its_saving_matches_the_estimate(server, chat, config):
    rules = chat.messages[0]["content"]

    def switch_mode(mode):
        chat.messages[0] = build_system_message(f"## Mode\nYou may only {mode}.\n{rules}")
        return chat.run_turn()

    chat.run_turn(300)
    colds = [switch_mode(mode) for mode in ("read", "plan", "edit")][1:]
    (cause,) = (
        cause for cause in fetch_report(server, "why")["causes"] if cause["subject"] == "## Mode"
    )
    assert (cause["count"], cause["lost_tokens"]) == (
        2,
        sum(cause["lost_tokens"] for cause in colds),
    )
    assert cause["lost_seconds"] == pytest.approx(sum(cold["lost_seconds"] for cold in colds))
    assert re.search(
        r"Today +.* of prefill saved, .* lost \(.*prompt", run_command(server.home, "status").stdout
    )
    why = run_command(server.home, "why", "--last", "50").stdout
    assert why.count(f"lost {cause['lost_tokens']:,} tokens in 2 turns (QL306)") == 1
    assert why.index("append_only = true") < why.rindex(cause["user_fix"])
    assert cause["fix"] not in why
    assert cause["fix"] in run_command(server.home, "why", "--verbose", "--last", "50").stdout
    assert f"saved about {cause['append_only_tokens']:,} of these" in why

    cold_prefill = chat.reply.prefilled_tokens
    assert "Wrote" in run_command(server.home, "why", "--fix", "--last", "50").stdout
    assert config.read_text().startswith(CONFIG)
    assert tomllib.loads(config.read_text())["stability"] == {"append_only": True}
    wait_until(lambda: fetch_report(server, "why")["append_only"]["in_force"])
    switch_mode("edit")
    chat.messages[-1] = chat.reply.message()  # only a generated reply continues a conversation
    assert switch_mode("test") is None
    # The estimate goes by characters, and this tokenizer spells a note out letter by letter.
    assert cold_prefill - chat.reply.prefilled_tokens == pytest.approx(
        colds[-1]["append_only_tokens"], rel=0.15
    )
    assert "no setting" in run_command(server.home, "why", "--fix").stdout
