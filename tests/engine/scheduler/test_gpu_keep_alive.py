"""The kernel that keeps the weights resident between turns."""

import time

import psutil
import pytest

from qmlx_plugins.engine.scheduler import gpu_keep_alive, power


@pytest.fixture
def advance_clock(monkeypatch):
    offset, monotonic = [0.0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + offset[0])
    return lambda seconds: offset.__setitem__(0, offset[0] + seconds)


@pytest.mark.parametrize(
    ("uses_metal", "is_on_battery", "config", "expected_count"),
    [
        (True, False, "", 3),
        (False, False, "", 0),
        (True, True, "", 0),
        (True, False, "scheduler.keep_gpu_awake = false", 0),
    ],
)
def test_one_kernel_a_second_until_the_timeout(
    agent, monkeypatch, advance_clock, uses_metal, is_on_battery, config, expected_count
):
    client = agent(config=config)
    engine = client.harness.engine
    client.add_user_message()
    client.run_turn()
    monkeypatch.setattr(engine.model, "uses_metal", uses_metal)
    monkeypatch.setattr(gpu_keep_alive, "is_on_battery", lambda: is_on_battery)
    monkeypatch.setattr(gpu_keep_alive, "INTERVAL_SECONDS", 100)
    for seconds in (100, 0, 100, 100, gpu_keep_alive.TIMEOUT_SECONDS, 100):
        advance_clock(seconds)
        engine.run_idle_work(lambda: True)
    assert engine.gpu_keep_alive.kernel_count == expected_count


def test_a_failing_battery_sensor_counts_as_mains_power(monkeypatch, advance_clock):
    def raise_error():
        raise RuntimeError("IOPSCopyPowerSourcesInfo() syscall failed")

    monkeypatch.setattr(psutil, "sensors_battery", raise_error)
    advance_clock(10_000)
    assert not power.is_on_battery()
