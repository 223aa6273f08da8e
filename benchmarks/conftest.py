"""Fixtures that the benchmarks share."""

import pytest

from tests.support.model_factory import build_model


class ManualTimer:
    """A timer for pytest-benchmark that advances only by what a round adds to it."""

    now = 0.0

    @classmethod
    def get_seconds(cls):
        return cls.now


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("model"), shape="heavy")


@pytest.fixture
def report(benchmark, request):
    """Records figures other than times, and prints them."""

    def record_figures(**figures):
        benchmark.extra_info |= figures
        with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            print(f"\n{request.node.name}:", *(f"{k}={round(v, 4):,}" for k, v in figures.items()))

    return record_figures
