"""Records a real agent's requests through a proxy, and replays them to other servers."""

import os
import shutil
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from random import Random
from typing import NamedTuple
from unittest import mock

import psutil
import pytest

from benchmarks.clients import CLIENTS
from benchmarks.models import use_real_vocabulary
from qmlx_plugins.chat.response_reader import ResponseReader
from qmlx_plugins.check import script
from qmlx_plugins.check.model import write_model
from qmlx_plugins.hosts.registry import HOSTS
from tests.support.model_factory import create_qwen3_5_config
from tests.support.servers import Server, build_patched_command

FILE_TOKENS = 600
IDLE_SECONDS = 3  # longer than the delay before any prediction
IDLE_CPU_PERCENT = 15
RESTART = "restart"  # the prefix of a step's name that restarts the server first
# The scripted model would call its tool forever.
END_LOOP_DROP_IN = f"""
import pathlib
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_prepare_request(request):
    calls = sum(bool(message.get("tool_calls")) for message in request.messages)
    if calls >= 2 or not request.tools or pathlib.Path(__file__).with_name("over").exists():
        request.stop.append({script.STOP!r})
"""


class RecordedRequest(NamedTuple):
    step: str
    path: str
    headers: dict[str, str]
    body: bytes
    delay_seconds: float  # since the previous response, or the start of the step


def forward_request(server, request):
    """Return the response's status, content type and body, and a reader with its token counts."""
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=server.timeout)) as connection:
        connection.request("POST", request.path, request.body, request.headers)
        response = connection.getresponse()
        content_type = response.getheader("Content-Type", "")
        body = response.read()
    reader = ResponseReader()
    reader.is_streamed = content_type.startswith("text/event-stream")
    reader.feed_bytes(body, last=True)
    return response.status, content_type, body, reader


@contextmanager
def start_recording_proxy(server, log):
    """Start a proxy for `server` that appends to `log`. Set its `step` and `idle_since`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            headers = {k: v for k, v in self.headers.items() if k.lower() != "accept-encoding"}
            if "/chat/" in self.path and b'"stream_options"' not in body:
                body = body.rstrip()[:-1] + b', "stream_options": {"include_usage": true}}'
            request = RecordedRequest(
                proxy.step, self.path, headers, body, time.monotonic() - proxy.idle_since
            )
            request.headers.pop(next(k for k in headers if k.lower() == "content-length"))
            status, content_type, body, reader = forward_request(server, request)
            if reader.prompt_tokens and "count_tokens" not in self.path:
                log.append((request, reader))
            self.send_response_only(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)
            proxy.idle_since = time.monotonic()

    proxy = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    with proxy:
        yield proxy
        proxy.shutdown()


def build_client_model(client_class, directory, project):
    """Build a two-layer model, enough to count tokens, that calls a tool of `client_class`."""
    names = client_class.argument[0], *client_class.argument_aliases
    value = client_class.argument[1].format(project=project)
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name in names)
    call = f"\n<function={client_class.tool}>\n{parameters}</function>\n"
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2}
    text_config = (
        create_qwen3_5_config() | layers | {"layer_types": ["linear_attention", "full_attention"]}
    )
    config = {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForCausalLM"],
        "text_config": text_config,
    }
    reply = script.REPLY.replace(script.CALL, call)
    with mock.patch.multiple(script, CALL=call, REPLY=reply), use_real_vocabulary():
        return write_model(directory, config)


class AgentRecording:
    """One agent in a new project, with the model and the servers that it is measured on."""

    def __init__(self, name, directory):
        self.client_class = CLIENTS[name]
        self.host = HOSTS[os.environ.get("QMLX_TEST_HOST", "mlx-lm")]
        is_supported = self.client_class.host in ("mlx-lm", self.host.name)
        if not (is_supported and shutil.which(name)):
            pytest.skip(f"it needs {name} and {self.client_class.host}")
        self.directory, self.project = directory, directory / "project"
        (self.project / "src").mkdir(parents=True)
        (self.project / "src/app.py").write_text(script.generate_filler(Random(1), FILE_TOKENS))
        rules_file = self.project / self.client_class.rules_file
        rules_file.write_text("# Rules\nUse spaces.\nRun the tests first.\n")
        subprocess.run(["git", "init", "--quiet", self.project], check=True)
        (directory / "end_the_loop.py").write_text(END_LOOP_DROP_IN)
        self.model = build_client_model(
            self.client_class, directory / "Qwen3.5-small", self.project
        )
        self.requests, self.replies = [], []

    def create_server(self, label, config=None):
        """Return a patched server with the TOML text `config`, or a stock one if that is None."""
        command = self.host.serve_command
        if config is not None:
            config_file = self.directory / f"{label}.toml"
            config_file.write_text(f'hooks.paths = ["end_the_loop.py"]\n{config}')
            command = build_patched_command(command, config_file)
        return Server(command, self.model, home=self.directory / label, timeout=900)

    def record_steps(self, server, run_steps):
        """Run the generator `run_steps(client)`, which yields each step's name before the step."""
        log = []
        with server, start_recording_proxy(server, log) as proxy:
            env = {"PATH": os.environ["PATH"], "TZ": "Etc/GMT+12", "DO_NOT_TRACK": "1"}
            url = f"http://127.0.0.1:{proxy.server_port}"
            client = self.client_class(self.directory / "home", self.project, url, env)
            client.host = self.host.name
            for proxy.step in run_steps(client):
                self._prepare_step(server, proxy.step)
                proxy.idle_since = time.monotonic()
        self.requests, self.replies = zip(*log, strict=True)
        bodies = (request.body for request in self.requests)
        (self.directory / "requests.jsonl").write_bytes(b"\n".join(bodies))

    def replay_requests(self, server, requests):
        replies = []
        with server:
            for step, step_requests in groupby(requests, key=lambda request: request.step):
                self._prepare_step(server, step)
                for index, request in enumerate(step_requests):
                    time.sleep(request.delay_seconds if index else 0)
                    replies.append(forward_request(server, request)[-1])
        assert all(reply.prompt_tokens for reply in replies)
        return replies

    def _prepare_step(self, server, step):
        """Pause until the idle work is done. Allow tool calls only in a step that is a loop."""
        while psutil.Process(server.process.pid).cpu_percent(IDLE_SECONDS) > IDLE_CPU_PERCENT:
            pass
        if step.startswith(RESTART):
            server.restart()
        flag = self.directory / "over"
        flag.touch()
        if "tool loop" in step:
            flag.unlink()
