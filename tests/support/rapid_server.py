"""A Rapid-MLX server with an API key and `rapid_probe.py` as its drop-in."""

import json
import shutil
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from tests.support.commands import http_get
from tests.support.helpers import wait_until
from tests.support.servers import RAPID_MLX, Server, build_patched_command

API_KEY = "sesame"
CONFIG = '[hooks]\npaths = ["probe.py"]\n[store]\ndir = "store"\n'


class ProbedServer(Server):
    client = "test"

    def __init__(self, argv, model, directory, settings="", **options):
        (directory / "qmlx.toml").write_text(CONFIG + settings)
        shutil.copy(Path(__file__).with_name("rapid_probe.py"), directory / "probe.py")
        (directory / "turns").touch()
        self.directory = directory
        super().__init__([*argv, "--api-key", API_KEY], model, home=directory / "home", **options)

    def send_request(self, body, path="/v1/chat/completions"):
        headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
        connection = HTTPConnection("127.0.0.1", self.port, timeout=self.timeout)
        connection.request("POST", path, json.dumps(body), headers | {"User-Agent": self.client})
        return connection

    def post_and_read(self, body, path):
        with closing(self.send_request(body, path)) as connection:
            assert connection.getresponse().read()

    def get_text(self, path):
        return http_get(self, path, Authorization=f"Bearer {API_KEY}").body

    def get_json(self, path):
        return json.loads(self.get_text(path))

    def read_turns(self):
        return [json.loads(line) for line in (self.directory / "turns").read_text().splitlines()]

    def get_last_turn(self):
        wait_until(lambda: not self.get_json("/qmlx/status")["running"])
        uid = self.get_json("/qmlx/status")["turns"][0]["uid"]
        (turn,) = wait_until(lambda: [turn for turn in self.read_turns() if turn["uid"] == uid])
        return turn

    @contextmanager
    def override_settings(self, **settings):
        """Give the probe these settings until the block ends."""
        for name, value in settings.items():
            (self.directory / "new").write_text(json.dumps(value))
            (self.directory / "new").replace(self.directory / name)
        try:
            yield
        finally:
            for name in settings:
                (self.directory / name).unlink(missing_ok=True)

    def read_measurement(self, name):
        """Wait for the probe's next measurement with this `name`, and return it."""
        file = self.directory / name
        file.unlink(missing_ok=True)
        return float(wait_until(lambda: file.exists() and file.read_text()))

    @contextmanager
    def pause_during_reply(self, body):
        """Send a request, and pause its reply halfway until the block ends."""
        (self.directory / "paused").unlink(missing_ok=True)
        with self.override_settings(pause=True):
            connection = self.send_request(body)
            wait_until((self.directory / "paused").exists)
            yield connection

    def list_periodic_files(self):
        return list((self.home / ".cache/rapid-mlx/kv_checkpoints").rglob("*.safetensors"))


def create_probed_server(model, directory, *flags):
    return ProbedServer(
        build_patched_command([*RAPID_MLX, *flags], directory / "qmlx.toml"), model, directory
    )
