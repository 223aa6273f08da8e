"""Loading plugins, and isolating their errors."""

import copy
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from qmlx_plugins.config import BUILTINS
from qmlx_plugins.engine.policy import Policy
from qmlx_plugins.plugins import guard
from qmlx_plugins.plugins.manager import PluginRegistry, load_lint_rules
from qmlx_plugins.plugins.plugin import MAX_TIMEOUTS
from qmlx_plugins.plugins.runtime import Runtime
from qmlx_plugins.types import Entry, Mark, Prompt, Request, Turn, Write
from tests.support.helpers import wait_until

pytestmark = [
    pytest.mark.every_python,
    pytest.mark.logged_error("plugin (bad|broken|gated|mine|stuck|mutator) "),
]

IMPORTS = "from qmlx_plugins import hookimpl\nfrom qmlx_plugins.types import *\n"


def build_hook(signature, body):
    return f"@hookimpl\ndef qmlx_{signature}:\n{textwrap.indent(body, '    ')}\n"


def build_stop_hook(word):
    return build_hook("prepare_request(request)", f"request.stop.append({word!r})")


def create_request():
    return Request([{"role": "user", "content": "Hello"}], [{"type": "function"}])


def prepare_request(plugins):
    plugins.hook.qmlx_prepare_request(request=(edited := create_request()))
    return edited


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "hooks").mkdir()
    return tmp_path / "hooks"


@pytest.fixture
def load(directory):
    """Writes drop-ins and loads them, after the built-ins."""
    plugins = PluginRegistry()

    def load(disabled=(), **sources):
        for name, source in sources.items():
            (directory / f"{name}.py").write_text(IMPORTS + source)
        plugins.load_plugins(BUILTINS, [directory], disabled)
        return plugins

    return load


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """Lays out a distribution as an installer does."""

    def install(name, target, source):
        info = tmp_path / f"site/{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[qmlx_plugins]\n{name} = {target}\n")
        (info.parent / f"{name}.py").write_text(IMPORTS + source)
        monkeypatch.syspath_prepend(info.parent)

    return install


def test_drop_ins_run_before_packages_and_each_can_be_disabled(load, install_package):
    install_package("as_module", "as_module", build_stop_hook("module"))
    plugins = load(
        a=build_stop_hook("a"), b=build_stop_hook("b"), _private=build_stop_hook("private")
    )
    assert prepare_request(plugins).stop == ["b", "a", "module"]
    assert [p.origin for p in plugins.active[-3:]] == ["entry point", "drop-in", "drop-in"]
    assert prepare_request(load(disabled=["b", "as_module"])).stop == ["a"]
    assert not load(disabled=["interrupt"]).has_implementation("qmlx_keep_interrupted")


def test_an_entry_point_may_name_a_class_and_a_broken_one_is_skipped(load, install_package):
    method = build_hook("prepare_request(self, request)", "request.stop.append('class')")
    install_package(
        "as_class", "as_class:Plugin", "class Plugin:\n" + textwrap.indent(method, "    ")
    )
    install_package("broken", "broken", "import a_missing_dependency")
    plugins = load()
    assert prepare_request(plugins).stop == ["class"]
    (broken,) = (plugin for plugin in plugins.active if plugin.error_count)
    assert "a_missing_dependency" in broken.last_error


def test_naming_a_plugin_twice_runs_it_once(directory):
    file = directory / "a.py"
    file.write_bytes((IMPORTS + build_stop_hook("a")).replace("\n", "\r\n").encode("utf-8-sig"))
    plugins = PluginRegistry()
    plugins.load_plugins(
        ["eviction", "eviction"], [directory, file, directory / "../hooks"], ["interrupt"]
    )
    assert [plugin.name for plugin in plugins.active] == ["eviction", "a"]
    assert prepare_request(plugins).stop == ["a"]


def test_a_plugin_keeps_its_state_until_its_own_file_changes(load):
    counter = "seen = []\n" + build_hook("lint_rules()", "seen.append(1)\nreturn [len(seen)]")
    assert load(counter=counter).hook.qmlx_lint_rules() == [[1]]
    assert load(other=build_stop_hook("x")).hook.qmlx_lint_rules() == [[2]]
    assert load(counter=counter + "\n").hook.qmlx_lint_rules() == [[1]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def (", "SyntaxError: invalid syntax (bad.py, line 3)"),
        ("raise SystemExit(1)", "SystemExit"),
        (build_hook("turn_end(turn)", "pass"), "did you mean 'qmlx_turn_ended'"),
        ("def qmlx_turn_end(turn): pass", "did you mean 'qmlx_turn_ended'"),
        ("def qmlx_turn_ended(turn): pass", "lacks the @hookimpl decorator"),
        (build_hook("turn_ended(request)", "pass"), "request"),
        (build_hook("turn_ended(turn=None)", "pass"), "write it as qmlx_turn_ended(turn)"),
        (build_hook("turn_ended(*, turn)", "pass"), "write it as qmlx_turn_ended(turn)"),
        (build_hook("turn_ended(turn)", "yield"), "plain function"),
        ("@hookimpl\nasync def qmlx_turn_ended(turn): pass", "plain function"),
    ],
)
def test_a_plugin_that_cannot_load_is_named_and_the_rest_work(load, caplog, source, message):
    plugins = load(bad=source, good=build_stop_hook("good"))
    bad = plugins.active[-2]
    assert (bad.error_count, bad.hooks) == (1, [])
    assert message in bad.last_error
    assert "plugin bad failed in loading" in caplog.text
    assert prepare_request(plugins).stop == ["good"]
    assert load().active[-2].error_count == 1
    assert load(bad=build_stop_hook("fixed")).active[-2].last_error == ""


