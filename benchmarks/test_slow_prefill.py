"""Real agents, with their default timeouts, wait for a prefill that is longer than those.

    QMLX_TEST_HOST=rapid-mlx pytest -s benchmarks/test_slow_prefill.py    # the vision lane
    pytest -s benchmarks/test_slow_prefill.py                             # mlx-lm

The agents on PATH run at once, so one request is prefilling and the others are queued. The delay is
a sleep. Each agent then takes a second turn with edited rules, which `append_only` must continue.
"""

import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.clients import CLIENTS
from benchmarks.models import use_real_vocabulary
from qmlx_plugins.check import script
from qmlx_plugins.hosts.registry import HOSTS
from tests.support import model_factory
from tests.support.helpers import wait_until
from tests.support.servers import Server, build_patched_command

DELAY_SECONDS = 330  # the longest default timeout is 300 s
DROP_IN = f"""
import json, pathlib, time
import mlx.nn
from qmlx_plugins import hookimpl

directory = pathlib.Path(__file__).parent

def embed(self, ids, original=mlx.nn.Embedding.__call__):
    while ids.size > 1 and (directory / "hold").exists():
        time.sleep(0.1)
    return original(self, ids)

mlx.nn.Embedding.__call__ = embed

@hookimpl
def qmlx_prepare_request(request):
    request.stop.append({script.STOP!r})

@hookimpl
def qmlx_turn_ended(turn):
    request = turn.request
    row = dict(client=request.client, outcome=turn.outcome, seconds=time.time() - turn.started_at)
    row |= dict(identity=list(request.identity), has_note=request.sent_messages is not None)
    row |= dict(prompt_tokens=turn.prompt_tokens, cached_tokens=turn.cached_tokens)
    with (directory / "turns.jsonl").open("a") as file:
        print(json.dumps(row), file=file)
"""


def create_client(name, directory, url):
    (project := directory / "project").mkdir(parents=True)
    subprocess.run(["git", "init", "--quiet", project], check=True)
    (project / CLIENTS[name].rules_file).write_text("# Rules\nUse spaces.\n")
    environment = {"PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
    return CLIENTS[name](directory / "home", project, url, environment)


def test_agents_outlast_a_slow_prefill(tmp_path):
    host = HOSTS[os.environ.get("QMLX_TEST_HOST", "mlx-lm")]
    names = [n for n, c in CLIENTS.items() if shutil.which(n) and c.host in (host.name, "mlx-lm")]
    assert names, "no agent is on PATH"
    (tmp_path / "hold.py").write_text(DROP_IN)
    config = tmp_path / "qmlx.toml"
    hooks = '[hooks]\npaths = ["hold.py"]\ndisabled = ["prefill_ahead"]'
    config.write_text(f"{hooks}\n[stability]\nappend_only = true")
    with use_real_vocabulary():
        model = model_factory.build_quick_model(
            tmp_path / "Qwen3.5-small", vision=host.name == "rapid-mlx"
        )
    command = list(host.serve_command)
    if host.name != "mlx-lm":
        command += ["--served-model-name", "default_model"]
    question = "Review the parser. " + "It must handle empty lines. " * 40
    with (
        Server(build_patched_command(command, config), model, timeout=900) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        clients = [create_client(name, tmp_path / name, server.url) for name in names]
        (tmp_path / "hold").touch()
        try:
            answers = []
            for client in clients:
                running_count = server.get_status()["running"]
                answers.append(pool.submit(client.start_conversation, question))
                wait_until(lambda n=running_count: server.get_status()["running"] > n, 120)
            time.sleep(DELAY_SECONDS)
        finally:
            (tmp_path / "hold").unlink()
        outputs = [answer.result() for answer in answers]
        for client in clients:
            (client.project / client.rules_file).write_text("# Rules\nUse tabs.\n")
            outputs.append(client.send_message("What else?"))
    turns = list(map(json.loads, (tmp_path / "turns.jsonl").read_text().splitlines()))
    print("", *turns, sep="\n")
    assert all(script.ANSWER in output for output in outputs)
    slow_turns = [t for t in turns if t["seconds"] > DELAY_SECONDS and t["outcome"] == "finished"]
    assert len({turn["client"] for turn in slow_turns}) == len(clients)
