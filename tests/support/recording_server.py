"""A server that records its turns and forward passes, with injectable delays and failures.

PYTEST_DONT_REWRITE: tests import this module as well as naming it as a plugin.
"""

import json
import urllib.request
from contextlib import closing, contextmanager

import pytest

from tests.support.helpers import wait_until
from tests.support.servers import Server, build_patched_command

CHUNK_TOKENS = 64
HOOK_TIMEOUT_SECONDS = 60  # a busy machine can exceed the default
HOOKS = ("hybrid_cache", "interrupt")

# Each forward pass is delayed, so that a test can act mid-prefill. Files next to the drop-in inject
# failures.
RECORDER_DROP_IN = """
import json, pathlib, threading, time
from mlx_lm.models import qwen3_5
from qmlx_plugins import hookimpl
from qmlx_plugins.engine import run
from qmlx_plugins.hosts.common import signals

here = pathlib.Path(__file__).parent
run.PROGRESS_SECONDS = 0.5
forward = vars(qwen3_5).setdefault("unrecorded", qwen3_5.Model.__call__)

def delayed_forward(self, inputs, *args, **kwargs):
    if (here / "fail").exists():
        (here / "fail").unlink()
        raise RuntimeError("the model failed")
    if (here / "stick").exists():
        signals.STOP_TIMEOUT_SECONDS = float((here / "stick").read_text())
        (here / "stick").unlink()
        threading.Event().wait()
    with (here / "passes").open("a") as out:
        print(inputs.shape[1], file=out)
    if not (here / "fast").exists():
        time.sleep(0.08 if inputs.shape[1] > 1 else 0.02)
    return forward(self, inputs, *args, **kwargs)

qwen3_5.Model.__call__ = delayed_forward

@hookimpl
def qmlx_turn_ended(turn):
    with (here / "turns").open("a") as out:
        print(json.dumps([turn.outcome, turn.reply_reasoning, turn.reply_text]), file=out)
    if (here / "block").exists():
        threading.Event().wait()
"""


def get_status(server):
    with urllib.request.urlopen(f"{server.url}/qmlx/status") as response:
        return json.load(response)


class RecordingServer:
    def __init__(self, command, model, directory):
        self.directory, self._config = directory, directory / "qmlx.toml"
        (directory / "recorder.py").write_text(RECORDER_DROP_IN)
        self.write_config()
        command = build_patched_command(
            [*command, "--prefill-step-size", str(CHUNK_TOKENS)], self._config
        )
        self.server = Server(command, model, home=directory / "home")

    def __enter__(self):
        self.server.start()
        return self.reset_records()

    def __exit__(self, *_):
        self.server.__exit__()

    def enable_hooks(self, hooks, hook_timeout=HOOK_TIMEOUT_SECONDS):
        """Change the built-in hooks of the running server, and its `hooks.time_limit`."""
        if (tuple(hooks), hook_timeout) != self._hook_settings:
            reload_count = self.server.log.count("reloaded")
            self.write_config(hooks, hook_timeout)
            wait_until(lambda: self.server.log.count("reloaded") > reload_count)
        return self

    def reset_records(self):
        """Wait until the running turns have ended, then clear the records."""
        wait_until(lambda: not get_status(self.server)["running"])
        for name in ("passes", "turns"):
            (self.directory / name).write_text("")
        return self

    def read_turns(self):
        return list(map(json.loads, (self.directory / "turns").read_text().splitlines()))

    def read_passes(self):
        return list(map(int, (self.directory / "passes").read_text().split()))

    def count_prefilled_tokens(self):
        return sum(size for size in self.read_passes() if size > 1)

    def begin_request(self, messages, tokens, **extra):
        """Send a request, and return its connection once `tokens` have gone into the model."""
        connection = self.server.send_request(self.server.build_body(messages, **extra))
        wait_until(lambda: self.count_prefilled_tokens() >= tokens)
        return closing(connection)

    def wait_for_progress_on_disk(self):
        previous_files = set(self.directory.rglob("*.state"))
        wait_until(lambda: set(self.directory.rglob("*.state")) - previous_files)

    @contextmanager
    def disable_delays(self):
        (self.directory / "fast").touch()
        yield
        (self.directory / "fast").unlink()

    def write_config(self, hooks=HOOKS, hook_timeout=HOOK_TIMEOUT_SECONDS):
        self._hook_settings = tuple(hooks), hook_timeout
        settings = f'[hooks]\nenabled = {list(hooks)}\npaths = ["recorder.py"]\n'
        settings += f"time_limit = {hook_timeout}\n"
        self._config.write_text(f'{settings}[store]\ndir = "store"\n')


@pytest.fixture(scope="module")
def recording_server(host_command, model, tmp_path_factory):
    with RecordingServer(host_command, model, tmp_path_factory.mktemp("recorded")) as server:
        yield server