@pytest.mark.parametrize(
    "body",
    [
        "request.messages[0]['content'] = 'half done'\nraise ValueError",
        "raise SystemExit",
        "import asyncio\nraise asyncio.CancelledError",
        "request.messages = None",
        "request.messages.clear()",
        "del request.messages",
        "request.messages.append('Hello')",
        "del request.messages[0]['role']",
        "request.messages[0]['content'] = 5",
        "request.messages[0]['content'] = [{'type': 'text'}]",
        "request.messages[0]['tool_calls'] = ['read']",
        "request.messages[0]['self'] = request.messages",
        "request.tools = {'name': 'read'}",
        "request.tools[0]['function'] = print",
        "request.stop = 'END'",
        "request.stop.append('')",
        "return Request()",
    ],
)
def test_a_failed_edit_leaves_the_request_as_it_was(load, body):
    plugins = load(a=build_stop_hook("a"), bad=build_hook("prepare_request(request)", body))
    assert prepare_request(plugins) == Request(
        create_request().messages, create_request().tools, ["a"]
    )
    assert [plugin.name for plugin in plugins.active if plugin.error_count] == ["bad"]


def test_an_edit_that_the_template_refuses_is_discarded(load):
    def render_template(request):
        if any(message["role"] == "narrator" for message in request.messages):
            raise ValueError("Unexpected message role.")

    narrate = "request.messages.append({'role': 'narrator', 'content': 'Meanwhile'})"
    plugins = load(
        a=build_stop_hook("a"),
        bad=build_hook("prepare_request(request)", narrate),
        c=build_stop_hook("c"),
    )
    with guard.use_renderer(render_template):
        assert prepare_request(plugins) == Request(
            create_request().messages, create_request().tools, ["c", "a"]
        )
        assert "template refuses its edit: Unexpected" in plugins.active[-2].last_error
        plugins.hook.qmlx_prepare_request(request=Request([{"role": "narrator"}]))
    assert [plugin.error_count for plugin in plugins.active[-3:]] == [0, 1, 0]


GATED = "import threading\ngate = threading.Semaphore(0)\n" + build_hook(
    "prepare_request(request)", "gate.acquire()\nrequest.stop.append('gated')"
)


def test_a_blocked_plugin_is_suspended_until_it_returns(load):
    plugins = load(gated=GATED, good=build_stop_hook("good"))
    gated = plugins.active[-2]
    for timeout_count in range(1, MAX_TIMEOUTS + 1):
        wait_until(lambda: not gated.is_suspended)
        gated.time_limit = 0.01
        first = prepare_request(plugins)
        assert prepare_request(plugins).stop == ["good"]
        assert (gated.error_count, gated.build_report()["set_aside"]) == (timeout_count, True)
        gated.code.gate.release()
        wait_until(lambda: gated._timed_out_calls[-1].done())
        assert first.stop == ["good"]  # the edit after the timeout is discarded
    assert gated.is_suspended
    assert "did not return in 0.01 s" in gated.last_error
    assert prepare_request(load(gated=build_stop_hook("fixed"))).stop == ["good", "fixed"]


def test_a_drop_in_that_blocks_on_import_does_not_end_reloading(directory, config_file):
    config_file.write_text('[hooks]\npaths = ["hooks"]\ntime_limit = 0.02')
    runtime = Runtime(config_file)
    (directory / "stuck.py").write_text("import threading\nthreading.Event().wait()")
    runtime.reload_config()
    assert runtime.plugins.active[-1].last_error == "loading: it did not return in 0.2 s"
    config_file.write_text('[hooks]\npaths = ["hooks"]\n[stability]\nsort_tools = true')
    runtime.reload_config()
    assert runtime.config.stability.sort_tools


def test_any_plugin_can_explain_a_cold_turn(load):
    turn = Turn(1, create_request())
    for cold, errors in (("Cold('model', 900, 'Swapped.', 'Keep one.')", 0), ("'swapped'", 1)):
        plugins = load(mine=build_hook("turn_started(turn)", f"turn.cold = {cold}"))
        plugins.hook.qmlx_turn_started(turn=turn)
        assert (turn.cold.lost_tokens, plugins.active[-1].error_count) == (900, errors)


