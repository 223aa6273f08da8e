"""Run every scenario on each server, stock and patched, and print them side by side.

    pytest benchmarks/test_replay.py [-k restart]

Each server has its default flags. The hard turns run with `append_only` on.

| Variable           | Default | Sets                                                       |
|--------------------|---------|------------------------------------------------------------|
| QMLX_BENCH_SHAPE   | heavy   | The model's shape; `tiny` has a far lighter state          |
| QMLX_BENCH_SIZE    | 2000    | Tokens in the system prompt; other long texts scale too    |
| QMLX_BENCH_ROUNDS  | 3       | Runs of each scenario, each on a new server and store      |
| QMLX_BENCH_PAUSE   | 5       | The user's delay between turns, seconds                    |
| QMLX_BENCH_RESULTS | none    | A file to append results to, for `benchmarks.results`      |
| QMLX_MLX_LM_PYTHON | this    | The Python of an environment with mlx-lm and qmlx-plugins  |
| QMLX_RAPID_PYTHON  | setup's | The same with Rapid-MLX; see `scripts/setup rapid-mlx`     |
| QMLX_FORK_PYTHON   | none    | The Python of an environment with qMLX (qmlx-serve)        |
| QMLX_VLM_PYTHON    | none    | The same with mlx-vlm                                      |

The servers that need a vision tower run only where this environment has mlx-vlm to build it.
"""

import functools
import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.conftest import ManualTimer
from benchmarks.hard_turns import HARD_TURNS
from benchmarks.models import use_real_vocabulary
from benchmarks.results import PATCHED_SUFFIX, format_tables
from benchmarks.scenarios import SCENARIOS, ScenarioChat
from benchmarks.servers import PEERS
from qmlx_plugins.check import script
from tests.support.model_factory import build_model
from tests.support.servers import Server, build_patched_command


def read_integer_setting(name: str, default: int, minimum: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal() or int(text) < minimum:
        raise pytest.UsageError(f"{name} must be a whole number from {minimum} up, not {text!r}")
    return int(text)


SIZE = read_integer_setting("QMLX_BENCH_SIZE", 2000, minimum=24)
ROUNDS = read_integer_setting("QMLX_BENCH_ROUNDS", 3, minimum=1)
PAUSE = read_integer_setting("QMLX_BENCH_PAUSE", 5, minimum=0)
SERVERS = {
    name: peer
    for name, peer in PEERS.items()
    if peer.python and (not peer.has_vision_tower or find_spec("mlx_vlm"))
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Builds the model, with or without a vision tower. Peers recognize Qwen3.5 by its path."""

    @functools.cache
    def build_cached_model(has_tower):
        directory = tmp_path_factory.mktemp("Qwen3.5-small")
        shape = os.environ.get("QMLX_BENCH_SHAPE")
        with use_real_vocabulary():
            return build_model(directory, shape=shape or "heavy", vision=has_tower)

    return build_cached_model


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    file = Path(os.environ.get("QMLX_BENCH_RESULTS") or tmp_path_factory.mktemp("plays") / "plays")
    with file.open("a", buffering=1) as results_stream:
        yield results_stream
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print(*format_tables(file), sep="\n")


@pytest.mark.benchmark(timer=ManualTimer.get_seconds)
@pytest.mark.parametrize("name", SERVERS)
@pytest.mark.parametrize("scenario", SCENARIOS | HARD_TURNS)
def test_replay(benchmark, model, results, tmp_path, scenario, name):
    peer, config, seeds = SERVERS[name], tmp_path / "qmlx.toml", iter(range(ROUNDS))
    config.write_text(f"stability.append_only = {json.dumps(scenario in HARD_TURNS)}")
    command = (
        build_patched_command(peer.command, config)
        if name.endswith(PATCHED_SUFFIX)
        else peer.command
    )
    directory = model(peer.has_vision_tower)

    def run_scenario():
        server = Server(command, directory, python=peer.python, env=peer.env)
        server.model_name = str(directory) if name == "mlx-vlm" else server.model_name
        with server:
            probe = (SCENARIOS | HARD_TURNS)[scenario](
                ScenarioChat(server, SIZE, PAUSE, next(seeds))
            )
        assert script.ANSWER in probe.content
        figures = {
            "ttft": probe.ttft,
            "prompt": probe.prompt_tokens,
            "prefilled": probe.prefilled_tokens,
        }
        print(json.dumps({"scenario": scenario, "server": name} | figures), file=results)
        ManualTimer.now += probe.ttft

    benchmark.group = scenario
    benchmark.pedantic(run_scenario, rounds=ROUNDS)
