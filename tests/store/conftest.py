"""An engine and a store over the test model, without a server."""

import pytest

from tests.support.harness import EngineHarness, load_test_model


@pytest.fixture(scope="session")
def loaded_model(model):
    return load_test_model(model)


@pytest.fixture
def harness(loaded_model, tmp_path):
    return EngineHarness(loaded_model, tmp_path)


@pytest.fixture(autouse=True)
def _reset_problems(monkeypatch):
    monkeypatch.setattr("qmlx_plugins.support.problems._current", {})
