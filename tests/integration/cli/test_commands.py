"""Tests `init`, `hooks`, `cache` and `warm` through the command line."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from random import Random

import pytest
from filelock import FileLock
from typer.testing import CliRunner

from qmlx_plugins.builtin.records import RecordStore
from qmlx_plugins.check import script
from qmlx_plugins.cli import app
from qmlx_plugins.cli.warm_input import read_request
from qmlx_plugins.config import Config, load_config
from qmlx_plugins.engine.labels import create_label
from qmlx_plugins.store.disk import DiskTier, WriteRequest
from qmlx_plugins.store.file_format import NO_LABEL, Label, ModelId
from qmlx_plugins.store.record_files import get_record_files
from qmlx_plugins.support.paths import CONFIG_VARIABLE, get_default_config_path
from qmlx_plugins.support.tokens import to_token_array
from qmlx_plugins.types import Request, Turn
from tests.support.commands import fetch_report, run_command
from tests.support.helpers import ScriptedChat, assert_matches_cold, wait_until
from tests.support.servers import Server, build_patched_command

ROOT = Path(__file__).parents[3]
MODEL_ID = ModelId("key", "source", "weights")
SECONDS_PER_DAY = 86_400
SETTINGS = '[hooks]\npaths = ["developer_role.py"]\n[store]\ndir = "store"\n'
SYSTEM = {"role": "system", "content": "Be brief.\nUse tools."}
USER = {"role": "user", "content": "Hello"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The first server's home, so that commands find that server."""
    monkeypatch.setenv("HOME", str(tmp_path / "home0"))
    for name in [name for name in os.environ if name.startswith("XDG_") or name == CONFIG_VARIABLE]:
        monkeypatch.delenv(name)
    return tmp_path / "home0"


def run_cli(*arguments, exit_status=0, answer=None):
    result = CliRunner().invoke(
        app, list(map(str, arguments)), input=answer, catch_exceptions=False
    )
    assert result.exit_code == exit_status, result.output
    return result


def run_json(*arguments, **options):
    return json.loads(run_cli(*arguments, "--json", **options).stdout)


def list_rows(*arguments):
    groups = run_json("cache", "ls", *arguments)["groups"]
    return sorted((g["kind"], g["tokens"], g["checkpoints"], g["unmatchable"]) for g in groups)


def get_file_sizes(directory):
    return {path: path.stat().st_size for path in directory.rglob("*") if path.is_file()}


def save_checkpoint(disk, tokens, role="history", model_id=MODEL_ID, age=0, label=NO_LABEL):
    tokens = to_token_array(list(tokens))
    kv, state = [(0, len(tokens), [memoryview(bytes(len(tokens)))])], (b"", [memoryview(b"state")])
    with disk.lock_for_write():
        assert disk.write_checkpoint(
            WriteRequest(model_id, tokens, role, False, time.time() - age, 1, 5, kv, state, label)
        )
    return disk.match_prefix(model_id, tokens)


@pytest.fixture
def disk():
    """The default store: a pinned prompt, and two conversations that continue it."""
    disk = DiskTier(Config().store.dir, list)
    disk.set_limits(None, 0)
    save_checkpoint(disk, range(100), "pinned", age=30 * SECONDS_PER_DAY)
    save_checkpoint(disk, range(200), age=2)
    save_checkpoint(disk, range(300), age=1)
    save_checkpoint(disk, [*range(100), *range(500, 550)], age=9 * SECONDS_PER_DAY)
    return disk


PINNED, LONG, OLD = (
    ("pinned", 100, 1, ""),
    ("conversation", 300, 2, ""),
    ("conversation", 150, 1, ""),
)


