"""A drop-in that records each turn, and lets a test control Rapid-MLX through adjacent files."""

import json
import time
from pathlib import Path

import mlx.core as mx
from mlx_lm.generate import GenerationBatch
from rapid_mlx.scheduler import Scheduler, SchedulerOutput

from qmlx_plugins import hookimpl
from qmlx_plugins.engine.scheduler import scheduler

DIRECTORY = Path(__file__).parent
FIELDS = """uid outcome prompt_tokens cached_tokens reply_tokens tier guessed reply_text
reply_reasoning"""


def read_setting(name, default=None):
    try:
        return json.loads((DIRECTORY / name).read_text())
    except FileNotFoundError:
        return default


def get_active_bytes(_):
    (DIRECTORY / "active").write_text(str(mx.get_active_memory()))
    return read_setting("weights", 0) + mx.get_active_memory()


def evict_under_pressure(self, original=Scheduler.evict_prefix_cache_under_pressure):
    active_bytes, cache_bytes = (
        mx.get_active_memory(),
        self.get_cache_stats()["current_memory_bytes"],
    )
    if original(self):
        (DIRECTORY / "freed").write_text(str((active_bytes - mx.get_active_memory()) / cache_bytes))


def run_scheduler_step(self, original=Scheduler.step):
    """`pause` stops a reply before its tool call. `gather` waits for that many requests."""
    replies = [request.output_token_ids for request in self.running.values()]
    is_paused = (
        read_setting("pause") and replies and "entirely" in self.tokenizer.decode(replies[0])
    )
    if is_paused:
        (DIRECTORY / "paused").touch()
    if is_paused or (not replies and 0 < len(self.waiting) < read_setting("gather", 0)):
        time.sleep(0.01)
        return SchedulerOutput()
    return original(self)


def run_decode_step(self, original=GenerationBatch._step):
    """`fail` raises that error in a reply's third step, and corrupts the cache as Metal would."""
    error = self._num_tokens == [2] and read_setting("fail")
    if not error:
        return original(self)
    for layer in self.prompt_cache:
        if not hasattr(layer, "keys"):
            layer[1] = layer[1] * 0
        elif "Command buffer" in error:
            layer.values = layer.values * 0
    raise RuntimeError(error)


def get_slice_tokens(self, original=scheduler.Scheduler.slice_tokens.fget):
    return read_setting("slice_tokens") or original(self)


scheduler.Scheduler.slice_tokens = property(get_slice_tokens)
# The host has a memory cap only on Metal.
Scheduler._resolve_metal_cap_bytes = lambda _: read_setting("cap", 0)
Scheduler._current_metal_active_bytes = get_active_bytes
Scheduler.evict_prefix_cache_under_pressure = evict_under_pressure
Scheduler.step = run_scheduler_step
GenerationBatch._step = run_decode_step


@hookimpl
def qmlx_prepare_request(request):
    if request.client == "halt":
        request.stop.append(" looks")
        request.messages[-1]["content"] += " index" * 100


@hookimpl
def qmlx_turn_ended(turn):
    record = {name: getattr(turn, name) for name in FIELDS.split()}
    record["calls"] = [call["function"] for call in turn.reply_tool_calls]
    with (DIRECTORY / "turns").open("a") as file:
        file.write(json.dumps(record) + "\n")
