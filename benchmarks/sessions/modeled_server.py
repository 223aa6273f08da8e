"""The client's side of benchmarks/simulation/modeled_time."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.results import PATCHED_SUFFIX
from benchmarks.servers import PEERS
from qmlx_plugins.check.reply import Json
from tests.support.servers import Server, ServerError, build_patched_command

SIMULATION_DIRECTORY = Path(__file__).parents[1] / "simulation"
TOKENS_PER_SECOND = 360  # prefill of Qwen3.5-122B on a Mac Studio
TIMEOUT_SECONDS = 1800
POLL_SECONDS = 0.01
MIN_PAUSE_SECONDS = 0.1  # the hosts start no idle work in a shorter pause
DECODING_TIMEOUT_SECONDS = 0.5  # without a forward pass, after which decoding has stopped
# The scales from the `heavy` shape to the 122B.
SIMULATED_MAC = {"SIMULATED_MAC_CACHE_SCALE": "384", "SIMULATED_MAC_SCORE_SCALE": "4"}


class ModeledServer(Server):
    """The server `PEERS[name]` on a modeled clock. `config` is TOML text for qmlx-plugins."""

    def __init__(
        self, name: str, model: Path, home: Path, *, config: str = "", simulated_mac: bool = False
    ) -> None:
        peer, self.is_patched = PEERS[name], name.endswith(PATCHED_SUFFIX)
        pass_log, config_file = home / "passes", home / "qmlx.toml"
        pass_log.touch()
        # The hooks' time limit is in real seconds, which a loaded machine can exceed.
        config_file.write_text(f"hooks.time_limit = 600\n{config}")
        environment = {
            "PYTHONPATH": str(SIMULATION_DIRECTORY / "modeled_time"),
            "MODELED_TIME_BASE": "simulated_mac" if simulated_mac else "paced_model",
            "MODELED_TIME_TOKENS_PER_SECOND": str(TOKENS_PER_SECOND),
            "PACED_MODEL_LOG": str(pass_log),
            "PACED_MODEL_TOKENS_PER_SECOND": "inf",
            **SIMULATED_MAC,
        }
        command = (
            build_patched_command(peer.command, config_file) if self.is_patched else peer.command
        )
        super().__init__(
            command, model, home=home, python=peer.python, env=environment, timeout=TIMEOUT_SECONDS
        )
        self._pass_log, self._log_offset = pass_log, 0

    def read_passes(self) -> list[int]:
        """Return the token count of each forward pass since the previous call."""
        with self._pass_log.open("rb") as log:
            log.seek(self._log_offset)
            data = log.read()
        self._log_offset += len(data)
        return [int(line) for line in data.split()]

    def read_store_events(self) -> list[Json]:
        path = self.home / "store.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def run_pause(self, seconds: float) -> None:
        """Give the server `seconds` of modeled idle time. A stock server has no idle work."""
        if not self.is_patched or seconds < MIN_PAUSE_SECONDS:
            return
        temporary = self.home / "pause.tmp"
        temporary.write_text(str(seconds))
        request, deadline = temporary.rename(self.home / "pause"), time.monotonic() + self.timeout
        while request.exists():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ServerError(f"a pause of {seconds} s did not end; see {self.log_file}")
            time.sleep(POLL_SECONDS)

    @contextmanager
    def delay_decoding(self) -> Iterator[None]:
        """Decode slowly inside the block, and after it until the server has stopped decoding."""
        flag, size = self.home / "slow_decoding", -1
        flag.touch()
        try:
            yield
            while size < (size := self._pass_log.stat().st_size):
                time.sleep(DECODING_TIMEOUT_SECONDS)
        finally:
            flag.unlink()