def test_init_writes_the_example_to_the_default_path_and_never_overwrites(tmp_path):
    assert str(get_default_config_path()) in run_cli("init").output
    assert get_default_config_path().read_bytes() == (ROOT / "config.example.toml").read_bytes()
    assert load_config(get_default_config_path()) == Config()
    get_default_config_path().write_text("# mine")
    assert "already exists" in run_cli("init", exit_status=1).output
    assert get_default_config_path().read_text() == "# mine"

    (tmp_path / "link.toml").symlink_to("elsewhere.toml")
    run_cli("init", "--config", tmp_path / "link.toml", exit_status=1)
    assert not (tmp_path / "elsewhere.toml").exists()


def test_hooks_without_a_server_loads_the_config(tmp_path, config_file):
    assert "hybrid_cache" in run_cli("hooks").output
    (tmp_path / "mine.py").write_text("print('loading')\nraise ValueError('\\x1b[2J')")
    config_file.write_text('hooks.paths = ["mine.py"]')
    result = run_command(tmp_path, "hooks", "--config", config_file)
    assert r"mine last failed in loading: ValueError: \x1b[2J" in result.stdout
    assert (result.returncode, result.stderr) == (1, "loading\n")
    assert run_json("hooks", "--config", config_file, exit_status=1)["plugins"][-1]["errors"] == 1
    config_file.write_text("hooks.path = []")
    assert (
        "did you mean 'hooks.paths'"
        in run_cli("hooks", "--config", config_file, exit_status=1).output
    )


def test_with_no_store_nothing_is_created(home):
    for name in ("ls", "prune", "clear", "unpin"):
        run_cli("cache", name)
    run_cli("hooks")
    assert "Nothing was deleted" in run_cli("cache", "prune", "--hosts").output
    assert not home.exists()


