"""Runs a real server on a loopback port, and sends it chat requests."""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, Self

import orjson

from qmlx_plugins.check import script
from qmlx_plugins.check.reply import Json, Reply
from qmlx_plugins.hosts.interface import Host
from qmlx_plugins.web import discovery

_CHAT_PATH = "/v1/chat/completions"
_STOP_TIMEOUT_SECONDS = 60


class ServerError(RuntimeError):
    """The server failed to start, rejected a request or truncated its reply."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ServerProcess:
    """A server process, started on entering the `with` block and killed on leaving it.

    `{model}`, `{port}` and `{home}` in `command` are filled in. `home` is the server's HOME and
    holds its log. Requests may come from any thread; `start` and `stop` from one.
    """

    process: subprocess.Popen[bytes]
    cwd: Path | None = None
    reply_type = Reply

    def __init__(
        self,
        host: Host,
        command: Sequence[str],
        model: str | Path,
        home: Path,
        *,
        env: Mapping[str, str] | None = None,
        timeout: float = 300,
    ) -> None:
        self.command = list(command)
        self.model = str(Path(model).absolute() if Path(model).exists() else model)
        self.timeout = timeout
        self.port = 0
        self.model_name = host.model_name.format(model=self.model)  # the `model` of a request
        self._env = {**host.offline_environment, **(env or {})}
        self._key_variable = host.key_variable
        self.home = home.absolute()
        self.home.mkdir(parents=True, exist_ok=True)
        self.log_file = self.home / "server.log"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGKILL)

    @property
    def log(self) -> str:
        """All output so far, across restarts."""
        return self.log_file.read_text(encoding="utf-8", errors="replace")

    def start(self) -> None:
        """Start on a new port, and return once a one-token request has been answered."""
        self.port = _find_free_port()
        argv = self._build_argv()
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                argv,
                env=_build_environment(self.home, self._key_variable) | self._env,
                cwd=self.cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop(signal.SIGKILL)
            raise

    def stop(self, stop_signal: signal.Signals = signal.SIGTERM) -> int:
        """Send `stop_signal` and return the exit status. Send SIGKILL after the stop timeout."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError, PermissionError):  # It exited just now.
                os.killpg(self.process.pid, stop_signal)
        try:
            return self.process.wait(_STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return self.stop(signal.SIGKILL)

    def restart(self, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        self.stop(stop_signal)
        self.start()

    def build_body(self, messages: Sequence[Json], *, final: bool = False, **extra: Any) -> Json:
        """Build a greedy request with one tool. `final` stops the reply before its tool call."""
        return {
            "model": self.model_name,
            "messages": list(messages),
            "tools": script.TOOLS,
            "temperature": 0,
            "max_tokens": 64,
            "stream": True,
            "stream_options": {"include_usage": True},
            "chat_template_kwargs": {"enable_thinking": True},
            **({"stop": [script.STOP]} if final else {}),
            **extra,
        }

    def stream_reply(self, body: Json) -> Reply:
        """Get a streamed reply, and the time to its first text."""
        *_, reply = self.iterate_reply(body)
        return reply

    def iterate_reply(self, body: Json) -> Generator[Reply, None, None]:
        """Yield the accumulated reply after each text chunk, and once more at the end."""
        reply, start = self.reply_type(body=body), time.perf_counter()
        with self._open_response(body, _CHAT_PATH) as response:
            for event in (line[6:] for line in response if line.startswith(b"data: {")):
                previous_text = reply.text
                reply.add(orjson.loads(event))
                if reply.text != previous_text:
                    reply.ttft = reply.ttft or time.perf_counter() - start
                    yield reply
        if not reply.prompt_tokens:
            raise self._create_error("the stream ended without token counts")
        reply.ttft = reply.ttft or time.perf_counter() - start
        yield reply

    def request_logprobs(self, body: Json, *, max_tokens: int = 6) -> Reply:
        """Get a whole reply, with top log-probabilities."""
        logprob_options = {
            "stream": False,
            "max_tokens": max_tokens,
            "logprobs": True,
            "top_logprobs": 5,
        }
        unstreamed_body = {name: value for name, value in body.items() if name != "stream_options"}
        reply = self.reply_type(body=unstreamed_body | logprob_options)
        reply.add(self.post_json(reply.body))
        return reply

    def get_status(self) -> Json | None:
        """Return the server's status report, or None if qmlx-plugins is not attached."""
        with suppress(discovery.ServerUnreachableError):
            return dict(discovery.Server("127.0.0.1", self.port).fetch_report("status"))
        return None

    def post_json(self, body: Json, path: str = _CHAT_PATH) -> Json:
        """Send any request that is not streamed, and return the response's JSON."""
        with self._open_response(body, path) as response:
            payload: Json = orjson.loads(response.read())
        return payload

    def send_request(self, body: Json, path: str = _CHAT_PATH) -> HTTPConnection:
        """Send a request without waiting for its reply. Close the connection to cancel it."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=self.timeout)
        connection.request("POST", path, orjson.dumps(body), {"Content-Type": "application/json"})
        return connection

    @contextmanager
    def _open_response(self, body: Json, path: str) -> Iterator[HTTPResponse]:
        try:
            with (
                closing(self.send_request(body, path)) as connection,
                connection.getresponse() as response,
            ):
                if response.status != 200:
                    detail = response.read(500).decode(errors="replace")
                    raise self._create_error(f"HTTP {response.status}: {detail}", response.status)
                yield response
        except (OSError, HTTPException) as error:
            raise self._create_error(f"the request failed: {error!r}") from error

    def _build_argv(self) -> list[str]:
        argv = self.command
        for key, value in {"model": self.model, "port": self.port, "home": self.home}.items():
            argv = [argument.replace(f"{{{key}}}", str(value)) for argument in argv]
        program = shutil.which(argv[0], path=self._env.get("PATH"))
        if program is None:
            raise ServerError(f"{argv[0]} is not installed, or not on PATH")
        return [program, *argv[1:]]

    def _build_ping_body(self) -> Json:
        """Build the readiness request, without tools so that it shares no checkpoint with tests."""
        return self.build_body([{"role": "user", "content": "ping"}], max_tokens=1, tools=None)

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + self.timeout
        while self.process.poll() is None:
            try:
                self.stream_reply(self._build_ping_body())
                return
            except ServerError as error:
                if error.status not in (None, 503) or time.monotonic() > deadline:
                    raise
            time.sleep(0.1)
        raise self._create_error(f"{self.command[0]} exited with status {self.process.returncode}")

    def _create_error(self, message: str, status: int | None = None) -> ServerError:
        log_tail = "\n".join(self.log.splitlines()[-20:])
        return ServerError(f"{message}\nThe server's log ends:\n{log_tail}", status)


def _find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def _build_environment(home: Path, key_variable: str) -> dict[str, str]:
    """Copy `os.environ`, hiding the user's config, caches and API key but not their models."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("XDG_", "QMLX_PLUGINS_"))
    }
    inherited.pop(key_variable, None)
    inherited.setdefault("HF_HOME", str(cache / "huggingface"))
    return inherited | {"HOME": str(home), "PYTHONUNBUFFERED": "1"}
