"""A drop-in plugin that `check` copies to a temporary directory and loads in the server.

Without PLAN_FILE, it logs each run's split positions to RUN_LOG. With PLAN_FILE, it disables
restores and splits each prompt at the planned positions.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import wrapt

RUN_LOG, PLAN_FILE = (Path(__file__).with_name(name) for name in ("passes.jsonl", "plan.json"))


def _install_recorder(module: Any) -> None:
    chunk_ends: defaultdict[Any, list[int]] = defaultdict(list)
    checkpoint_positions: defaultdict[Any, list[int]] = defaultdict(list)

    def record_chunk(method: Any, run: Any, args: Any, kwargs: Any) -> None:
        chunk_ends[run].append(args[0])
        method(*args, **kwargs)

    def save_checkpoint(method: Any, run: Any, args: Any, kwargs: Any) -> None:
        checkpoint_positions[run].append(len(args[0]))
        method(*args, **kwargs)

    def finish_run(method: Any, run: Any, args: Any, kwargs: Any) -> None:
        if run.has_ended:
            return
        method(*args, **kwargs)
        record = {
            "prompt": run.tokens.tolist(),
            "reply": run.reply,
            "cached_tokens": run.cached_tokens,
        }
        record |= {
            "chunk_ends": chunk_ends.pop(run, []),
            "checkpoint_positions": checkpoint_positions.pop(run, []),
        }
        with RUN_LOG.open("a") as file:
            print(json.dumps(record), file=file)

    for name, wrapper in {
        "record_chunk": record_chunk,
        "_save_checkpoint": save_checkpoint,
        "finish": finish_run,
    }.items():
        wrapt.wrap_function_wrapper(module.Run, name, wrapper)


def _install_replayer(module: Any) -> None:
    plan = {tuple(prompt): positions for prompt, positions in json.loads(PLAN_FILE.read_text())}

    def plan_checkpoints(run: Any, _: Any) -> None:
        run.checkpoint_roles = dict.fromkeys(
            plan.get(tuple(run.tokens.tolist()), [])[-1:], "history"
        )

    def get_split_positions(run: Any, end: int) -> list[int]:
        return [
            position
            for position in plan.get(tuple(run.tokens.tolist()), [])
            if run.position < position < end
        ]

    module.Run.plan_checkpoints, module.Run.get_split_positions = (
        plan_checkpoints,
        get_split_positions,
    )
    module.Scheduler.is_preemptive = False  # a time slice would add split positions


def _disable_restore(module: Any) -> None:
    find_best_hit = module.find_best_hit
    module.find_best_hit = lambda store, model, tokens, _: find_best_hit(store, model, tokens, 0)


if PLAN_FILE.exists():
    wrapt.register_post_import_hook(_install_replayer, "qmlx_plugins.engine.run")
    wrapt.register_post_import_hook(_disable_restore, "qmlx_plugins.engine.restore")
else:
    wrapt.register_post_import_hook(_install_recorder, "qmlx_plugins.engine.run")
