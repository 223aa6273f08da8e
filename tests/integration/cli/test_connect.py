"""`qmlx-plugins connect` against a real server. A script stands in for the agent.

tests/long/test_agents.py runs the real agents.
"""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from qmlx_plugins.check.tokenizer import CONTEXT_LENGTH
from qmlx_plugins.config import load_config
from tests.support.servers import Server, ServerError, build_patched_command

pytestmark = pytest.mark.every_host
API_KEY = "secret-key"
CONFIG = "# The user's comment\n[store]\n"
AGENT_SCRIPT = f"""#!{sys.executable}
import json, os, signal, sys, urllib.request

if "--version" in sys.argv:
    sys.exit(print("opencode v2.2.5"))
if "wait" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
    print(sys.argv[sys.argv.index("--extension") + 1], flush=True)
    signal.pause()
if "request" in sys.argv:
    provider = json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])["provider"]["qmlx"]
    ((model, settings),) = provider["models"].items()
    body = dict(model=model, max_tokens=1, messages=[dict(role="user", content="index")])
    headers = dict(Authorization="Bearer " + os.environ["QMLX_API_KEY"])
    headers["Content-Type"] = "application/json"
    url = provider["options"]["baseURL"] + "/chat/completions"
    reply = urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))
    print(json.dumps([reply.status, settings["limit"]["context"], sys.argv[1:]]))
    sys.exit(7)
"""


class KeyedServer(Server):
    def _wait_until_ready(self):
        """The driver sends no API key. Rapid-MLX listens only once it has loaded its model."""
        try:
            super()._wait_until_ready()
        except ServerError as error:
            if error.status != 401:
                raise


@pytest.fixture(scope="module")
def server(host_command, model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (config := home / "qmlx.toml").write_text(CONFIG)
    (home / "bin").mkdir()
    for program in ("opencode", "pi"):
        (home / "bin" / program).write_text(AGENT_SCRIPT)
        (home / "bin" / program).chmod(0o700)
    environment = {"RAPID_MLX_API_KEY": API_KEY}
    with KeyedServer(
        build_patched_command(host_command, config), model, home=home, env=environment
    ) as server:
        yield server


def start_connect(home, *arguments, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, **variables):
    return subprocess.Popen(
        [Path(sys.executable).with_name("qmlx-plugins"), "connect", *arguments],
        env={"HOME": str(home), "PATH": str(home / "bin"), "RAPID_MLX_API_KEY": API_KEY}
        | variables,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )


def run_connect(home, *arguments, **options):
    process = start_connect(home, *arguments, **options)
    stdout, stderr = process.communicate(timeout=120)
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def assert_one_line_error(result, expected):
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert expected in result.stderr


def test_agent_reaches_the_server_and_returns_its_exit_status(server):
    result = run_connect(server.home, "opencode", "--", "request", "--port", http_proxy=server.url)
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout) == [200, CONTEXT_LENGTH, ["request", "--port", "--standalone"]]
    assert f"{CONTEXT_LENGTH:,} tokens" in result.stderr
    assert (server.home / "qmlx.toml").read_text() == CONFIG


def test_sigterm_reaches_the_agent_and_temporary_files_are_removed(server):
    with start_connect(server.home, "pi", "wait") as process:
        file = Path(process.stdout.readline().strip())
        directory_mode = file.parent.stat().st_mode & 0o777
        process.send_signal(signal.SIGINT)  # a terminal would send it to the agent itself
        process.terminate()
    assert (directory_mode, process.returncode) == (0o700, 9)
    assert not file.parent.exists()


def test_print_needs_no_agent_and_hides_the_api_key(server):
    result = run_connect(server.home, "qwen-code", "--print", "--context-window", "50000")
    settings = json.loads(result.stdout.split("\n\n")[0].partition("\n")[2])
    (provider,) = settings["modelProviders"]["openai"]
    assert provider["baseUrl"] == f"{server.url}/v1"
    assert provider["generationConfig"]["contextWindowSize"] == 50_000
    assert API_KEY not in result.stdout + result.stderr


def test_append_only_is_offered_once_and_needs_a_yes(server):
    config = server.home / "qmlx.toml"

    def answer_in_terminal(answer):
        controller, terminal = pty.openpty()
        with os.fdopen(controller, "wb", buffering=0) as keyboard, os.fdopen(terminal, "rb"):
            keyboard.write(answer)
            assert run_connect(server.home, "pi", stdin=terminal, stderr=terminal).returncode == 0
        return load_config(config).stability.append_only

    assert "append_only" in run_connect(server.home, "pi").stderr
    assert not answer_in_terminal(b"\n")
    assert not answer_in_terminal(b"y\n")
    next(server.home.rglob("append-only-offered")).unlink()
    assert answer_in_terminal(b"y\n")
    assert config.read_text().startswith(CONFIG)
    config.write_text(CONFIG)


def test_missing_server_and_agent_name_the_next_command(server, tmp_path):
    assert_one_line_error(run_connect(tmp_path, "pi"), "Run `qmlx-plugins install`")
    assert_one_line_error(run_connect(server.home, "aider"), "uv tool install")


@pytest.mark.mlx_lm
def test_unpatched_server_names_the_next_command(cold_server, tmp_path):
    result = run_connect(tmp_path, "pi", "--port", str(cold_server.port))
    assert_one_line_error(result, "attached (HTTP 404). Run `qmlx-plugins install`")


@pytest.mark.mlx_lm
@pytest.mark.parametrize(
    ("agent", "path"), [("claude-code", "/v1/messages?beta=true"), ("codex", "/v1/responses")]
)
def test_missing_api_names_rapid_mlx(server, agent, path):
    assert_one_line_error(run_connect(server.home, agent), "rapid-mlx serve")
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", path, json.dumps({"input": os.urandom(4 << 20).hex()}))
        response = connection.getresponse()
        assert response.status == 404
        assert f"connect {agent}" in json.load(response)["error"]["message"]


@pytest.mark.mlx_lm
def test_refused_developer_role_has_a_hint(server):
    messages = [{"role": "developer", "content": "index"}, {"role": "user", "content": "value"}]
    with pytest.raises(ServerError, match="Send it as `system`"):
        server.complete_chat(messages)
