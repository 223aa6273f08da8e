"""A changed host either works or runs unpatched, and nothing undeclared is patched."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.helpers import (
    SLOW_DECODE_DROP_IN,
    ScriptedChat,
    assert_matches_cold,
    slow_down_replies,
    wait_until,
)
from tests.support.servers import Server

# A drop-in, loaded just before the host is patched. It adds an argument to each function whose
# wrapper declares that it passes arguments on, and lists the patches in the host's modules.
PATCH_RECORDER = """
import importlib, inspect, pathlib, sys, types
import wrapt
from qmlx_plugins import hookimpl
from qmlx_plugins.hosts.patching import patch_points

def append_line(filename, text):
    with pathlib.Path(__file__).with_name(filename).open("a") as out:
        print(text, file=out)

def apply_patches(*owners):
    for owner in owners:
        for name, point in patch_points._list_wrappers(type(owner)):
            def callee(function, _, args, kwargs, point=point):
                append_line("passed" if kwargs.pop("added", False) else "dropped", point.target)
                return function(*args, **kwargs)

            def caller(function, _, args, kwargs):
                return function(*args, **kwargs | {"added": True})

            wrapper = patch_points._bind_wrapper(getattr(owner, name), point)
            passes_on = point.signature.endswith("...")
            for layer in [callee, wrapper, caller] if passes_on else [wrapper]:
                wrapt.wrap_function_wrapper(*point.target.split(":"), layer)

patch_points.apply_patches = apply_patches

def is_plugin_code(value):
    while issubclass(type(value), (wrapt.FunctionWrapper, wrapt.BoundFunctionWrapper)):
        if is_plugin_code(value._self_wrapper):
            return True
        value = value.__wrapped__
    code = value if type(value) in (types.FunctionType, types.MethodType, type) else type(value)
    return str(getattr(code, "__module__", "")).startswith("qmlx_plugins")

def find_patched_attributes():
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("mlx", "mlx_lm", "mlx_vlm", "rapid_mlx", "uvicorn", "http"):
            classes = [v for v in list(vars(module).values()) if issubclass(type(v), type)]
            for owner in [module, *classes]:
                for key, value in list(vars(owner).items()):
                    if is_plugin_code(value):
                        yield owner, key, value

@hookimpl
def qmlx_turn_ended(turn):
    if turn.request.stop == ["list_patches"]:
        adapter = importlib.import_module("qmlx_plugins.hosts.ADAPTER")
        patch_classes = adapter.EntryPoint("", None).list_patch_classes()
        declared = set()
        required = patch_points.list_required_symbols(*patch_classes)
        declared_names = " ".join(f"{point.uses} {point.has}" for point in required).split()
        for point in patch_points.list_patch_points(*patch_classes):
            owner, key, _ = wrapt.resolve_path(*point.target.split(":"))
            declared.add(id(vars(owner).get(key)))
        lines = []
        for owner, key, value in find_patched_attributes():
            # A value that is not callable only has to be declared by name.
            is_declared = id(value) in declared if callable(value) else key in declared_names
            lines.append(f"{'declared' if is_declared else 'undeclared'} {owner.__name__}.{key}")
        append_line("patched", "\\n".join(lines))
"""

# The host's function takes one more argument, and its caller passes it.
CHANGED_HOST_SCRIPT = """
import importlib, inspect
owner = getattr(importlib.import_module("{0}"), "{1}")
original = getattr(owner, "{2}")

def changed(*args, added=None, **kwargs):
    return original(*args, **kwargs)

signature, added = inspect.signature(original), inspect.signature(changed).parameters["added"]
changed.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
changed.__wrapped__ = original
setattr(owner, "{2}", changed)
importlib.import_module("{3}").main()
"""
CHANGES = {
    "mlx-lm": ("mlx_lm.server", "ResponseGenerator", "_tokenize", "mlx_lm.server"),
    "rapid-mlx": ("rapid_mlx.scheduler", "Scheduler", "add_request", "rapid_mlx.cli"),
}


@pytest.mark.every_host
def test_wrappers_pass_arguments_on_and_all_are_declared(start_server, cold_server, host, tmp_path):
    (tmp_path / "patch_recorder.py").write_text(
        PATCH_RECORDER.replace("ADAPTER", host.replace("-", "_")) + SLOW_DECODE_DROP_IN
    )
    server = start_server(config='[hooks]\npaths = ["patch_recorder.py"]\ntime_limit = 60')
    chat = ScriptedChat(server, system=100)
    chat.ask_question()
    with slow_down_replies(tmp_path):
        server.stream_chat(chat.add_user_message(), disconnect_after=2)
        wait_until(lambda: " interrupted" in server.log)
    for options in ({}, {"seed": 1}):
        assert (
            assert_matches_cold(server, cold_server, chat.messages, **options).prefilled_tokens
            <= 64
        )
    server.stream_chat(chat.messages, stop=["list_patches"], max_tokens=1)
    server.stop()
    assert len(set((tmp_path / "passed").read_text().split())) > 10
    assert not (dropped := tmp_path / "dropped").exists(), set(dropped.read_text().split())
    patched = (tmp_path / "patched").read_text().splitlines()
    assert "declared BatchGenerator.next" in patched
    assert [line for line in patched if line.startswith("undeclared")] == []


def test_a_changed_host_runs_unpatched_and_logs_the_mismatch(host, model, cold_server, config_file):
    config_file.write_text("")
    _, owner, function, _ = change = CHANGES[host]
    program = [sys.executable, "-c", CHANGED_HOST_SCRIPT.format(*change)]
    server = Server(host.command, model, env={"QMLX_PLUGINS_CONFIG": str(config_file)})
    server.command = [*program, *host.command[1:]]
    with server:
        assert_matches_cold(server, cold_server, ScriptedChat(server, system=24).add_user_message())
        (line,) = [line for line in server.log.splitlines() if "NOT attached" in line]
        assert "ERROR" in line
        assert "uid=1 MISS" not in server.log
        environment = {k: v for k, v in os.environ.items() if "XDG_" not in k} | {
            "HOME": str(server.home)
        }
        command = [Path(sys.executable).with_name("qmlx-plugins"), "status"]
        status = subprocess.run(command, env=environment, capture_output=True, text=True)
    for text in (line, " ".join((status.stdout + status.stderr).split())):
        assert f"{host} {version(host)}" in text
        assert f"{owner}.{function}" in text
