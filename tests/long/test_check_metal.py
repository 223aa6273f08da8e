"""`check`'s measurements for Metal, on the simulated Mac."""

import re
import sys
from pathlib import Path

import pytest

from qmlx_plugins.check import metal
from qmlx_plugins.check.comparison import compare_servers
from qmlx_plugins.check.servers import ServerFactory
from qmlx_plugins.install.environment import find_program
from tests.support.simulated_mac import create_mac_environment


@pytest.mark.mlx_lm
def test_check_times_the_keep_alive_and_fused_attention(model, tmp_path, monkeypatch):
    monkeypatch.setattr(metal, "IDLE_SECONDS", 0.1)
    monkeypatch.setenv("PYTHONPATH", create_mac_environment()["PYTHONPATH"])
    program = find_program(str(Path(sys.executable).with_name("mlx_lm.server")))
    comparison = compare_servers(
        ServerFactory(program, str(model), [], tmp_path, print), 400, print
    )
    assert comparison.list_failures() == []
    keep_alive, *attention = comparison.metal_timings
    assert re.search(r"\d s with scheduler.keep_gpu_awake, [\d.]+ s without", keep_alive)
    assert [line.endswith("ms with force_fused") for line in attention] == [True, True]
