"""Each real agent on PATH completes a tool loop and a follow-up through `qmlx-plugins connect`.

Claude Code and Codex need QMLX_TEST_HOST=rapid-mlx. The model's arithmetic is skipped, so this
checks connections and token counts, not log-probabilities.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.agent_recording import build_client_model
from benchmarks.clients import CLIENTS, PROFILES
from qmlx_plugins.check import script

PACED_MODEL = Path(__file__).parents[2] / "benchmarks/simulation/paced_model"
FILE_TEXT = "marker_of_the_tool_result"
CONTEXT_WINDOW = 100_000
RECORDER = f"""
import json, pathlib
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_prepare_request(request):
    if not request.tools or any(message.get("tool_calls") for message in request.messages):
        request.stop.append({script.STOP!r})

@hookimpl
def qmlx_turn_ended(turn):
    results = [message for message in turn.request.messages if message["role"] == "tool"]
    row = dict(has_result={FILE_TEXT!r} in str(results), cached_tokens=turn.cached_tokens)
    with pathlib.Path(__file__).with_name("turns.jsonl").open("a") as file:
        print(json.dumps(row), file=file)
"""


def create_other_settings(url):
    """Return, by program, the user's own settings for another model, as `rapid-mlx` writes them."""
    provider = {"id": "other", "baseUrl": url, "envKey": "OTHER_KEY"}
    qwen = {"modelProviders": {"openai": [provider]}, "model": {"name": "other"}}
    claude = {"env": {"ANTHROPIC_BASE_URL": url, "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "50000"}}
    codex = (
        'model = "other"\nmodel_provider = "other"\nanalytics.enabled = false\n'
        f'[model_providers.other]\nname = "other"\nbase_url = "{url}"\n'
    )
    opencode = {
        "model": "other/other",
        "provider": {"other": {"options": {"baseURL": url}, "models": {"other": {}}}},
    }
    return {
        "claude": (".claude/settings.json", claude),
        "codex": (".codex/config.toml", codex),
        "opencode": (".config/opencode/opencode.json", opencode),
        "qwen": (".qwen/settings.json", qwen | {"privacy": {"usageStatisticsEnabled": False}}),
    }


@pytest.mark.parametrize("program", CLIENTS)
def test_agent_completes_a_tool_loop(program, host, start_server, tmp_path):
    if not shutil.which(program) or CLIENTS[program].host not in (host, "mlx-lm"):
        pytest.skip(f"needs {program} on PATH, and {CLIENTS[program].host}")

    class ConnectedClient(CLIENTS[program]):
        def create_command(self, arguments):
            command = [str(Path(sys.executable).with_name("qmlx-plugins")), "connect"]
            options = [PROFILES[program].name, "--context-window", str(CONTEXT_WINDOW)]
            return [*command, *options, "--", *arguments], {}

    project = tmp_path / "project"
    (project / "src").mkdir(parents=True)
    (project / "src/app.py").write_text(FILE_TEXT)
    subprocess.run(["git", "init", "--quiet", project], check=True)
    (tmp_path / "recorder.py").write_text(RECORDER)
    environment = {
        "PYTHONPATH": str(PACED_MODEL),
        "PACED_MODEL_TOKENS_PER_SECOND": "inf",
        "PACED_MODEL_LOG": os.devnull,
    }
    model = build_client_model(ConnectedClient, tmp_path / "Qwen3.5-small", project)
    server = start_server(model=model, config='hooks.paths = ["recorder.py"]', env=environment)
    environment = {"PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
    client = ConnectedClient(server.home, project, server.url, environment)
    if other_settings := create_other_settings(f"{server.url}/unused").get(program):
        client.write_file(*other_settings)

    assert script.ANSWER in client.start_conversation("Review src/app.py.")
    client.mode_arguments = {"claude": ("--output-format", "json")}.get(
        program, client.plan_arguments
    )
    output = client.send_message("What else?")
    assert script.ANSWER in output
    if program == "claude":
        (usage,) = json.loads(output)["modelUsage"].values()
        assert usage["contextWindow"] == CONTEXT_WINDOW
    if program != "aider":  # it has no tools
        turns = map(json.loads, (tmp_path / "turns.jsonl").read_text().splitlines())
        assert any(turn["has_result"] and turn["cached_tokens"] for turn in turns)
