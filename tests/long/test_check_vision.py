"""`check` in Rapid-MLX's vision lane, with no flag."""

import sys
from pathlib import Path

import pytest

from qmlx_plugins.check.comparison import compare_servers
from qmlx_plugins.check.model import build_model
from qmlx_plugins.check.servers import ServerFactory
from qmlx_plugins.install.environment import find_program


@pytest.mark.rapid_mlx
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_warm_logprobs_equal_those_of_an_uncached_run(dtype, tmp_path):
    program = find_program(str(Path(sys.executable).with_name("rapid-mlx")))
    model = build_model(tmp_path / "model", dtype=dtype, vision=True)
    comparison = compare_servers(
        ServerFactory(program, str(model), [], tmp_path, print), 400, print
    )
    assert comparison.list_failures() == []
    assert [row.drift for row in comparison.rows] == [0] * 4