def test_an_invalid_request_is_not_counted_as_a_plugin_error(load):
    plugins = load(a=build_stop_hook("a"))
    plugins.hook.qmlx_prepare_request(request=Request([{"content": "no role"}]))
    assert plugins.active[-1].error_count == 0


@pytest.mark.parametrize("result", ["'yes'", "7", "[None]", "[Mark('end', 'system')]", "1 / 0"])
def test_after_an_invalid_result_the_built_ins_decide(load, result):
    entries = [Entry("disk", 1, 1.0), Entry("disk", 1, 2.0, unmatchable="it is torn")]
    prompt = Prompt(create_request(), 900, 0, 0, 890, [], None, 500, 0, 100)

    def collect_decisions(policy):
        turn = Turn(1, create_request(), outcome="interrupted")
        writes = [policy.allows_write(Write("periodic", keyed=keyed)) for keyed in (True, False)]
        plans = (
            policy.collect_marks(turn, prompt),
            policy.predict_prompts(turn),
            policy.keeps_interrupted(turn),
        )
        return writes, policy.rank_evictions(entries), plans

    expected = collect_decisions(Policy(load()))
    signatures = "allow_write(write) rank_eviction(entries) plan_checkpoints(prompt)"
    signatures += " predict_prompts(turn) keep_interrupted()"
    plugins = load(
        bad="".join(build_hook(signature, f"return {result}") for signature in signatures.split())
    )
    assert collect_decisions(Policy(plugins)) == expected
    assert plugins.active[-1].error_count == 6


def test_valid_results_are_used(load):
    policy = Policy(
        load(
            mine=build_hook(
                "rank_eviction(entries)", "return sorted(entries, key=lambda e: -e.nbytes)"
            )
            + build_hook(
                "plan_checkpoints(prompt)", "return [Mark(prompt.length // 2, 'boundary')]"
            )
            + build_hook("allow_write()", "return False")
        )
    )
    small, large = Entry("disk", 1, 1.0), Entry("disk", 9, 2.0)
    assert policy.rank_evictions([small, large]) == [large, small]
    assert Mark(450, "boundary") in policy.collect_marks(
        Turn(1, create_request()), Prompt(create_request(), 900, 0, 0, 890, [], None, 0, 0, 1)
    )
    assert not policy.allows_write(Write("periodic"))


def test_a_plugin_cannot_mutate_its_arguments(load):
    mutation = (
        "turn.tokens[:] = 0\nturn.request.messages.clear()\nturn.uid = None\nturn.cause = 'x'"
    )
    plugins = load(
        mutator=build_hook("turn_started(turn)", mutation)
        + build_hook("rank_eviction(entries)", "entries.pop().used_at = None")
    )
    turn, entry = Turn(1, create_request(), tokens=np.arange(3)), Entry("disk", 1, 1.0)
    before = copy.deepcopy(turn)
    plugins.hook.qmlx_turn_started(turn=turn)
    assert (turn.uid, turn.request, list(turn.tokens)) == (1, before.request, [0, 1, 2])
    assert turn.cause == "x"
    assert Policy(plugins).rank_evictions([entry]) == [entry]
    assert entry.used_at == 1.0


def test_an_error_is_logged_as_text_with_the_plugins_line(load, caplog):
    plugins = load(bad=build_hook("prepare_request(request)", "raise ValueError(request.client)"))
    plugins.hook.qmlx_prepare_request(request=Request(client="\x1b[2J\nuid=1 HIT"))
    assert r"bad failed in qmlx_prepare_request: ValueError: \x1b[2J\x0auid=1 HIT" in caplog.text
    assert 'bad.py", line 5' in caplog.text


def test_plugins_receive_the_config_at_startup_and_after_a_reload(directory, config_file):
    listener = build_hook("config_changed(config)", "seen.append(config.stability.sort_tools)")
    (directory / "a.py").write_text(f"{IMPORTS}seen = []\n{listener}")
    config_file.write_text('hooks.paths = ["hooks"]')
    runtime = Runtime(config_file)
    config_file.write_text('hooks.paths = ["hooks"]\nstability.sort_tools = true')
    runtime.reload_config()
    assert runtime.plugins.active[-1].code.seen == [False, True]


def test_lint_rules_come_from_the_configs_drop_ins(directory, config_file):
    for name in "ab":
        (directory / f"{name}.py").write_text(
            IMPORTS + build_hook("lint_rules()", f"return [{name!r}]")
        )
    config_file.write_text('[hooks]\npaths = ["hooks"]\ndisabled = ["b", "eviction"]')
    assert load_lint_rules(config_file) == (["a"], [])


def test_with_no_config_the_linter_imports_nothing_heavy(tmp_path):
    code = "import sys, qmlx_plugins.plugins.manager as p; p.load_lint_rules(None);"
    code += " print(*sys.modules)"
    env = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "QMLX_"))}
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=env | {"HOME": str(tmp_path)}
    )
    modules = set(output.decode().split())
    assert "pluggy" in modules
    assert not modules & {"pydantic", "numpy", "mlx", "watchdog", "typer"}
