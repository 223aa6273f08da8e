"""`status` and the metrics, against a real server."""

import json
import re
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from qmlx_plugins.store import write_counter
from qmlx_plugins.store.directories import STORE_DIRECTORY_NAME
from qmlx_plugins.support.problems import RECOVERY_TURN_COUNT
from qmlx_plugins.web.discovery import SECRET_HEADER
from tests.support import model_factory
from tests.support.commands import fetch_report, http_get, read_secret, run_command
from tests.support.helpers import ScriptedChat, has_idle_prefill_finished, wait_until

BROKEN = """
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_turn_ended(turn):
    raise ValueError("<b>no</b> \\x1b[2J " + turn.request.messages[-1]["content"])
"""


def check_figures(status, replies):
    """`replies` are all but the turn that showed the server to be ready."""
    *turns, readiness_turn = status["turns"]
    totals, cached = status["totals"], sum(reply.cached_tokens for reply in replies)
    tokens = readiness_turn["prefilled_tokens"] + sum(reply.prompt_tokens for reply in replies)
    shown = [(turn["cached_tokens"], turn["prefilled_tokens"]) for turn in reversed(turns)]
    assert shown == [(reply.cached_tokens, reply.prefilled_tokens) for reply in replies]
    assert totals["cached_share"] == pytest.approx(cached / tokens)
    saved = cached / totals["prefill_tokens_per_second"]
    assert totals["estimated_seconds_saved"] == pytest.approx(saved)
    assert status["ahead"]["right"] == status["ahead"]["guesses"] == 1
    assert 0 < status["memory"]["bytes"] < status["memory"]["limit"]
    assert status["disk"]["limit"] == 50_000_000


def check_metrics(server, status):
    families = text_string_to_metric_families(http_get(server, "/qmlx/metrics").body)
    value = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    totals = status["totals"]
    assert value["qmlx_turns_total", "finished"] == totals["turns"]
    assert value["qmlx_prompt_tokens_total", "cache"] == totals["cached_tokens"]
    assert value["qmlx_timed_prefill_tokens_total",] <= totals["prefilled_tokens"]
    assert value["qmlx_store_limit_bytes", "disk"] == status["disk"]["limit"]
    assert value["qmlx_transform_hits",] == sum(t["hits"] for t in status["ahead"]["transforms"])
    assert value["qmlx_plugin_errors_total", "broken"] == totals["turns"]


def check_access(server):
    for path in ("/qmlx/", "/qmlx/status", "/qmlx/why", "/qmlx/metrics"):
        response = http_get(server, path, Origin="https://example.com")
        assert response.status == 200
        assert not [name for name in response.headers if "access-control" in name.lower()]
        assert http_get(server, path, Host=f"example.com:{server.port}").status == 403
    assert http_get(server, "/qmlx").headers["Location"] == "/qmlx/"
    assert http_get(server, "/qmlx/../site.py").status == 404
    assert http_get(server, "/health").status == 200


def check_privacy(server, prompt):
    assert prompt in http_get(server, "/qmlx/status").body  # the plugin's error quotes it
    for wrong_secret in ("", "guess", "\xe9"):
        assert http_get(server, "/qmlx/why", **{SECRET_HEADER: wrong_secret}).status == 403
        for path in ("/qmlx/", "/qmlx/status", "/qmlx/metrics"):
            response = http_get(server, path, **{SECRET_HEADER: wrong_secret})
            assert response.status == 200
            assert prompt not in response.body
            assert read_secret(server) not in response.body
    assert read_secret(server) not in server.log


