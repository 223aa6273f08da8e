"""The 122B shape: saving, restoring, memory and bytes written. Needs 20 GB of memory, and Linux."""

import time
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache

from benchmarks import cache_shape_model
from benchmarks.conftest import ManualTimer
from qmlx_plugins.engine.outcome import RunOutcome
from tests.support.harness import EngineHarness, generate_tokens
from tests.support.helpers import ScriptedChat
from tests.support.servers import MLX_LM, Server, build_patched_command

CONTEXT_TOKENS = 131_072
TURN_TOKENS = 433
STORE_LIMITS = 'memory_limit = "8GB"\ndisk_limit = "30GB"'
SERVE_COMMAND = [*MLX_LM, "--trust-remote-code", "--prefill-step-size", "32768"]
TOKENS = generate_tokens(0, CONTEXT_TOKENS + 40 * TURN_TOKENS)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return cache_shape_model.build_model(tmp_path_factory.mktemp("shape"))


@pytest.fixture
def filled_harness(tmp_path):
    """A harness that holds one conversation, in memory and on disk."""
    harness = EngineHarness(cache_shape_model.load_in_process(), tmp_path, STORE_LIMITS)
    harness.run_prompt(TOKENS[:CONTEXT_TOKENS], continued=True)
    yield harness
    harness.store.memory.trees.clear()
    harness.disk.delete_files(list(harness.disk.index.files.values()))
    mx.clear_cache()


@pytest.fixture
def host_file(tmp_path):
    """The same conversation in the host's own cache layers, and a file name for it."""
    _, model = cache_shape_model.load_in_process()
    cache_holder = [model.create_caches()]
    model.prefill_chunk(cache_holder[0], TOKENS[:CONTEXT_TOKENS])
    yield cache_holder, str(tmp_path / "cache.safetensors")
    (tmp_path / "cache.safetensors").unlink()
    cache_holder.clear()
    mx.clear_cache()


@pytest.mark.benchmark(group="generation thread held for saving")
def test_save_prompt_cache(benchmark, host_file):
    cache_holder, path = host_file
    benchmark.pedantic(lambda: save_prompt_cache(path, cache_holder[0]), rounds=3)


@pytest.mark.benchmark(group="generation thread held for saving", timer=ManualTimer.get_seconds)
def test_save(benchmark, filled_harness):
    lengths = iter(range(CONTEXT_TOKENS + TURN_TOKENS, len(TOKENS), TURN_TOKENS))

    def run_turn():
        run, caches = filled_harness.begin_run(TOKENS[: next(lengths)], continued=True)
        filled_harness.model.prefill_chunk(caches, run.tokens[run.cached_tokens : -1])
        started_at = time.perf_counter()
        run.record_chunk(len(run.tokens) - 1)
        run.finish(RunOutcome.COMPLETED)
        del caches
        filled_harness.engine.run_idle_work(lambda: True)
        ManualTimer.now += time.perf_counter() - started_at
        filled_harness.store.writer.wait_for_batch()

    initial_bytes = filled_harness.disk.written_bytes
    benchmark.pedantic(run_turn, rounds=12)
    assert filled_harness.disk.written_bytes > initial_bytes


@pytest.mark.benchmark(group="restore from disk")
def test_load_prompt_cache(benchmark, host_file):
    cache_holder, path = host_file
    save_prompt_cache(path, cache_holder.pop())

    def load_cache():
        mx.eval([layer.state for layer in load_prompt_cache(path)])

    benchmark.pedantic(load_cache, setup=mx.clear_cache, rounds=5)


@pytest.mark.benchmark(group="restore from disk")
def test_restore(benchmark, filled_harness):
    def drop_memory_tier():
        filled_harness.store.memory.trees.clear()
        filled_harness.simulate_crash()
        mx.clear_cache()

    def restore_from_disk():
        run, _ = filled_harness.begin_run(TOKENS[:CONTEXT_TOKENS])
        assert (run.cached_tokens, run.turn.tier) == (CONTEXT_TOKENS - 1, "disk")
        run.finish(RunOutcome.INTERRUPTED)

    benchmark.pedantic(restore_from_disk, setup=drop_memory_tier, rounds=5)


def create_server(name, model_directory, tmp_path):
    (tmp_path / "qmlx.toml").write_text(f"[store]\n{STORE_LIMITS}")
    command = (
        build_patched_command(SERVE_COMMAND, tmp_path / "qmlx.toml")
        if name == "ours"
        else SERVE_COMMAND
    )
    return Server(command, model_directory, env={"QMLX_BENCH_MEMORY": str(tmp_path / "memory")})


# Stock holds one more copy each turn, so it stops before it fills the machine.
@pytest.mark.parametrize(("name", "turns"), [("stock", 1), ("ours", 20)])
@pytest.mark.benchmark(group="a turn at 131,072 tokens", timer=ManualTimer.get_seconds)
def test_memory(benchmark, report, model_directory, tmp_path, name, turns):
    memory_file, idle_copies, peak_copies = tmp_path / "memory", [], []
    with create_server(name, model_directory, tmp_path) as server:
        chat = ScriptedChat(server, system=2000)
        chat.ask_question(CONTEXT_TOKENS - 2000)

        def run_turn():
            memory_file.unlink()
            if len(idle_copies) % 4 == 0:  # a question, three tool calls and an answer
                chat.add_user_message(TURN_TOKENS)
            reply = (
                chat.request_reply() if len(idle_copies) % 4 == 3 else chat.call_tool(TURN_TOKENS)
            )
            ManualTimer.now += reply.ttft
            time.sleep(8)
            copy_bytes = (
                reply.prompt_tokens * cache_shape_model.TOKEN_BYTES + cache_shape_model.STATE_BYTES
            )
            active_bytes, peak_bytes = map(int, memory_file.read_text().split())
            idle_copies.append(active_bytes / copy_bytes)
            peak_copies.append(peak_bytes / copy_bytes)

        time.sleep(10)
        benchmark.pedantic(run_turn, rounds=turns)
    report(idle_copies=max(idle_copies), peak_copies=max(peak_copies))


def measure_written_bytes(server):
    """Return the total bytes that the process has passed to write calls, once it is stable."""
    totals = [-1e9, 0]
    while totals[-1] - totals[-2] > 10_000:
        time.sleep(3)
        counts = Path(f"/proc/{server.process.pid}/io").read_text()
        totals.append(int(counts.split("wchar: ")[1].split()[0]))
    return totals[-1]


@pytest.mark.benchmark(group="60 quick turns")
def test_bytes_written(benchmark, report, model_directory, tmp_path):
    with create_server("ours", model_directory, tmp_path) as server:
        chat, lengths = ScriptedChat(server, system=2000), []

        chat.add_user_message(29_000)
        first_tokens = chat.call_tool(TURN_TOKENS).prompt_tokens
        initial_bytes = measure_written_bytes(server)
        benchmark.pedantic(
            lambda: lengths.append(chat.call_tool(TURN_TOKENS - 25).prompt_tokens), rounds=60
        )
        final_bytes = measure_written_bytes(server)
    full_save_bytes = sum(
        length * cache_shape_model.TOKEN_BYTES + cache_shape_model.STATE_BYTES for length in lengths
    )
    report(
        first_tokens=first_tokens,
        last_tokens=lengths[-1],
        written_gb=(final_bytes - initial_bytes) / 1e9,
        whole_saves_gb=full_save_bytes / 1e9,
        new_kv_gb=(lengths[-1] - first_tokens) * cache_shape_model.TOKEN_BYTES / 1e9,
    )
