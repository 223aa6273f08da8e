"""Serves GET /qmlx/... for any host, on any thread. It reads snapshots, never the store."""

import importlib.metadata
import json
import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qmlx_plugins.chat.dialects import Json
from qmlx_plugins.support import problems
from qmlx_plugins.support.errors import log
from qmlx_plugins.types import Turn
from qmlx_plugins.web import access, activity, cold_causes, discovery, metrics, server_state
from qmlx_plugins.web.bypasses import BypassCounter
from qmlx_plugins.web.history import TurnHistory, estimate_lost_seconds, get_final_diagnosis
from qmlx_plugins.web.state_files import SPEEDS_FILENAME, DailyTotals, StateFile
from qmlx_plugins.web.transforms import list_transforms

if TYPE_CHECKING:
    from qmlx_plugins.engine.engine import Engine

ASSETS = {
    "/qmlx/": ("page.html", "text/html"),
    "/qmlx/page.css": ("page.css", "text/css"),
    "/qmlx/page.js": ("page.js", "text/javascript"),
}
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
NOT_LOCAL_MESSAGE = b"This is served over loopback only. Open it as localhost or 127.0.0.1.\n"
OWNER_ONLY_MESSAGE = (
    b"This quotes prompts. Run `qmlx-plugins why` in the account that runs the server.\n"
)


class Response(NamedTuple):
    status: int
    headers: dict[str, str]  # send these, and no CORS header
    body: bytes


def is_plugin_route(path: str) -> bool:
    return f"{path.partition('?')[0]}/".startswith("/qmlx/")


def requires_api_key(path: str) -> bool:
    """Return whether a host's API key guards `path`. The page's static files need none."""
    return path.partition("?")[0] not in ("/qmlx", *ASSETS)


