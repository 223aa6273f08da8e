"""Lets a test wait for a server's idle work, including a pass that has nothing to prefill."""

from tests.support.helpers import set_flag, wait_until

# Each pass of idle work calls `grow_active_kv` before it prefills the predictions.
IDLE_PROBE_DROP_IN = """
from pathlib import Path

from qmlx_plugins.store.store import Store

def grow_active_kv(store, original=Store.grow_active_kv):
    Path(__file__).with_name("idle-pass-pending").unlink(missing_ok=True)
    return original(store)

Store.grow_active_kv = grow_active_kv
"""


def wait_for_idle_work(directory, *, until_finished):
    """Wait for an idle pass to start in the server that has `IDLE_PROBE_DROP_IN` in `directory`.

    With `until_finished`, wait for the next pass too. Otherwise a request may interrupt the first.
    """
    for _ in range(2 if until_finished else 1):
        with set_flag(directory, "idle-pass-pending"):
            wait_until(lambda: not (directory / "idle-pass-pending").exists())
