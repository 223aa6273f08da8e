"""Tests `qmlx-plugins check`, its small models, and ServerProcess."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import psutil
import pytest
from mlx_lm import generate, load

from qmlx_plugins.check import script
from qmlx_plugins.check.comparison import compare_servers
from qmlx_plugins.check.logprob_drift import TOLERANCE, measure_drift
from qmlx_plugins.check.servers import ServerFactory
from qmlx_plugins.check.split_plan import RecordedRun, compute_split_positions
from qmlx_plugins.install.environment import find_program
from tests.support import model_factory
from tests.support.model_factory import build_model
from tests.support.servers import MLX_LM, Reply, Server, ServerError

PLUGINS_PROGRAM, STOCK_PROGRAM = (
    str(Path(sys.executable).with_name(name)) for name in ("qmlx-plugins", MLX_LM[0])
)
CHECK_COMMAND = [PLUGINS_PROGRAM, "check", "--tokens", "400", "--host", STOCK_PROGRAM]
HELLO = [{"role": "user", "content": "Hello."}]
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}Sure"
CORRUPTING_DROP_IN = """
from qmlx_plugins.store.store import Store

def acquire_corrupted_lease(*args, original=Store.acquire_lease, **kwargs):
    lease, caches = original(*args, **kwargs)
    caches[0][1] = caches[0][1] * 0.9
    return lease, caches

Store.acquire_lease = acquire_corrupted_lease
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(MLX_LM, build_model(tmp_path_factory.mktemp("model"))) as server:
        yield server


def run_check(*arguments):
    return subprocess.run([*CHECK_COMMAND, *map(str, arguments)], capture_output=True, text=True)


def test_check_passes_offline_on_its_own_model(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = run_check()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "patched: restarting" in result.stderr
    (row,) = (line for line in result.stdout.splitlines() if line.startswith("after a restart"))
    prompt_tokens, stock_prefilled, patched_prefilled = (
        int(cell.replace(",", "")) for cell in row.split()[3:6]
    )
    assert stock_prefilled == prompt_tokens
    assert patched_prefilled < 64


@pytest.mark.long
def test_bfloat16_agrees_exactly_on_a_model_without_tools_or_reasoning(tmp_path):
    directory = model_factory.build_family_model(
        "falcon_h1", tmp_path, "bfloat16", template=PLAIN_TEMPLATE
    )
    result = run_check("--model", directory, "--", "--prefill-step-size", "100")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line.split()[-1] for line in result.stdout.splitlines() if " s " in line] == ["0"] * 4
    assert "the first prompt and a notice" in result.stdout


@pytest.mark.long
def test_slight_corruption_of_16_bit_state_fails(tmp_path):
    class CorruptingFactory(ServerFactory):
        def create_patched_server(self, *reference):
            server = super().create_patched_server(*reference)
            if not reference:
                config = tmp_path / "patched.toml"
                config.write_text(config.read_text().replace(".py'", ".py', 'damage.py'"))
            return server

    (tmp_path / "damage.py").write_text(CORRUPTING_DROP_IN)
    model = str(model_factory.build_quick_model(tmp_path / "model", dtype="bfloat16"))
    comparison = compare_servers(
        CorruptingFactory(find_program(STOCK_PROGRAM), model, [], tmp_path, print), 400, print
    )
    assert "after a restart: the answer is not an uncached run's" in comparison.list_failures()[-1]
    assert max(row.drift for row in comparison.rows) < 0.5


@pytest.mark.long
def test_unpatched_server_with_other_weights_fails_every_check(model, tmp_path):
    class UnpatchedFactory(ServerFactory):
        def create_patched_server(self):
            return Server(
                MLX_LM,
                model_factory.build_quick_model(tmp_path / "other", seed=1),
                home=tmp_path / "home",
            )

    servers = UnpatchedFactory(find_program(STOCK_PROGRAM), str(model), [], tmp_path, print)
    servers.stock_is_reference = True
    failures = "\n".join(compare_servers(servers, 400, print).list_failures())
    assert "did not attach" in failures
    assert "after a restart: cold" in failures
    assert "tool result: cold" not in failures
    assert failures.count("not the stock server's") == 4


