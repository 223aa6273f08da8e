"""Describes the server's state and running work, for both the page and `status`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from qmlx_plugins.chat.dialects import Json
from qmlx_plugins.support import problems
from qmlx_plugins.types import Turn
from qmlx_plugins.web import server_state
from qmlx_plugins.web.history import MIN_TIMED_TOKENS

if TYPE_CHECKING:
    from qmlx_plugins.engine.engine import Engine
    from qmlx_plugins.plugins.runtime import Runtime

CONFIG_RESOLUTION = "Correct the file and save it; until then the last valid config is in force."


def describe_state(engine: "Engine", plugins: list[Json], is_owner: bool) -> Json:
    """Return the state. `level` is "good", "waiting" or "bad"; each problem has its resolution."""
    current_problems = list(_list_problems(engine, plugins, is_owner))
    model_state = server_state.get_model_state()["state"]
    if engine.stop_requested.is_set():
        name, level = "Stopping", "waiting"
    elif model_state == "loading":
        name, level = "Loading the model", "waiting"
    elif model_state == "failed":
        name, level = "The model did not load", "bad"
    elif current_problems:
        name, level = "Needs attention" if engine.is_caching else "Not caching", "bad"
    elif not engine.is_caching:
        name, level = "Waiting for a request to load a model", "waiting"
    else:
        name, level = "Live, cache on", "good"
    return {"name": name, "level": level, "problems": current_problems}


def describe_config_problem(runtime: "Runtime", is_owner: bool) -> str:
    """Return the config error, or "". Only the owner gets its text, which may quote a prompt."""
    problem = runtime.problem
    if problem and runtime.is_config_rejected and not is_owner:
        return f"{runtime.path} has an error, which `qmlx-plugins status` shows to its owner"
    return problem


def _list_problems(engine: "Engine", plugins: list[Json], is_owner: bool) -> Iterator[str]:
    config_errors = describe_config_problem(engine.runtime, is_owner).splitlines()
    for error in config_errors:
        yield f"{error}. {CONFIG_RESOLUTION}" if engine.runtime.is_config_rejected else error
    yield from problems.list_problems(is_owner=is_owner)
    if not engine.policy.plans_checkpoints:
        resolution = f"Turn hybrid_cache on under [hooks] in {engine.runtime.path}."
        yield f"No hook plans checkpoints, so only the host's own cache is in use. {resolution}"
    for plugin in plugins:
        if plugin["is_failing"]:
            suffix = " and is suspended" if plugin["set_aside"] else ""
            error = plugin["last_error"].rstrip(".") or "the server's log says why"
            resolution = "Fix it, or add it to hooks.disabled."
            yield f"{plugin['name']} failed {plugin['errors']:,}x{suffix}; {error}. {resolution}"


def describe_turns(running: list[Turn], speed: float | None) -> list[Json]:
    return [_describe_turn(turn, speed) for turn in running]


def _describe_turn(turn: Turn, speed: float | None) -> Json:
    cached = turn.cached_tokens
    processed = turn.read_tokens
    total = turn.prompt_tokens
    row = _build_row(f"Turn {turn.uid}", cached, processed, total) | {"cause": str(turn.cause)}
    if turn.reply_tokens:
        return row | {"doing": f"replying, {turn.reply_tokens:,} tokens so far"}
    if (blocking_uid := turn.waiting_for) is not None:
        progress = f"; {row['doing']}" if total else ""
        return row | {"doing": f"waiting for turn {blocking_uid}{progress}"}
    if not total:
        return row | {"doing": "waiting to start"}
    seconds_left = _estimate_remaining_seconds(
        total - processed, processed - cached, turn.prefill_seconds, speed
    )
    return row | {"seconds_left": seconds_left}


def describe_idle_work(engine: "Engine", speed: float | None) -> Json | None:
    if (job := engine.idle_scheduler.progress) is None:
        return None
    cached = job.cached_tokens
    processed = job.processed_tokens
    total = job.prompt_tokens
    row = _build_row(f"Idle work on {job.description}", cached, processed, total) | {
        "paused": job.pause_reason
    }
    if job.pause_reason:
        return row | {"doing": f"{row['doing']}, paused ({job.pause_reason})"}
    return row | {
        "seconds_left": _estimate_remaining_seconds(
            total - processed, processed - cached, job.seconds, speed
        )
    }


def _build_row(title: str, cached: int, processed: int, total: int) -> Json:
    counts = {"cached_tokens": cached, "read_tokens": processed, "prompt_tokens": total}
    doing = f"read {processed:,} of {total:,} tokens"
    return {"title": title, "doing": doing, "seconds_left": None, "cause": "", **counts}


def _estimate_remaining_seconds(
    remaining_tokens: int, prefilled_tokens: int, seconds: float, average_speed: float | None
) -> float | None:
    """Use the speed of this prefill once it is measurable, and `average_speed` until then."""
    speed = (
        prefilled_tokens / seconds
        if prefilled_tokens >= MIN_TIMED_TOKENS and seconds
        else average_speed
    )
    return remaining_tokens / speed if speed else None
