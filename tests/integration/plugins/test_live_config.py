"""A real server reloads its config, and no plugin can break it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import fetch_report, run_command
from tests.support.helpers import ScriptedChat, assert_matches_cold, wait_until
from tests.support.servers import ServerError

HOOKS = '[hooks]\npaths = ["hooks"]\n'
STOP_EARLY = """
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_prepare_request(request):
    request.stop.append({!r})
"""
# Holds its first request until the test has edited this file.
VERSIONED = """
import logging, pathlib, time
from qmlx_plugins import hookimpl

def note(hook):
    logging.warning("version {} in %s", hook)

@hookimpl
def qmlx_prepare_request():
    note("prepare")
    while pathlib.Path(__file__).with_name("hold").exists():
        time.sleep(0.01)

@hookimpl
def qmlx_turn_started():
    note("started")

@hookimpl
def qmlx_plan_checkpoints():
    note("plan")

@hookimpl
def qmlx_keep_interrupted():
    note("keep")

@hookimpl
def qmlx_turn_ended():
    note("ended")
"""
FAILING = """
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_prepare_request(request):
    request.messages[-1]["content"] = 5

@hookimpl
def qmlx_turn_started(turn):
    turn.request = turn.tokens = None
    raise SystemExit

@hookimpl
def qmlx_plan_checkpoints(prompt):
    prompt.request.messages.clear()
    return [prompt.length]

@hookimpl
def qmlx_keep_interrupted():
    raise KeyboardInterrupt

@hookimpl
def qmlx_turn_ended(turn):
    del turn.outcome
    raise MemoryError

@hookimpl
def qmlx_allow_write():
    return 0

@hookimpl
def qmlx_rank_eviction(entries):
    return entries.pop()

@hookimpl
def qmlx_predict_prompts():
    return "soon"
"""


def test_a_bad_config_stops_the_start(start_server, config_file):
    message = f"{config_file}: store.restor: unknown key; did you mean 'store.restore'?"
    with pytest.raises(ServerError, match=re.escape(message)) as error:
        start_server(store="restor = true")
    assert "Traceback" not in str(error.value)


def test_limits_and_hooks_change_under_a_warm_conversation(
    start_server, cold_server, tmp_path, config_file
):
    server = start_server(config=HOOKS)
    chat = ScriptedChat(server, system=600)

    def save_config(hooks="", store=""):
        config_file.write_text(f'{HOOKS}{hooks}\n[store]\ndir = "store"\n{store}')

    def list_state_files():
        return {path.name for path in (tmp_path / "store").rglob("*.state")}

    def fetch_last_turn():
        return fetch_report(server)["turns"][0]

    def list_plugin_names():
        return [plugin["name"] for plugin in fetch_report(server)["plugins"]]

    full_reply = chat.ask_question(300).content
    for word in (" correct", " branch"):
        reload_count = server.log.count("reloaded")
        (tmp_path / "hooks").mkdir(exist_ok=True)
        (tmp_path / "hooks/stop.py").write_text(STOP_EARLY.format(word))
        wait_until(lambda n=reload_count: server.log.count("reloaded") > n)
        reply = server.stream_chat(chat.messages[:2])
        assert reply.content.strip() == full_reply.partition(word)[0].strip()
        assert reply.prefilled_tokens <= 8

    save_config('disabled = ["stop", "hybrid_cache"]')
    wait_until(lambda: "hybrid_cache" not in list_plugin_names())
    assert assert_matches_cold(server, cold_server, chat.messages[:2]).cached_tokens == 0
    save_config('disabled = ["stop"]')
    wait_until(lambda: "hybrid_cache" in list_plugin_names())
    assert assert_matches_cold(server, cold_server, chat.add_user_message()).prefilled_tokens <= 64
    assert fetch_last_turn()["tier"] == "memory"

    save_config('disabled = ["stop"]', 'memory_limit = 0\ndisk_limit = "300GB"\nrestore = false')
    wait_until(lambda: fetch_report(server)["memory"] == {"bytes": 0, "limit": 0})
    assert "store.restore: a change needs a restart" in server.log
    assert assert_matches_cold(server, cold_server, chat.messages).prefilled_tokens <= 8
    assert fetch_last_turn()["tier"] == "disk"

    before = list_state_files()
    for text, problem in (
        ('[store]\ndisk_limit = "1kB"\noops', "not valid TOML"),
        ("", "is empty"),
    ):
        config_file.write_text(text)
        wait_until(lambda problem=problem: problem in fetch_report(server)["config"]["problem"])
    config_file.unlink()
    wait_until(lambda: "No such file" in fetch_report(server)["config"]["problem"])
    assert assert_matches_cold(server, cold_server, chat.messages).prefilled_tokens <= 8
    assert fetch_report(server)["disk"]["limit"] == 300 * 10**9
    assert list_state_files() == before

    limit = fetch_report(server)["disk"]["bytes"] // 2
    save_config('disabled = ["stop"]', f'disk_limit = "{limit}B"')
    wait_until(lambda: 0 < fetch_report(server)["disk"]["bytes"] <= limit)
    assert list_state_files() < before
    for tier in ("memory", "disk"):
        pattern = rf"evicted from {tier}: role=\w+ position=\d+ .*reason: over the {tier} limit"
        wait_until(lambda pattern=pattern: re.search(pattern, server.log))
    assert "Traceback" not in server.log


@pytest.mark.mlx_lm
def test_a_request_ends_with_the_plugins_that_it_began_with(start_server, tmp_path):
    plugin, hold = tmp_path / "versioned.py", tmp_path / "hold"
    plugin.write_text("")
    server = start_server(config='[hooks]\npaths = ["versioned.py"]\ntime_limit = 60')
    chat = ScriptedChat(server)

    def save_plugin(version):
        plugin.write_text(VERSIONED.format(version))
        wait_until(lambda: server.log.count("reloaded") == version)

    def list_hook_calls():
        return re.findall(r"version (\d) in (\w+)", server.log)

    save_plugin(1)
    hold.touch()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(chat.ask_question)
        wait_until(list_hook_calls)
        save_plugin(2)
        hold.unlink()
        reply.result()
    wait_until(lambda: len(list_hook_calls()) == 5)
    chat.ask_question()
    wait_until(lambda: len(list_hook_calls()) == 10)
    hooks = "prepare", "started", "plan", "keep", "ended"
    assert list_hook_calls() == [(version, hook) for version in "12" for hook in hooks]


BLOCKED = """
import threading
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_turn_ended():
    threading.Event().wait()