def test_cache_commands_import_no_mlx(disk, home):
    result = run_command(home, "cache", "prune", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "qmlx_plugins.store.inventory" in imported
    assert not imported & {"mlx", "mlx.core", "mlx_lm"}


def test_ls_groups_by_conversation_and_counts_every_byte_once(disk):
    before, listing = get_file_sizes(disk.directory.parent), run_json("cache", "ls")
    assert list_rows() == [OLD, LONG, PINNED]
    newest, old, pinned = listing["groups"]
    assert newest["continues"] == old["continues"] == pinned["id"]
    assert sum(g["bytes"] for g in listing["groups"]) == sum(
        get_file_sizes(disk.directory).values()
    )
    assert f"continues {pinned['id']}" in run_cli("cache", "ls").output
    assert get_file_sizes(disk.directory.parent) == before


@pytest.mark.parametrize(
    ("user_texts", "expected"),
    [
        (["Fix the\r\n  parser"], "Fix the parser"),
        (["<system-reminder>rules</system-reminder>\nFix it"], "Fix it"),
        (["# AGENTS.md", "<environment>/src</environment>", "Fix it"], "Fix it"),
        (["<task>Fix it</task><details>a long listing</details>"], "Fix it"),
        (["<b>\x1b[2J\ud800" + "x" * 99], r"<b>\x1b[2J\ud800" + "x" * 41 + "..."),
    ],
)
def test_ls_shows_the_first_question_with_control_characters_escaped(disk, user_texts, expected):
    system = {"role": "system", "content": "x-billing-header: 1f\nYou review code."}
    messages = [system, *({"role": "user", "content": text} for text in user_texts)]
    messages += [{"role": "assistant", "content": "Done"}, {"role": "user", "content": "Thanks"}]
    label = create_label(Turn(1, Request(messages, client="pi/0.7 (node)")), "Qwen")
    assert label == Label("Qwen", "pi/0.7", "You review code.", expected, "Thanks")
    save_checkpoint(disk, range(900, 950), label=label)
    line = run_cli("cache", "ls").output.splitlines()[1]
    assert line.split()[1:4] == ["conversation", "Qwen", "pi/0.7"]
    assert line.endswith(f"  {expected}")


def test_ls_distinguishes_conversations_and_collapses_small_rows(disk):
    save_checkpoint(disk, range(1000, 1010), "fork", label=Label(first_question="Question 0"))
    for n in range(30):
        tokens = [*range(1000, 1010), *range(2000 + n, 2900 - 25 * n)]
        save_checkpoint(disk, tokens, age=n, label=Label(first_question=f"Question {n}"))
    for n in (1, 2):
        save_checkpoint(
            disk,
            range(5000 * n, 5000 * n + 999),
            label=Label(first_question="Hello", last_question=f"Then {n}"),
        )
    assert len(run_json("cache", "ls")["groups"]) == 35
    assert len(run_cli("cache", "ls", "--all").output.splitlines()) == 37
    text = run_cli("cache", "ls").output
    assert len(text.splitlines()) == 17
    for part in ("21 smaller", "pinned", "Question 0", "Hello -> Then 1", "Hello -> Then 2"):
        assert part in text


def test_ls_counts_states_inside_a_system_prompt_with_it(disk):
    for length in (30, 60):
        save_checkpoint(disk, range(length), "boundary")
    assert list_rows() == [OLD, LONG, ("pinned", 100, 3, "")]
    run_cli("cache", "unpin")
    assert list_rows() == [OLD, LONG, ("system prompt", 100, 3, "")]


def test_records_are_listed_and_cleared(disk):
    for kind in ("pins", "turns", "preambles"):
        RecordStore(str, Config().store.dir, kind, 8).put("key", "a system prompt")
    disk.records.flush()
    get_record_files.cache_clear()  # as in a process of its own
    os.utime(disk.directory.parent / "pins-v1/key", (1, 1))
    listing = run_json("cache", "ls")
    assert listing["bytes"] == sum(
        path.stat().st_size for path in disk.directory.parent.glob("*/*")
    )
    assert run_json("cache", "clear", "turns")["files"] == 1
    assert run_json("cache", "prune", "--older-than", 99)["files"] == 1
    assert [g["id"] for g in run_json("cache", "ls")["groups"][3:]] == ["preambles"]
    run_cli("cache", "clear")
    assert not list(disk.directory.parent.glob("*/*"))


def test_lock_timeout_names_the_lock(disk, monkeypatch):
    monkeypatch.setattr(sys.modules["qmlx_plugins.cli.cache"], "LOCK_TIMEOUT_SECONDS", 0.1)
    with FileLock(disk.lock_path):
        assert "another process has held" in run_cli("cache", "clear", exit_status=1).output
        assert list_rows() == [OLD, LONG, PINNED]


def test_prune_deletes_only_unmatchable_files(disk):
    matchable_files = set(get_file_sizes(disk.directory))
    save_checkpoint(disk, range(700, 720), model_id=ModelId("old", "other", "before"))
    current = save_checkpoint(disk, range(700, 720), model_id=ModelId("new", "other", "after"))
    save_checkpoint(disk, range(800, 810))
    (disk.directory / save_checkpoint(disk, range(800, 820)).kv[0][0].name).unlink()
    save_checkpoint(disk, range(900, 910))
    for state in save_checkpoint(disk, range(900, 920)).states:
        (disk.directory / state.name).unlink()
    (disk.directory / f"{'a' * 32}.state").write_bytes(b"no key")
    (disk.directory / "notes.txt").write_text("not ours")

    assert [reason for kind, _, _, reason in list_rows() if kind == "unmatchable"] == [
        "it has no token key",
        "its KV is gone",
        "its weights were replaced",
        "no state follows it",
    ]
    before, planned = get_file_sizes(disk.directory), run_json("cache", "prune", "--dry-run")
    assert get_file_sizes(disk.directory) == before
    assert run_json("cache", "prune") == planned | {"dry_run": False}
    assert sum(before.values()) - sum(get_file_sizes(disk.directory).values()) == planned["bytes"]
    retained_names = "notes.txt", current.kv[0][0].name, current.states[0].name
    assert set(get_file_sizes(disk.directory)) == matchable_files | {
        disk.directory / name for name in retained_names
    }


def test_prune_by_age_keeps_pins(disk):
    run_cli("cache", "prune", "--older-than", 7)
    assert list_rows() == [LONG, PINNED]
    save_checkpoint(disk, range(600, 610), "pinned", age=30 * SECONDS_PER_DAY)
    assert run_json("cache", "prune", "--older-than", 7)["files"] == 0


def test_clear_one_conversation_and_then_all(disk):
    newest = run_json("cache", "ls")["groups"][0]["id"]
    assert (
        "nothing has the id 1234" in run_cli("cache", "clear", newest, "1234", exit_status=1).output
    )
    assert "Would delete 8 files" in run_cli("cache", "clear", "--dry-run").output
    assert list_rows() == [OLD, LONG, PINNED]
    run_cli("cache", "clear", newest.upper())
    assert list_rows() == [OLD, PINNED]

    future_format_file = disk.directory.parent / "v2" / f"{'b' * 32}.kv"
    others = {future_format_file, disk.directory / "notes.txt", Config().store.dir / "photo.jpg"}
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("not ours")
    run_cli("cache", "clear")
    assert list_rows() == []
    assert all(path.exists() for path in others)


def test_unpin_keeps_the_checkpoint(disk):
    newest = run_json("cache", "ls")["groups"][0]["id"]
    assert "not pinned" in run_cli("cache", "unpin", newest, exit_status=1).output
    assert len(run_json("cache", "unpin", "--dry-run")["unpinned"]) == 1
    assert PINNED in list_rows()
    run_cli("cache", "unpin")
    assert list_rows() == [OLD, LONG, ("system prompt", 100, 1, "")]


def write_host_checkpoint(directory, offset, metadata, *, keyed=False, age=0):
    """Files as Rapid-MLX 0.16.10 and qmlx-serve 0.16.0 name them."""
    directory.mkdir(parents=True, exist_ok=True)
    body = directory / f"checkpoint-{offset}.safetensors"
    body.write_bytes(bytes(1000))
    os.utime(body, (time.time() - age,) * 2)
    if metadata is not None:
        body.with_suffix(".json").write_text(json.dumps({"token_offset": offset} | metadata))
    if keyed:
        body.with_suffix(".tokens.bin").write_bytes(b"tokens")
    return set(directory.glob(f"checkpoint-{offset}.*"))


def test_prune_hosts_deletes_only_unkeyed_files_after_confirmation(home, tmp_path):
    rapid, qmlx = (home / f".cache/{name}/kv_checkpoints" for name in ("rapid-mlx", "qmlx"))
    unkeyed = write_host_checkpoint(rapid / ("a" * 16), 256, {}) | write_host_checkpoint(
        qmlx / ("b" * 16), 256, {}
    )
    unkeyed |= write_host_checkpoint(qmlx / ("b" * 16), 512, None, age=SECONDS_PER_DAY)
    write_host_checkpoint(qmlx / ("b" * 16), 768, None)  # still being written
    write_host_checkpoint(qmlx / ("c" * 16), 100, {})  # the base of the next
    write_host_checkpoint(
        qmlx / ("d" * 16), 200, {"base_hash": "c" * 16, "base_offset": 100}, keyed=True
    )
    write_host_checkpoint(rapid / "my-notes", 256, {})
    write_host_checkpoint(tmp_path / "elsewhere", 256, {})
    (rapid / ("e" * 16)).symlink_to(tmp_path / "elsewhere")
    before = get_file_sizes(tmp_path)

    output = run_cli("cache", "prune", "--hosts", answer="n\n").output
    assert "Rapid-MLX: 1 unkeyed checkpoint (1.0 kB)" in output
    assert "qMLX: 2 unkeyed checkpoints (2.0 kB)" in output
    run_cli("cache", "prune", "--hosts", answer="", exit_status=1)
    assert run_json("cache", "prune", "--hosts", "--dry-run", "--yes")["deleted_bytes"] == 0
    assert get_file_sizes(tmp_path) == before
    run_cli("cache", "prune", "--hosts", answer="y\n")
    assert set(get_file_sizes(tmp_path)) == set(before) - unkeyed


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("prompt.md", "\ufeffBe brief.\r\nUse tools."),
        ("request.JSON", json.dumps({"model": "theirs", "messages": [SYSTEM, USER]}, indent=1)),
        ("request.txt", json.dumps({"messages": [SYSTEM, USER]})),
        ("array.jsonl", json.dumps([{"messages": [SYSTEM, USER]}], indent=1)),
        ("system-only.json", json.dumps({"messages": [SYSTEM]})),
        ("anthropic.json", json.dumps({"system": SYSTEM["content"], "messages": [USER]})),
        ("wrapped", json.dumps({"body": json.dumps({"messages": [SYSTEM, USER]})})),
        ("log.jsonl", "\n\n".join(json.dumps({"messages": m}) for m in ([USER], [SYSTEM, USER]))),
    ],
)
def test_warm_reads_prompts_and_recorded_requests(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "tools.json").write_text(json.dumps(script.TOOLS))
    body = read_request(tmp_path / name, tmp_path / "tools.json").request
    assert body == {"messages": [SYSTEM, USER], "tools": script.TOOLS}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("prompt.md", b" \n", "nothing to pin"),
        ("prompt.md", "Be brief.".encode("utf-16"), "save it as UTF-8"),
        ("prompt.yaml", b"system: Be brief.", "plain text"),
        ("request.json", b'{"messages": [', "not valid JSON"),
        ("request.json", b'{"prompt": "Hello"}', 'it needs "messages"'),
        ("request.json", json.dumps({"messages": [USER]}).encode(), "nothing to pin"),
        ("log.jsonl", b'{"a": 1}\n{"messages"\n', "line 2 is not valid JSON"),
        ("prompt.md", b"Be brief.", "no server"),
    ],
)
def test_warm_reports_invalid_input(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    assert message in run_cli("warm", tmp_path / name, exit_status=1).output


def build_request_line(agent, tools, *history):
    """Build a JSON request. In `history`, u is a user message, a an answer, and c a tool call."""
    call = {"id": "1", "function": {"name": "read", "arguments": "{}"}}
    messages_by_code = {
        "u": [USER],
        "a": [{"role": "assistant", "content": "Done"}],
        "c": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "text"}],
    }
    schemas = [{"function": {"name": f"tool{n}", "description": "x" * 99}} for n in range(tools)]
    messages = [
        {"role": "system", "content": agent},
        *(m for s in "".join(history) for m in messages_by_code[s]),
    ]
    return json.dumps({"messages": messages, "tools": schemas})


