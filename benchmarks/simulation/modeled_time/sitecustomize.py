"""Run a server on a modeled clock, so that results do not depend on the machine's load.

Put this directory on a server's PYTHONPATH. MODELED_TIME_BASE names the sibling directory to load
first: `paced_model` or `simulated_mac`. MODELED_TIME_TOKENS_PER_SECOND is the modeled speed.

qmlx-plugins sees a clock that advances only by the tokens in PACED_MODEL_LOG and by pauses. Idle
work runs only during a pause, and disk writes take no modeled time. The host keeps the real clock.

The client and the server share these files, in the directory of PACED_MODEL_LOG:

    pause           the client writes a duration in seconds; the server deletes the file at its end
    slow_decoding   while it exists, each forward pass is delayed, so a disconnect precedes the end
    store.jsonl     the server appends each file that the store writes, and each state it restores
"""

import gc
import json
import os
import re
import runpy
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

PASS_LOG = Path(os.environ["PACED_MODEL_LOG"])
TOKENS_PER_SECOND = float(os.environ["MODELED_TIME_TOKENS_PER_SECOND"])
IDLE_INTERVAL_SECONDS = 0.1  # between two calls of `Engine.run_idle_work` by a host
INTERVAL_GROWTH = 0.2  # the interval grows to this fraction of the time since the last forward pass
SLOW_PASS_SECONDS = 0.05
MESSAGE_START = "<|im_start|>"


class Clock:
    """Modeled seconds since the start of the server. Thread-safe."""

    def __init__(self) -> None:
        self.pause_seconds = 0.0
        self._token_count = 0
        self._pass_log, self._lock = PASS_LOG.open("rb", buffering=0), threading.RLock()
        self._pass_log.seek(0, os.SEEK_END)

    def get_seconds(self) -> float:
        with self._lock:
            self._token_count += sum(map(int, self._pass_log.read().split()))
            return self.pause_seconds + self._token_count / TOKENS_PER_SECOND


class TimeFunction:
    """Replaces a function of `time`, for callers in the package `package` only."""

    def __init__(self, original: Callable[[], float], package: str) -> None:
        self._original, self._prefix, self._origin = original, f"{package}.", original()

    def __call__(self) -> float:
        if sys._getframe(1).f_globals.get("__name__", "").startswith(self._prefix):
            return self._origin + clock.get_seconds()
        return self._original()


def wait_for_writes(engine: Any) -> None:
    while engine.store.writer and not engine.store.writer.wait_for_batch():
        pass


def run_maintenance_after_writes(run_maintenance, engine, args, kwargs) -> None:
    wait_for_writes(engine)
    run_maintenance(*args, **kwargs)


def run_pause(run_idle_work, engine, args, kwargs) -> None:
    """Wraps `Engine.run_idle_work`, and calls it as the host would for a requested pause."""
    request = PASS_LOG.with_name("pause")
    if engine.turns.open_turns or not request.exists():
        return
    worked_at = clock.get_seconds()
    end = worked_at + float(request.read_text())
    while (before := clock.get_seconds()) < end:
        run_idle_work(lambda: clock.get_seconds() >= end)
        wait_for_writes(engine)
        now = clock.get_seconds()
        worked_at = now if now > before else worked_at
        clock.pause_seconds += max(IDLE_INTERVAL_SECONDS, INTERVAL_GROWTH * (now - worked_at))
    # The last interval may overrun the pause. Nothing has read the clock since.
    clock.pause_seconds -= clock.get_seconds() - max(end, now)
    request.unlink()


def log_event(**fields: Any) -> None:
    with PASS_LOG.with_name("store.jsonl").open("a") as log:
        print(json.dumps({"seconds": round(clock.get_seconds(), 1), **fields}), file=log)


def log_write(write, _, args, kwargs) -> None:
    write(*args, **kwargs)
    file = args[1]
    if file.is_state:
        log_event(event="write_state", name=file.name, role=file.role, position=file.end)
    else:
        log_event(event="write_kv", token_count=file.end - file.start)


def log_restore(acquire_lease, _, args, kwargs) -> Any:
    hit = args[0]
    names = [state.name for state in hit.disk_match.states if state.end == hit.position]
    tier = "memory" if hit.checkpoint else "disk"
    log_event(event="restore", name=names[0] if names else "", tier=tier, position=hit.position)
    return acquire_lease(*args, **kwargs)


def delay_pass(embed, _, args, kwargs) -> Any:
    if PASS_LOG.with_name("slow_decoding").exists() and args[0].size == 1:
        time.sleep(SLOW_PASS_SECONDS)
    return embed(*args, **kwargs)


def collect_garbage(collect, _, args, kwargs) -> int:
    """Rapid-MLX collects after every reply. Freeze once, to skip the imported modules."""
    count = collect(*args, **kwargs)
    if not frozen.is_set() and PASS_LOG.stat().st_size:
        frozen.set()
        gc.freeze()
    return count


def encode_by_message(encode, tokenizer, args, kwargs) -> Any:
    """Tokenize each message of a prompt once. A stock host tokenizes all of them for each request.

    The result is the same, because the tokenizer itself splits its input at added tokens.
    """
    from transformers import BatchEncoding

    text, tensor_type = args[0] if args else kwargs["text"], kwargs.get("return_tensors")
    prompts = [text] if isinstance(text, str) else text
    is_patched = "qmlx_plugins.engine.engine" in sys.modules  # its encoder needs token offsets
    if is_patched or len(prompts) != 1 or MESSAGE_START not in prompts[0]:
        return encode(*args, **kwargs)
    token_ids = []
    for message in re.split(f"(?={re.escape(MESSAGE_START)})", prompts[0]):
        if message not in token_ids_by_message:
            token_ids_by_message[message] = encode(message, add_special_tokens=False)["input_ids"]
        token_ids += token_ids_by_message[message]
    fields = {"input_ids": token_ids, "attention_mask": [1] * len(token_ids)}
    if tensor_type is not None or not isinstance(text, str):
        fields = {key: [row] for key, row in fields.items()}
    return BatchEncoding(fields, tensor_type=tensor_type)


def wrap_on_import(module_name: str, name: str, wrapper: Callable[..., Any]) -> None:
    def patch_module(module: ModuleType) -> None:
        wrapt.wrap_function_wrapper(module, name, wrapper)

    wrapt.register_post_import_hook(patch_module, module_name)


base_globals = runpy.run_path(
    str(Path(__file__).parents[1] / os.environ["MODELED_TIME_BASE"] / "sitecustomize.py")
)
clock, frozen = Clock(), threading.Event()
token_ids_by_message: dict[str, list[int]] = {}
time.time = TimeFunction(time.time, "qmlx_plugins")
# The store's monotonic time bounds waits for its own threads, so it stays real.
time.monotonic = TimeFunction(time.monotonic, "qmlx_plugins.engine")
time.perf_counter = TimeFunction(time.perf_counter, "qmlx_plugins.engine")
wrapt.wrap_function_wrapper(gc, "collect", collect_garbage)
wrap_on_import("mlx.nn", "Embedding.__call__", delay_pass)
wrap_on_import("qmlx_plugins.engine.engine", "Engine.run_maintenance", run_maintenance_after_writes)
wrap_on_import("qmlx_plugins.engine.engine", "Engine.run_idle_work", run_pause)
wrap_on_import("qmlx_plugins.store.file_format", "write_file", log_write)
wrap_on_import("qmlx_plugins.store.store", "Store.acquire_lease", log_restore)
wrap_on_import(
    "transformers.tokenization_utils_tokenizers",
    "TokenizersBackend._encode_plus",
    encode_by_message,
)
