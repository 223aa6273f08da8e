"""Compares the patched server with the stock one, alternating so that both get the same noise.

On Linux, run it under `taskset -c 0`: on two cores, MLX's speed varies by half from round to round.
"""

import time
from statistics import median

import pytest
from tokenizers import Tokenizer

from benchmarks.conftest import ManualTimer
from qmlx_plugins.check import script
from tests.support.helpers import ScriptedChat
from tests.support.servers import MLX_LM, Server, build_patched_command

pytestmark = pytest.mark.benchmark(timer=ManualTimer.get_seconds)
# glibc hands freed memory back, and the next prefill then pays for page faults. That costs only a
# server which frees what it no longer needs. Metal's buffers do not come from this heap.
KEEP_HEAP_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_ARENA_MAX": "1",
}


@pytest.fixture
def server_pair(model):
    stock, patched = (
        Server(command, model, env=KEEP_HEAP_ENVIRONMENT)
        for command in (MLX_LM, build_patched_command(MLX_LM))
    )
    with stock, patched:
        yield stock, patched


def compare_servers(benchmark, report, servers, measure_round, rounds):
    """Time `measure_round(server, round_index)` on both servers.

    The table shows the patched one.
    """
    times = {server: [] for server in servers}

    def run_round():
        round_index = len(times[servers[0]])
        for server in servers[:: 1 if round_index % 2 else -1]:
            times[server].append(measure_round(server, round_index))
            time.sleep(0.5)
        ManualTimer.now += times[servers[1]][-1]

    benchmark.pedantic(run_round, rounds=rounds)
    baseline, patched = (median(times[server]) for server in servers)
    report(baseline_s=baseline, ours_s=patched, ratio=patched / baseline)


def measure_decoding(server, messages, **options):
    """Return the seconds from the first token to the last of a reply that reaches `max_tokens`."""
    started_at = time.perf_counter()
    reply = server.stream_chat(messages, tools=None, **options)
    assert reply.finish_reason == "length"
    return time.perf_counter() - started_at - reply.ttft


def test_cold_prefill_while_writing(benchmark, report, server_pair):
    def measure_round(server, round_index):
        # This request's checkpoints are written during the next one.
        ScriptedChat(server, 1500, seed=100 + round_index).ask_question()
        return ScriptedChat(server, 2000, seed=round_index, tools=None).ask_question(3000).ttft

    compare_servers(benchmark, report, server_pair, measure_round, rounds=9)


def test_decoding_while_writing(benchmark, report, server_pair, model):
    end_token_id = Tokenizer.from_file(str(model / "tokenizer.json")).token_to_id(script.END)
    endless_options = {"max_tokens": 600, "logit_bias": {str(end_token_id): -100}}

    def measure_round(server, round_index):
        return measure_decoding(
            server,
            ScriptedChat(server, 2000, seed=round_index).add_user_message(),
            **endless_options,
        )

    compare_servers(benchmark, report, server_pair, measure_round, rounds=9)


def test_a_follow_up_at_128_000_tokens(benchmark, report, server_pair):
    chats = {server: ScriptedChat(server, 51_200) for server in server_pair}
    for chat in chats.values():
        for _ in range(3):
            chat.ask_question(25_600)

    def measure_round(server, _):
        time.sleep(1)
        return chats[server].ask_question().ttft

    compare_servers(benchmark, report, server_pair, measure_round, rounds=5)


def test_back_to_back_tool_calls(benchmark, report, server_pair):
    """Real agents leave 14 to 48 ms between calls."""

    def measure_round(server, round_index):
        chat = ScriptedChat(server, 500, seed=round_index)
        chat.add_user_message()
        chat.call_tool(200)
        total = 0
        for _ in range(6):
            time.sleep(0.03)
            total += chat.call_tool(200).ttft
        time.sleep(4)  # or one server's idle work would slow the other's turn
        return total

    compare_servers(benchmark, report, server_pair, measure_round, rounds=9)


def test_waiting_for_idle_work(benchmark, report, model):
    """A small request that arrives in the middle of a long idle prefill."""
    with Server(build_patched_command(MLX_LM), model) as server:
        chat, waits = ScriptedChat(server, 500), []
        chat.add_user_message()
        for _ in range(8):
            chat.call_tool(3000)
        chat.request_reply()

        def send_small_request():
            time.sleep(0.9 + 0.037 * len(waits))
            waits.append(ScriptedChat(server, 12, tools=None).ask_question(12).ttft)
            ManualTimer.now += waits[-1]

        benchmark.pedantic(send_small_request, rounds=10)
        assert "prefilled ahead from" not in server.log.rpartition("uid=10 ")[2]
    report(longest_s=max(waits))