"""
NARRATOR = """
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_prepare_request(request):
    request.messages.insert(-1, {"role": "function", "name": "f", "content": "Meanwhile"})
"""


@pytest.mark.every_host
@pytest.mark.logged_error("plugin (blocked|narrator|stuck)")
@pytest.mark.long("text")
def test_a_plugin_that_blocks_or_breaks_the_template_is_reported_and_serving_continues(
    start_server, cold_server, tmp_path
):
    (hooks := tmp_path / "hooks").mkdir()
    server = start_server(config=f"{HOOKS}time_limit = 0.3")

    def fetch_last_error(name):
        return next(
            (p["last_error"] for p in fetch_report(server)["plugins"] if p["name"] == name), ""
        )

    (hooks / "blocked.py").write_text(BLOCKED)
    wait_until(lambda: "reloaded" in server.log)
    chat = ScriptedChat(server)
    for _ in range(3):
        assert chat.ask_question().content
    assert "did not return in 0.3 s" in fetch_last_error("blocked")
    assert server.log.count("plugin blocked failed") == 1

    (hooks / "stuck.py").write_text("import threading\nthreading.Event().wait()")
    assert "loading: it did not return" in wait_until(lambda: fetch_last_error("stuck"))
    (hooks / "narrator.py").write_text(NARRATOR)
    wait_until(lambda: server.log.count("reloaded") == 3)
    assert assert_matches_cold(server, cold_server, chat.add_user_message()).prefilled_tokens <= 64
    assert "template refuses its edit" in fetch_last_error("narrator")


@pytest.mark.logged_error("plugin failing")
def test_a_plugin_that_fails_in_every_hook_changes_nothing(start_server, cold_server, tmp_path):
    (tmp_path / "hooks").mkdir()
    (tmp_path / "hooks/failing.py").write_text(FAILING)
    server = start_server(config=HOOKS, store="memory_limit = 0")
    chat = ScriptedChat(server)
    chat.ask_question(300)
    assert assert_matches_cold(server, cold_server, chat.add_user_message()).prefilled_tokens <= 64

    listing = run_command(server.home, "hooks", "--json")
    (failing,) = (plugin for plugin in json.loads(listing.stdout)["plugins"] if plugin["errors"])
    assert (listing.returncode, len(failing["hooks"])) == (1, 8)
    wait_until(lambda: all(f"failing failed in {hook}" in server.log for hook in failing["hooks"]))
    assert "qmlx-plugins failed" not in server.log