@pytest.mark.every_host
@pytest.mark.logged_error("plugin broken failed")
@pytest.mark.long("text")
def test_status_and_metrics_report_what_happened(start_server, host, tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    server = start_server(config="[hooks]\npaths = ['broken.py']", store="disk_limit = '50MB'")
    chat = ScriptedChat(server, system=100)
    replies = [chat.ask_question()]
    wait_until(lambda: has_idle_prefill_finished(server))
    replies.append(chat.ask_question())
    wait_until(lambda: fetch_report(server)["disk"]["written_since_start"])

    proxy = {"http_proxy": f"{server.url}/not-a-proxy", "no_proxy": ""}
    status = json.loads(run_command(server.home, "status", "--json", **proxy).stdout)
    assert (status["url"], status["host"]["name"]) == (server.url, host)
    broken = status["plugins"][-1]
    assert (broken["origin"], broken["hooks"]) == ("drop-in", ["qmlx_turn_ended"])
    check_figures(status, replies)
    check_metrics(server, status)
    check_access(server)
    check_privacy(server, chat.messages[-2]["content"][:40])
    other_user_result = run_command(tmp_path, "why", "--port", server.port)
    assert (
        other_user_result.returncode,
        "in the account that runs" in other_user_result.stderr,
    ) == (1, True)
    assert "tokens (" in run_command(tmp_path, "status", "--port", server.port).stdout

    text = run_command(server.home, "status").stdout
    assert f"{server.url}/qmlx/#{read_secret(server)}\n" in text
    assert f"Model    {server.model}\nState    Needs attention" in text
    assert f"{status['totals']['cached_share']:.1%} of prompt tokens" in text
    assert re.search(r"broken failed 3x; .*<b>no</b> \\x1b\[2J", text)

    (announcement,) = server.home.rglob("servers/*.json")
    assert stat.S_IMODE(announcement.stat().st_mode) == 0o600
    server.stop(signal.SIGTERM)
    stopped_result = run_command(server.home, "status")
    assert stopped_result.returncode == 1
    assert "no server with qmlx-plugins is running" in stopped_result.stderr
    on_disk = sum(
        file.stat().st_size for file in (tmp_path / "store" / STORE_DIRECTORY_NAME / "v1").iterdir()
    )
    assert (
        write_counter.read_bytes_today(tmp_path / "store")
        >= max(on_disk, status["disk"]["written_today"])
        > 0
    )


FAILS_ONCE = """
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_turn_ended(turn):
    assert turn.request.messages[-1]["content"] != "Fail."
"""


@pytest.mark.every_host
@pytest.mark.every_python
@pytest.mark.logged_error("plugin fails_once failed")
def test_problems_clear_and_patterns_need_the_secret(start_server, tmp_path, config_file):
    def ask_question_for_state(text):
        server.stream_chat([{"role": "user", "content": text}], max_tokens=1, tools=None)
        return fetch_report(server)["state"]["name"]

    def assert_private(text):
        wait_until(lambda: text in str(fetch_report(server)["state"]["problems"]))
        public_body = http_get(server, "/qmlx/status", **{SECRET_HEADER: ""}).body
        assert json.loads(public_body)["state"]["problems"]
        assert "ALDER" not in public_body

    (tmp_path / "fails_once.py").write_text(FAILS_ONCE)
    patterns = "[stability]\npin_lines = ['ALDER-1']\ndrop_lines = ['ALDER-2']"
    server = start_server(config=f"[hooks]\npaths = ['fails_once.py']\n{patterns}")
    assert ask_question_for_state("Fail.") == "Needs attention"
    assert_private("fails_once")
    assert fetch_report(server)["config"]["settings"]["stability"]["pin_lines"] == ["ALDER-1"]
    assert [ask_question_for_state("Hello.") for _ in range(RECOVERY_TURN_COUNT)][
        -1
    ] == "Live, cache on"
    assert fetch_report(server)["plugins"][-1]["errors"] == 1

    valid_config = config_file.read_text()
    config_file.write_text(valid_config.replace("ALDER-1", "ALDER-(1"))
    assert_private("ALDER-(1")
    config_file.write_text(valid_config)
    wait_until(lambda: fetch_report(server)["state"]["name"] == "Live, cache on")


def fetch_status(server):
    return json.loads(http_get(server, "/qmlx/status").body)


@pytest.mark.long
def test_figures_are_right_while_work_is_under_way_and_after_it(start_server, tmp_path):
    slow_model = model_factory.build_family_model("qwen3_5", tmp_path / "model")
    server = start_server("--prefill-step-size", "128", model=slow_model)
    chat = ScriptedChat(server, system=3000)
    connection = server.send_request(server.build_body(chat.add_user_message()))
    (work,) = wait_until(
        lambda: [w for w in fetch_status(server)["active"] if w["read_tokens"] > 256]
    )
    assert work["doing"] == f"read {work['read_tokens']:,} of {work['prompt_tokens']:,} tokens"
    assert work["seconds_left"] > 0
    connection.close()
    assert "cancelled prompt" in wait_until(lambda: fetch_status(server)["idle"])["title"]
    wait_until(lambda: has_idle_prefill_finished(server))
    status = fetch_report(server)
    turn = status["turns"][0]
    assert turn["outcome"] == "interrupted"
    assert 256 < turn["prefilled_tokens"] <= turn["prompt_tokens"] - status["ahead"]["tokens"]

    concurrent_chats = [
        ScriptedChat(server, system=300, seed=seed).add_user_message() for seed in range(1, 5)
    ]
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda messages: server.stream_chat(messages, max_tokens=1), concurrent_chats)
        )
    after, turns = fetch_report(server)["totals"], fetch_report(server)["turns"][:4]
    ends = (turn["started_at"] + turn["first_token_seconds"] for turn in turns)
    elapsed = max(ends) - min(turn["started_at"] for turn in turns)
    seconds = [
        t["prefilled_tokens"] / t["prefill_tokens_per_second"] for t in (status["totals"], after)
    ]
    assert seconds[1] - seconds[0] <= elapsed  # time that prefills share counts once

    chat.request_reply()
    speed = fetch_report(server)["totals"]["prefill_tokens_per_second"]
    server.restart()
    assert chat.ask_question().prefilled_tokens < 128
    totals = fetch_report(server)["totals"]
    assert totals["prefill_tokens_per_second"] == speed
    assert totals["estimated_seconds_saved"] == totals["cached_tokens"] / speed