MAIN, SUB_AGENT = "You pair with a person.\nBe careful.\nDay ", "You search files."


@pytest.mark.parametrize(
    ("log", "number"),
    [
        ([(MAIN, 9, "u"), ("Write a title.", 0, "u")], 1),
        ([(MAIN, 9, "u"), *((SUB_AGENT, 7, "u" + "c" * n) for n in range(9))], 1),
        ([(MAIN, 9, "u"), (MAIN, 9, "uau"), (SUB_AGENT, 12, "u"), (SUB_AGENT, 12, "uc")], 2),
        ([(MAIN, 9, "u"), (MAIN, 9, "ucc"), (MAIN, 0, "uccau")], 2),
        ([(MAIN, 9, "uau"), (MAIN, 6, "uauau"), (MAIN, 6, "uauauau")], 1),
        ([(f"{MAIN}31", 9, "uau"), (f"{MAIN}1", 9, "u"), (SUB_AGENT, 9, "u")], 2),
    ],
    ids=["title", "busy sub-agent", "large sub-agent", "summary", "memory agent", "next day"],
)
def test_warm_chooses_the_main_conversation(tmp_path, log, number):
    (tmp_path / "log.jsonl").write_text("\n".join(build_request_line(*request) for request in log))
    selection = read_request(tmp_path / "log.jsonl", None)
    assert (selection.number, selection.request_count) == (number, len(log))
    assert selection.request["messages"] == [
        {"role": "system", "content": log[number - 1][0]},
        USER,
    ]


