"""Selects the host under test, and provides its model and servers as fixtures."""

import contextlib
import itertools
import os
import signal

import pytest

from qmlx_plugins.hosts.registry import HOSTS
from tests.support import model_factory
from tests.support.servers import MLX_LM, Host, Server, build_patched_command

pytest_plugins = ["tests.support.logged_errors"]
HOST = Host(os.environ.get("QMLX_TEST_HOST", "mlx-lm"))
VISION = os.environ.get("QMLX_TEST_VISION") == "1"  # with Rapid-MLX: its vision lane
LANE = "mlx-lm" if HOST is Host.MLX_LM else "vision" if VISION else "text"

os.environ["MLX_ENABLE_TF32"] = "0"  # some GPUs would multiply float32 at lower precision
# A background job ignores SIGINT, and so would its servers.
signal.signal(signal.SIGINT, signal.default_int_handler)
# nohup ignores SIGHUP. A handler also survives it, but unlike SIG_IGN is not inherited by servers.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(scope="session")
def host():
    """The host under test. Each host has its own virtual environment, in which the tests run."""
    return HOST


@pytest.fixture(scope="session")
def host_command(host):
    """The host's serve command. For the vision lane, its only flags are the address."""
    return HOSTS[host].serve_command if VISION else host.command


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The fastest test model. `model_factory`'s "qwen3_5" family has several recurrent layers."""
    return model_factory.build_quick_model(tmp_path_factory.mktemp("model"), vision=VISION)


@pytest.fixture
def config_file(tmp_path):
    return tmp_path / "qmlx.toml"


@pytest.fixture
def start_server(host_command, model, tmp_path, config_file):
    """Starts a patched server. Those of one test share `config_file` and `tmp_path / "store"`."""
    server_numbers = itertools.count()

    def start(*flags, model=model, store="", config="", **options):
        config_file.write_text(f'{config}\n[store]\ndir = "store"\n{store}\n')
        command = build_patched_command([*host_command, *map(str, flags)], config_file)
        home = tmp_path / f"home{next(server_numbers)}"
        return exit_stack.enter_context(Server(command, model, home=home, **options))

    with contextlib.ExitStack() as exit_stack:
        yield start


@pytest.fixture
def start_stock_server(model):
    """Starts a stock mlx-lm server that caches nothing, so that every reply is a cold one."""

    def start(*flags, model=model, **options):
        command = [*MLX_LM, "--prompt-cache-size", "0", *map(str, flags)]
        return exit_stack.enter_context(Server(command, model, **options))

    with contextlib.ExitStack() as exit_stack:
        yield start


@pytest.fixture(scope="session")
def cold_server(host, model):
    """A stock server of the host under test with caching off, as the reference for replies.

    It always uses the text lane: the stock vision lane gives a text prompt's later chunks wrong
    positions.
    """
    with Server([*host.command, *host.no_cache_flags], model) as server:
        yield server


def pytest_runtest_setup(item):
    for marker, required_host in (("mlx_lm", Host.MLX_LM), ("rapid_mlx", Host.RAPID_MLX)):
        if item.get_closest_marker(marker) and HOST is not required_host:
            pytest.skip(f"requires {required_host}")
    long_marker = item.get_closest_marker("long")
    is_long = long_marker and (not long_marker.args or LANE in long_marker.args)
    if is_long and not os.environ.get("QMLX_LONG"):
        pytest.skip("requires QMLX_LONG=1")
