"""The parts of the routes that need no model: access, discovery and the arithmetic."""

import subprocess
import sys

import pytest

from qmlx_plugins.cli.reports import find_server
from qmlx_plugins.config.schema import StabilityConfig
from qmlx_plugins.store import write_counter
from qmlx_plugins.store.directories import create_private_directory
from qmlx_plugins.types import Cold, Request, Turn
from qmlx_plugins.web import discovery, server_state
from qmlx_plugins.web.access import is_local_request
from qmlx_plugins.web.cold_causes import ColdCauseTracker
from qmlx_plugins.web.history import MAX_RECENT_TURNS, TurnHistory

ANNOUNCE = (
    "import sys; from qmlx_plugins.web.discovery import announce_server; "
    "announce_server('mlx-lm', '0.0.0.0', int(sys.argv[1])); print(flush=True); input()"
)


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "127.0.0.1:8080", "[::1]:8080"])
def test_only_loopback_peers_are_answered(host):
    assert all(is_local_request(host, peer) for peer in ("127.0.0.1", "::1", "::ffff:127.0.0.1"))
    assert not any(
        is_local_request(host, peer) for peer in ("192.0.2.1", "::ffff:192.0.2.1", "", None)
    )


@pytest.mark.parametrize(
    "host", [None, "", "example.com", "localhost.example.com", "127.0.0.1.example.com:80", "[::1"]
)
def test_another_name_for_loopback_is_refused(host):
    assert not is_local_request(host, "127.0.0.1")


def test_servers_are_found_for_as_long_as_they_live(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)

    def start_announcer(port):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-c", ANNOUNCE, str(port)], **pipes)
        process.stdout.readline()
        return process

    with start_announcer(8001) as first, start_announcer(8002) as second:
        with pytest.raises(discovery.ServerUnreachableError, match=r"--port: 8001 .*, 8002"):
            discovery.find_server()
        assert discovery.find_server(8002).host == "mlx-lm"
        first.kill()
        first.wait()
        assert discovery.find_server().url == "http://127.0.0.1:8002"
        second.kill()
    with pytest.raises(discovery.ServerUnreachableError, match="no server"):
        discovery.find_server()
    with start_announcer(8003) as third:
        assert len(list(tmp_path.rglob("servers/*"))) == 1
        third.kill()


def test_the_api_key_goes_only_to_a_host_that_has_one(monkeypatch):
    def find_host_server(host):
        monkeypatch.setattr(
            discovery, "list_running_servers", lambda: [discovery.Server("::1", 1, host)]
        )
        return find_server(None)

    rapid, plain = find_host_server("rapid-mlx"), find_host_server("mlx-lm")
    monkeypatch.setenv("RAPID_MLX_API_KEY", "secret")
    assert (rapid.headers, plain.headers) == ({"Authorization": "Bearer secret"}, {})
    monkeypatch.setenv("RAPID_MLX_API_KEY", "se\ncret")
    with pytest.raises(discovery.ServerUnreachableError, match="RAPID_MLX_API_KEY"):
        assert rapid.headers


def test_speeds_leave_out_cached_tokens_and_waiting():
    history = TurnHistory(ColdCauseTracker(StabilityConfig))
    assert history.get_totals().build_report()["estimated_seconds_saved"] is None
    times = {"first_token_seconds": 9.0, "prefill_seconds": 2.0, "decode_seconds": 4.0}
    for prefilled in (1000, *[10] * MAX_RECENT_TURNS):
        counts = {"prompt_tokens": 5000 + prefilled, "cached_tokens": 5000, "reply_tokens": 101}
        history.record_turn(Turn(1, Request(), **counts, **times))
    totals = history.get_totals().build_report()
    assert (totals["prefill_tokens_per_second"], totals["decode_tokens_per_second"]) == (500, 25)
    assert totals["estimated_seconds_saved"] == 10 * totals["turns"]
    assert len(history.list_recent_turns()) == MAX_RECENT_TURNS < totals["turns"]


@pytest.mark.parametrize(
    ("outcome", "read_count", "expected_count"),
    [("finished", 5000, 4000), ("interrupted", 4800, 4000), ("interrupted", 1100, 1000)],
)
def test_a_turn_loses_only_the_tokens_that_it_prefilled(outcome, read_count, expected_count):
    history, cold = (
        TurnHistory(ColdCauseTracker(StabilityConfig)),
        Cold("prompt", 4000, "", "", append_only_tokens=2000),
    )
    counts = {"prompt_tokens": 5000, "cached_tokens": 100, "read_tokens": read_count}
    history.record_turn(Turn(1, Request(), outcome=outcome, cold=cold, **counts))
    (cause,) = history.causes.build_report()["causes"]
    assert cause["lost_tokens"] == history.get_totals().lost_tokens["prompt"] == expected_count
    assert cause["append_only_tokens"] == expected_count // 2


@pytest.mark.parametrize(
    "body",
    [
        "body.top_k: too low",
        '{"error": "body.top_k: too low"}',
        '{"error": {"message": "body.top_k: too low", "type": "invalid_request_error"}}',
        '{"detail": {"error": {"message": "body.top_k: too low"}}}',
        '{"detail": [{"loc": ["body", "top_k"], "msg": "too low", "input": -1}]}',
    ],
)
def test_a_refusal_shows_the_message_of_its_body(body):
    server_state.record_refusal(400, body)
    assert server_state.list_refusals()[0]["reason"] == "body.top_k: too low"


def test_the_days_writes_start_again_at_midnight(tmp_path):
    file = create_private_directory(tmp_path, "v1").with_name(write_counter.FILENAME)
    for earlier in (f"2001-01-01 {700:20d}\n", "torn"):
        file.write_text(earlier)
        write_counter.add_written_bytes(tmp_path, 5)
        write_counter.add_written_bytes(tmp_path, 6)
        assert write_counter.read_bytes_today(tmp_path) == 11
