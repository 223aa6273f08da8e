"""Whether the machine runs on its battery."""

import functools
import time

import psutil

POLL_SECONDS = 5


def is_on_battery() -> bool:
    return _query_battery(time.monotonic() // POLL_SECONDS)


@functools.lru_cache(maxsize=1)
def _query_battery(_period: float) -> bool:
    try:
        battery = psutil.sensors_battery()
    except (OSError, RuntimeError):  # no /sys/class/power_supply; no power source on macOS
        return False
    return battery is not None and battery.power_plugged is False
