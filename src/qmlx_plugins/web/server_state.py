"""The model state and rejected requests, as the host adapter reports them. Thread-safe."""

import json
import time
from collections import deque
from contextlib import suppress
from typing import Any

from qmlx_plugins.support import problems
from qmlx_plugins.web import discovery

MAX_REFUSALS = 20
MAX_REASON_LENGTH = 500

_model: dict[str, Any] = {"name": "", "state": "none", "request_name": "", "context_window": None}
_last_loaded_name = ""
_is_recovered = problems.after_restart()  # from the latest failure to load
_refusals: deque[dict[str, Any]] = deque(maxlen=MAX_REFUSALS)


def record_model_loading(name: object) -> None:
    _model.update(name=str(name), state="loading")


def record_model_loaded(name: object) -> None:
    global _last_loaded_name
    _last_loaded_name = str(name)
    _model.update(name=str(name), state="loaded")
    problems.clear_problem("model")


def set_default_model(request_name: str, context_window: int | None) -> None:
    """Record the `model` value that clients should send, and that model's window in tokens."""
    _model.update(request_name=request_name, context_window=context_window)


def record_model_error(name: object, error: object) -> None:
    """Record that the model `name` did not load. The host may still serve other models."""
    global _is_recovered
    _is_recovered = problems.after_recovery()
    _model.update(name=str(name), state="failed")
    cause = str(error)[:MAX_REASON_LENGTH].rstrip(".")
    resolution = "Check the model's name in the server's command and in the client."
    problems.report_problem(
        "model", f"The model {name} did not load: {cause}. {resolution}", until=_is_recovered
    )


def record_refusal(status: int, reason: object) -> None:
    """Record an error response. `reason` may quote the prompt."""
    with suppress(ValueError, RecursionError):
        reason = _extract_message(json.loads(str(reason)))
    text = str(reason)[:MAX_REASON_LENGTH]
    _refusals.appendleft({"at": time.time(), "status": int(status), "reason": text})


def _extract_message(body: object) -> str:
    """Return the message in the error `body` of mlx-lm, FastAPI or an OpenAI-style API."""
    match body:
        case {"loc": list(location), "msg": message}:
            return f"{'.'.join(map(str, location))}: {message}"
        case {"error": nested} | {"detail": nested} | {"message": nested}:
            return _extract_message(nested)
        case list():
            return "; ".join(map(_extract_message, body))
    return str(body)


def announce_unpatched(host: str, reason: str) -> None:
    """Tell `status` that this server runs unpatched, and therefore has no /qmlx/ routes."""
    resolution = "If it was upgraded, upgrade qmlx-plugins too and run `qmlx-plugins install`."
    with suppress(OSError):
        discovery.announce_unreachable(host, f"runs unpatched: {reason}. {resolution}")


def get_model_state() -> dict[str, Any]:
    if _model["state"] == "failed" and _is_recovered():
        return _model | {"name": _last_loaded_name, "state": "loaded"}
    return dict(_model)


def list_refusals() -> list[dict[str, Any]]:
    """Return the latest rejected requests, newest first."""
    return list(_refusals)