def test_split_positions_include_the_runs_that_a_prompt_resumed_from():
    first = RecordedRun(
        [1, 2, 3, 4, 5], [6, 7], cached_tokens=0, chunk_ends=[2, 4], checkpoint_positions=[2, 7]
    )
    other = RecordedRun(
        [1, 2, 9, 9, 9, 9, 9, 9], [], cached_tokens=2, chunk_ends=[7], checkpoint_positions=[7]
    )
    warm = RecordedRun(
        [1, 2, 3, 4, 5, 6, 7, 8, 8, 8],
        [1],
        cached_tokens=7,
        chunk_ends=[9],
        checkpoint_positions=[],
    )
    assert compute_split_positions(warm, [first, other], 9) == [2, 4, 5, 6, 7, 9]


def test_reserved_flag_is_rejected():
    result = run_check("--", "--port=8080")
    assert (result.returncode, "leave out --port" in result.stderr) == (2, True)


def test_directory_without_a_model_is_rejected(tmp_path):
    result = run_check("--model", tmp_path)
    assert result.returncode == 2
    assert "config.json" in result.stderr


def test_terminating_the_check_stops_its_server():
    with subprocess.Popen(CHECK_COMMAND, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "stock: first turn" in line)
        children = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(30) != 0
    assert children
    assert not any(child.is_running() for child in children)


def build_reply(*steps):
    return Reply(top_logprobs=[{token: math.log(p) for token, p in step.items()} for step in steps])


@pytest.mark.parametrize(
    "step", [{"a": 0.05, "b": 0.9}, {"c": 0.9, "d": 0.05}, {"a": 0.9, "b": 0.049}]
)
def test_any_logprob_change_exceeds_the_tolerance(step):
    first = {"x": 0.9, "y": 0.05}
    original, other = build_reply(first, {"a": 0.9, "b": 0.05}), build_reply(first, step)
    assert measure_drift(original, other) == measure_drift(other, original) > TOLERANCE


def test_replies_without_log_probabilities_do_not_count_as_agreeing():
    with pytest.raises(ValueError, match="no log-probabilities"):
        measure_drift(Reply(), Reply())


def test_one_early_word_changes_the_small_models_log_probabilities(server):
    text = script.generate_filler(Random(0), 400)
    original, same, other = (
        server.complete_chat([{"role": "user", "content": f"{word} {text}"}])
        for word in ("index", "index", "value")
    )
    assert original.text == other.text
    assert same.cached_tokens > 0
    assert measure_drift(original, same) < TOLERANCE < measure_drift(original, other)
    assert original.measure_drift(same) < TOLERANCE < original.measure_drift(other)


def test_server_process_supports_concurrent_requests_and_disconnects(server):
    with ThreadPoolExecutor() as pool:
        replies = list(
            pool.map(
                lambda chunk_count: server.stream_chat(HELLO, disconnect_after=chunk_count),
                (1, 2, 3, 0),
            )
        )
    assert [len(reply.reasoning.split()) for reply in replies[:3]] == [1, 2, 3]
    assert replies[3].calls[0]["function"]["name"] == "read_file"


def test_rejected_request_names_the_cause(server):
    with pytest.raises(ServerError, match="cannot have the role narrator"):
        server.stream_chat([{"role": "narrator", "content": "Once."}])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-server"], "no-such-server is not installed"),
        (
            [sys.executable, "-c", "raise SystemExit('out of memory')"],
            "(?s)status 1.*out of memory",
        ),
    ],
)
def test_startup_failure_names_the_cause(model, command, message):
    with pytest.raises(ServerError, match=message), Server(command, model):
        pass


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", model_factory.FAMILIES)
def test_every_family_generates_the_scripted_reply(family, dtype, tmp_path):
    model, tokenizer = load(str(model_factory.build_family_model(family, tmp_path, dtype)))
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)
    assert "\n" + generate(model, tokenizer, prompt) + script.END == script.REPLY


def test_building_is_repeatable(tmp_path):
    model, rebuilt = build_model(tmp_path / "model"), build_model(tmp_path / "again")
    assert all(path.read_bytes() == (rebuilt / path.name).read_bytes() for path in model.iterdir())


@pytest.mark.parametrize("option", [{"layers": 3}, {"dtype": "int8"}])
def test_a_bad_model_option_is_named(option, tmp_path):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        build_model(tmp_path, **option)