@pytest.fixture(scope="module")
def shared_server(host_command, model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    shutil.copy(ROOT / "hooks/developer_role.py", home)
    (home / "qmlx.toml").write_text(SETTINGS)
    with Server(
        build_patched_command(host_command, home / "qmlx.toml"), model, home=home
    ) as server:
        yield server


@pytest.fixture
def config_file(tmp_path, request):
    uses_server = "server" in request.fixturenames
    return (
        request.getfixturevalue("shared_server").home if uses_server else tmp_path
    ) / "qmlx.toml"


@pytest.fixture
def server(shared_server, config_file, monkeypatch):
    """The shared server, with an empty store and `memory_limit = 0`."""
    monkeypatch.setenv("HOME", str(shared_server.home))
    write_store_config(shared_server, 'memory_limit = 0\ndisk_limit = "1GB"')
    wait_until(lambda: fetch_report(shared_server)["disk"]["limit"] == 10**9)
    wait_until(lambda: fetch_report(shared_server)["memory"] == {"bytes": 0, "limit": 0})
    run_cli("cache", "clear", "--config", config_file)
    wait_until(lambda: fetch_report(shared_server)["disk"]["bytes"] == 0)
    return shared_server


def write_store_config(server, store):
    (server.home / "qmlx.toml").write_text(f"{SETTINGS}{store}")


def test_warm_pins_a_prompt_until_it_is_unpinned(server, cold_server, tmp_path, config_file):
    config = "--config", config_file
    write_store_config(server, "")
    wait_until(lambda: fetch_report(server)["memory"]["limit"])
    stable = script.generate_filler(Random(1), 700)
    prompt, tools = tmp_path / "prompt.md", tmp_path / "tools.json"
    prompt.write_text(f"{stable}\nToday's date: Monday\n{script.generate_filler(Random(2), 150)}")
    tools.write_text(json.dumps(script.TOOLS))

    def list_pin_lengths():
        return [tokens for kind, tokens, _, _ in list_rows(*config) if kind == "pinned"]

    def run_warm():
        warm_report = run_json("warm", prompt, "--tools", tools)
        wait_until(lambda: len(list_pin_lengths()) == 2)
        return warm_report

    assert run_warm()["cached_tokens"] == 0
    stable_tokens, _ = pinned = list_pin_lengths()
    run_cli("cache", "unpin", *config)
    server.restart()  # flushes all pending writes
    assert list_pin_lengths() == []
    assert run_warm()["cached_tokens"] == stable_tokens
    assert list_pin_lengths() == pinned
    output = run_cli("warm", prompt, "--tools", tools).output
    assert f'Pinned the system prompt "{" ".join(stable.split())[:57]}..." and 1 tool.' in output
    assert run_warm()["cached_tokens"] == stable_tokens

    limit = run_json("cache", "ls", *config)["bytes"]
    newer = ScriptedChat(server, system=500, seed=3)
    newer.ask_question()
    newer.ask_question()
    wait_until(lambda: fetch_report(server)["disk"]["bytes"] > limit)
    write_store_config(server, f'disk_limit = "{limit}B"\nmemory_limit = 0')
    wait_until(lambda: fetch_report(server)["disk"]["bytes"] <= limit)
    wait_until(lambda: fetch_report(server)["memory"]["bytes"] == 0)
    assert list_pin_lengths() == pinned
    next_day_system = {"role": "system", "content": f"{stable}\nToday's date: Tuesday"}
    assert (
        assert_matches_cold(server, cold_server, [next_day_system, USER]).cached_tokens
        == stable_tokens
    )


def test_commands_while_a_server_is_running(server, cold_server, model, config_file):
    config, listing = ("--config", config_file), run_json("hooks")
    assert (listing["server"], listing["plugins"][-1]["name"]) == (server.url, "developer_role")

    chats = [ScriptedChat(server, system=600), ScriptedChat(server, system=600)]
    chats[1].random = Random(9)
    prompts = [
        chat.ask_question(400 + 200 * number).prompt_tokens for number, chat in enumerate(chats)
    ]

    def list_conversation_lengths():
        groups = run_json("cache", "ls", *config)["groups"]
        lengths = (group["tokens"] for group in groups if group["kind"] == "conversation")
        return sorted(length for length in lengths if length > 900)  # not the start-up request

    wait_until(lambda: len(list_conversation_lengths()) == 2)
    assert list_conversation_lengths() == pytest.approx(prompts, abs=64)
    listed = run_cli("cache", "ls", *config).output
    for chat in chats:
        assert " ".join(chat.messages[1]["content"].split())[:50] in listed
    assert f"  {model.name}  " in listed
    groups = run_json("cache", "ls", *config)["groups"]
    assert [group["kind"] for group in groups].count("conversation") == 2
    assert run_json("cache", "prune", *config)["files"] == 0
    assert (
        assert_matches_cold(server, cold_server, chats[0].add_user_message()).cached_tokens
        >= prompts[0] - 8
    )

    newest = max(groups, key=lambda group: group["tokens"])
    run_cli("cache", "clear", newest["id"], *config)
    states = [path.read_bytes() for path in server.home.rglob("*.state")]
    assert states and not any(newest["about"].encode() in state for state in states)

    run_cli("cache", "clear", *config)
    wait_until(
        lambda: fetch_report(server)["disk"]["bytes"] == run_json("cache", "ls", *config)["bytes"]
    )
    assert (
        assert_matches_cold(server, cold_server, chats[1].add_user_message()).cached_tokens
        < prompts[1] - 8
    )
    wait_until(list_conversation_lengths)
    assert "Traceback" not in server.log


def test_a_limit_of_zero_leaves_nothing_on_disk(server, config_file, tmp_path):
    ScriptedChat(server, system=600).ask_question()
    wait_until(lambda: "records" in {kind for kind, *_ in list_rows("--config", config_file)})
    write_store_config(server, 'disk_limit = "0GB"')
    wait_until(lambda: fetch_report(server)["disk"]["bytes"] == 0)
    chat = ScriptedChat(server, system=600, seed=1)
    chat.ask_question()
    assert chat.ask_question().prefilled_tokens < 128
    (tmp_path / "prompt.md").write_text("Be brief.")
    assert "0GB" in run_cli("warm", tmp_path / "prompt.md", exit_status=1).output
    server.restart()
    assert not list(server.home.glob("store/*/*/*"))
    assert run_cli("cache", "ls", "--config", config_file).output.startswith("Nothing")


def test_ls_shows_one_row_for_the_renderings_of_a_conversation(disk):
    opening = Label(first_question="Fix the parser")
    for turn in range(6):  # the system prompt changes in every turn
        system = [*range(1000, 1050), 2000 + turn, *range(1050, 1100)]
        save_checkpoint(
            disk, system, "system", age=9 - turn, label=Label(system="You review code.")
        )
        save_checkpoint(
            disk, [*system, *range(3000, 3100 + 50 * turn)], age=9 - turn, label=opening
        )
    save_checkpoint(
        disk, [*system, *range(4000, 4100)], label=opening
    )  # another, with the same opening
    groups = run_json("cache", "ls", "--checkpoints")["groups"]
    row_sizes = [
        (g["tokens"], len(g["checkpoint_list"]))
        for g in groups
        if g["about"] == opening.first_question
    ]
    assert row_sizes == [(201, 1), (451, 11)]
    assert [group["kind"] for group in groups].count("system prompt") == 1
    assert sum(group["bytes"] for group in groups) == sum(get_file_sizes(disk.directory).values())
    assert run_cli("cache", "ls", "--checkpoints").output.count("  history ") == 10
