"""Collects the public interface of the installed release: JSON keys, metrics and hook types.

tests/data/interface-0.2.1 holds the results for release 0.2.1. Never regenerate it.
"""

import dataclasses
import inspect
import json
import typing
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from qmlx_plugins import lint, types
from qmlx_plugins.plugins import hookspecs
from tests.support.commands import fetch_report, http_get, run_command
from tests.support.helpers import ScriptedChat, wait_until
from tests.support.servers import ServerError

# While the file "delay" exists, a prefill lasts long enough for `status` to show it.
DELAYED_PREFILL = """
import pathlib, time
import mlx.nn

def embed(self, ids, original=mlx.nn.Embedding.__call__):
    if pathlib.Path(__file__).with_name("delay").exists():
        time.sleep(0.3)
    return original(self, ids)

mlx.nn.Embedding.__call__ = embed
"""
SERVER_FLAGS = ("--prefill-step-size", "256")


def list_key_paths(value, prefix=""):
    """The path of every key in the JSON `value`, such as ".turns[].uid"."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, f"{prefix}[]")}
    paths = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        paths |= {f"{prefix}.{key}", *list_key_paths(item, f"{prefix}.{key}")}
    return paths


def collect_types():
    """The ordered fields, parameters or literal values of each public type and hook."""
    members = {}
    for module in (types, lint):
        for name in module.__all__:
            value = getattr(module, name)
            if dataclasses.is_dataclass(value):
                names = [field.name for field in dataclasses.fields(value)]
            elif typing.get_origin(value) is typing.Literal:
                names = {"values": list(typing.get_args(value))}
            else:
                names = list(getattr(value, "_fields", getattr(value, "__members__", ())))
            members[f"{module.__name__}.{name}"] = names
    for name, hook in vars(hookspecs).items():
        if name.startswith("qmlx_"):
            members[name] = list(inspect.signature(hook).parameters)
    return members


def collect_reports(server, directory):
    """The key paths of each route and command, and the samples of the metrics.

    `server` has `SERVER_FLAGS`, and `DELAYED_PREFILL` as a drop-in in `directory`.
    """
    request_log = _run_cold_turn(server, directory)
    with_config = ("--config", directory / "qmlx.toml")
    (directory / "system.md").write_text(ScriptedChat(server).generate_text(200))
    reports = {f"/qmlx/{name}": fetch_report(server, name) for name in ("status", "why")}
    families = text_string_to_metric_families(http_get(server, "/qmlx/metrics").body)
    samples = {
        f"{sample.name}{sorted(sample.labels.items())}"
        for family in families
        for sample in family.samples
    }
    for name, *options in (
        ("status",),
        ("why", "--fix"),
        ("hooks",),
        ("warm", directory / "system.md"),
        ("cache ls", *with_config),
        ("cache unpin", "--dry-run", *with_config),
        ("cache prune", "--dry-run", *with_config),
        ("cache prune --hosts", "--dry-run"),
        ("cache clear", "--dry-run", *with_config),
    ):
        reports[name] = json.loads(
            run_command(server.home, *name.split(), *options, "--json").stdout
        )
    lint_result = run_command(
        server.home, request_log, "--output-format", "json", program="qmlx-lint"
    )
    reports["qmlx-lint"] = json.loads(lint_result.stdout)
    reports["/qmlx/status, busy"] = _get_work_in_progress(server, directory)
    key_paths = {name: sorted(list_key_paths(value)) for name, value in reports.items()}
    return key_paths | {"/qmlx/metrics": sorted(samples)}


def _run_cold_turn(server, directory):
    """Cause a cold turn and a rejected request. Return the path of a log of the chat requests."""
    chat, request_log = ScriptedChat(server, system=1100), directory / "requests.jsonl"
    rules, lines = chat.messages[0]["content"], []
    for request_id in (1, 2):
        chat.messages[0]["content"] = f"request_id: {request_id}\n{rules}"
        lines.append(json.dumps({"messages": chat.add_user_message()}))
        chat.request_reply()
    request_log.write_text("\n".join(lines))
    try:
        server.stream_chat([{"role": "narrator", "content": "Once."}])
    except ServerError:
        return request_log
    raise AssertionError("the server accepted an unknown role")


def _get_work_in_progress(server, directory):
    def get_status():
        return json.loads(http_get(server, "/qmlx/status").body)

    (directory / "delay").touch()
    with closing(
        server.send_request(
            server.build_body(ScriptedChat(server, system=4000, seed=1).add_user_message())
        )
    ):
        active = wait_until(lambda: [row for row in get_status()["active"] if row["read_tokens"]])
    idle = wait_until(lambda: get_status()["idle"])
    (directory / "delay").unlink()
    return {"active": active, "idle": idle}