class Router:
    """Handles the routes of one server. Thread-safe. `host` is the name of its package."""

    def __init__(self, engine: "Engine", host: str) -> None:
        self._engine, self._host = engine, host
        self._bypasses = BypassCounter(engine)
        self._history = TurnHistory(
            cold_causes.ColdCauseTracker(lambda: engine.runtime.config.stability)
        )
        self._server_info = {
            "host": {"name": host, "version": importlib.metadata.version(host)},
            "version": importlib.metadata.version("qmlx-plugins"),
            "pid": os.getpid(),
            "started_at": time.time(),
        }
        self._secret = secrets.token_urlsafe(16)
        # By model. After a restart every turn may be warm, so that none measures the speed.
        self._speeds = StateFile(SPEEDS_FILENAME, dict[str, float])
        self._today = DailyTotals(host)
        engine.turns.listeners.append(self._record_turn)
        if engine.ranks.rank == 0:
            with suppress(OSError):  # `announce_server` reports it
                discovery.announce_unreachable(host, "is starting, and loading its model")

    def announce_server(self, address: str, port: int) -> None:
        """Let commands find this server, which listens on `address`."""
        try:
            server = discovery.announce_server(self._host, address, port, self._secret)
        except OSError as error:
            log.warning("qmlx-plugins commands will need --port %d: %s", port, error)
        else:
            log.info("qmlx-plugins shows its status at %s/qmlx/", server.url)

    def handle_request(self, path: str, headers: Mapping[str, str], peer: str | None) -> Response:
        """`path` may have a query. `peer` is the IP address of the connection's other end."""
        if not access.is_local_request(headers.get("Host"), peer):
            return _create_response(HTTPStatus.FORBIDDEN, NOT_LOCAL_MESSAGE)
        sent_secret = headers.get(discovery.SECRET_HEADER, "").encode(errors="replace")
        is_owner = secrets.compare_digest(sent_secret, self._secret.encode())
        match path := path.partition("?")[0]:
            case "/qmlx":
                return _create_response(HTTPStatus.FOUND, b"", Location="/qmlx/")
            case "/qmlx/status":
                return _create_json_response(self._build_status_report(is_owner))
            case "/qmlx/why":
                return (
                    _create_json_response(self._build_why_report())
                    if is_owner
                    else _create_response(HTTPStatus.FORBIDDEN, OWNER_ONLY_MESSAGE)
                )
            case "/qmlx/metrics":
                return self._render_metrics()
        if path in ASSETS:
            name, content_type = ASSETS[path]
            body = resources.files(__package__).joinpath(name).read_bytes()
            return _create_response(HTTPStatus.OK, body, f"{content_type}; charset=utf-8")
        return _create_response(HTTPStatus.NOT_FOUND, b"No such page. Try /qmlx/.\n")

    def _record_turn(self, turn: Turn) -> None:
        self._history.record_turn(turn, list(self._engine.turns.open_turns.values()))
        self._bypasses.record_turn(turn)
        if turn.outcome == "finished":
            problems.record_finished_turn()
        if turn.model and (measured_speed := self._history.get_totals().prefill_speed):
            self._speeds.set_value(turn.model, measured_speed)
        speed = self._speeds.get_value(turn.model)
        saved_seconds = turn.cached_tokens / speed if speed else 0.0
        self._today.add_turn(saved_seconds, get_final_diagnosis(turn), estimate_lost_seconds(turn))

    def _build_status_report(self, is_owner: bool) -> Json:
        """Return the status. Errors and patterns may quote prompts, so they require `is_owner`."""
        engine, running = self._engine, list(self._engine.turns.open_turns.values())
        usage, totals, model = engine.usage, self._history.get_totals(), engine.model
        totals_report = totals.build_report(self._speeds.get_value(model.key if model else ""))
        speed = totals_report["prefill_tokens_per_second"]
        masked_fields = {} if is_owner else {"last_error": "", "reason": ""}
        plugins = [
            _mask_fields(plugin.build_report(), masked_fields)
            for plugin in engine.runtime.plugins.active
        ]
        return self._server_info | {
            "is_owner": is_owner,
            "state": activity.describe_state(engine, plugins, is_owner),
            "model": server_state.get_model_state(),
            "config": self._describe_config(is_owner),
            "problems": problems.list_problems(is_owner=is_owner),
            "plugins": plugins,
            "running": len(running),
            "active": activity.describe_turns(running, speed),
            "idle": activity.describe_idle_work(engine, speed),
            "refusals": [
                _mask_fields(refusal, masked_fields) for refusal in server_state.list_refusals()
            ],
            "bypasses": self._bypasses.create_report(),
            "totals": totals_report,
            "today": self._today.build_report(),
            "waits": self._history.list_long_waits(),
            "ahead": {
                "guesses": totals.prediction_count,
                "right": totals.correct_prediction_count,
                "tokens": usage.idle_tokens,
                "transforms": list_transforms(engine),
            },
            "scheduler": engine.describe_scheduler(),
            "memory": {"bytes": usage.memory_bytes, "limit": usage.memory_limit},
            "disk": {
                "enabled": engine.runtime.config.store.restore,
                "bytes": usage.disk_bytes,
                "limit": usage.disk_limit,
                "written_since_start": usage.written_bytes,
                "written_today": usage.written_today,
            },
            "turns": self._history.list_recent_turns(),
        }

    def _build_why_report(self) -> Json:
        is_enabled = any(
            plugin.name == "stability" for plugin in self._engine.runtime.plugins.active
        )
        return {
            "config": self._describe_config(is_owner=True),
            "watching": is_enabled,
            **self._history.causes.build_report(is_enabled),
            "waits": self._history.list_long_waits(),
            "bypasses": self._bypasses.create_report(),
        }

    def _describe_config(self, is_owner: bool) -> Json:
        runtime, path, home = self._engine.runtime, self._engine.runtime.path, Path.home()
        settings = runtime.config.model_dump(mode="json")
        if not is_owner:
            settings["stability"] = _redact_strings(settings["stability"])
        return {
            "path": str(path),
            "short_path": f"~/{path.relative_to(home)}" if path.is_relative_to(home) else str(path),
            "exists": path.exists(),
            "problem": activity.describe_config_problem(runtime, is_owner),
            "settings": settings,
        }

    def _render_metrics(self) -> Response:
        engine = self._engine
        scheduler: Json = engine.describe_scheduler()
        text = metrics.Metrics(
            self._history.get_totals(),
            engine.usage,
            engine.runtime.plugins.active,
            scheduler["refused_predictions"],
            list_transforms(engine),
            self._bypasses.create_report(),
        ).render_text()
        return _create_response(HTTPStatus.OK, text, metrics.CONTENT_TYPE)


def _mask_fields(report: Json, replacements: Mapping[str, str]) -> Json:
    return {key: replacements.get(key, value) for key, value in report.items()}


def _redact_strings(value: object) -> object:
    """Return the JSON `value` with a placeholder for each string."""
    if isinstance(value, dict):
        return {key: _redact_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_strings(item) for item in value]
    return problems.REDACTED if isinstance(value, str) else value


def _create_json_response(value: Json) -> Response:
    # Not orjson, which refuses the lone surrogate that a prompt or a path may hold.
    return _create_response(HTTPStatus.OK, json.dumps(value).encode(), "application/json")


def _create_response(
    status: int, body: bytes, content_type: str = "text/plain", **extra_headers: str
) -> Response:
    headers = (
        HEADERS | {"Content-Type": content_type, "Content-Length": str(len(body))} | extra_headers
    )
    return Response(int(status), headers, body)
