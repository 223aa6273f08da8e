"""Every problem has a condition that clears it, and its private part is for the owner only."""

import pytest

from qmlx_plugins.config import Config
from qmlx_plugins.plugins.manager import PluginRegistry
from qmlx_plugins.support import problems
from qmlx_plugins.web import server_state

FAILS_ON_CONFIG = """
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_config_changed(config):
    assert not config.stability.sort_tools
"""


@pytest.fixture(autouse=True)
def _isolate_problems(monkeypatch):
    monkeypatch.setattr(problems, "_current", {})
    monkeypatch.setattr(server_state, "_model", server_state.get_model_state())


def finish_turns(turn_count=problems.RECOVERY_TURN_COUNT):
    for _ in range(turn_count):
        problems.record_finished_turn()


def test_a_repeated_failure_restarts_the_recovery_and_is_logged_once(caplog):
    for _ in range(3):
        problems.report_problem("key", "It failed.", until=problems.after_recovery())
        finish_turns(problems.RECOVERY_TURN_COUNT - 1)
        assert problems.list_problems() == ["It failed."]
    finish_turns(1)
    assert problems.list_problems() == []
    assert caplog.text.count("It failed.") == 1


def test_a_problem_of_two_models_lasts_until_both_are_released():
    models = [type("Model", (), {})() for _ in range(2)]
    for index in range(2):
        problems.report_problem("key", "Not cached.", until=problems.after_release(models[index]))
    finish_turns()
    models.pop()
    assert problems.list_problems() == ["Not cached."]
    models.pop()
    assert problems.list_problems() == []


def test_only_the_owner_sees_the_private_part():
    problems.report_problem("key", "Bad: ALDER.", until=problems.after_restart(), private="ALDER")
    assert problems.list_problems() == ["Bad: ALDER."]
    assert problems.list_problems(is_owner=False) == [f"Bad: {problems.REDACTED}."]


def test_a_failed_load_clears_while_another_model_serves():
    server_state.record_model_loaded("first")
    server_state.record_model_error("second", "no weights")
    assert (server_state.get_model_state()["state"], len(problems.list_problems())) == ("failed", 1)
    finish_turns()
    assert (server_state.get_model_state()["name"], server_state.get_model_state()["state"]) == (
        "first",
        "loaded",
    )
    assert problems.list_problems() == []


@pytest.mark.logged_error("plugin mine failed")
@pytest.mark.parametrize("source", ["def broken(", FAILS_ON_CONFIG, None])
def test_a_failure_to_load_or_configure_lasts_until_that_step_succeeds(tmp_path, source):
    plugins, path = PluginRegistry(), tmp_path / "mine.py"
    path.write_text(FAILS_ON_CONFIG)
    plugins.load_plugins(paths=[tmp_path], config=Config())
    path.unlink()
    if source:
        path.write_text(source)
    else:
        path.symlink_to("missing")
    plugins.load_plugins(paths=[tmp_path], config=Config(stability={"sort_tools": bool(source)}))
    finish_turns()
    assert plugins.active[-1].is_failing
    path.unlink()
    path.write_text(FAILS_ON_CONFIG)
    plugins.load_plugins(paths=[tmp_path], config=Config())
    assert not plugins.active[-1].is_failing
