"""Loading the config, and reloading it when it changes."""

import logging
import shutil
from pathlib import Path

import pytest

from qmlx_plugins.config import BUILTINS, Config, load_config
from qmlx_plugins.plugins.runtime import Runtime
from qmlx_plugins.support.errors import ConfigError
from qmlx_plugins.support.paths import CONFIG_VARIABLE, find_config, get_default_config_path
from tests.support.helpers import wait_until

GB = 10**9
HOOK = """
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_lint_rules():
    return [{!r}]
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in (CONFIG_VARIABLE, "XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def start_runtime():
    started = []

    def start_watched_runtime(path):
        started.append(Runtime(path))
        started[-1].start_watcher()
        return started[-1]

    yield start_watched_runtime
    for runtime in started:
        runtime.close()


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def format_limit(gigabytes):
    return f'[store]\ndisk_limit = "{gigabytes}GB"\n'


def wait_for_limit(runtime, gigabytes):
    return wait_until(lambda: runtime.config.store.disk_limit == gigabytes * GB, 20)


def list_lint_rules(runtime):
    return [answer for (answer,) in runtime.plugins.hook.qmlx_lint_rules()]


def test_the_flag_overrides_the_variable_and_the_working_directory_is_never_read(
    tmp_path, home, monkeypatch
):
    monkeypatch.chdir(write_file(tmp_path / "qmlx.toml", format_limit(1)).parent)
    assert find_config().is_relative_to(home)
    assert load_config(find_config()) == Config()
    assert Config().hooks.enabled == list(BUILTINS)
    monkeypatch.setenv(CONFIG_VARIABLE, "~/variable.toml")
    assert find_config() == home / "variable.toml"
    assert find_config(Path("flag.toml")) == Path.cwd() / "flag.toml"


def test_paths_are_relative_to_the_config(tmp_path, home, config_file):
    config = load_config(
        write_file(config_file, 'store.dir = "~/kv"\nhooks.paths = ["hooks/", "/a/b.py"]')
    )
    assert config.store.dir == home / "kv"
    assert config.hooks.paths == [tmp_path / "hooks", Path("/a/b.py")]


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [("20GB", 20 * GB), ("20 gb", 20 * GB), ("20G", 20 * GB), (" 1.5 GiB ", 3 << 29), ("0GB", 0)],
)
def test_sizes(config_file, size, nbytes):
    assert (
        load_config(write_file(config_file, f'store.disk_limit = "{size}"')).store.disk_limit
        == nbytes
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_bom_and_line_endings_change_nothing(config_file, newline, encoding):
    config_file.write_bytes(format_limit(3).replace("\n", newline).encode(encoding))
    assert load_config(config_file).store.disk_limit == 3 * GB


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'store.disk_limt = "1GB"',
            "store.disk_limt: unknown key; did you mean 'store.disk_limit'",
        ),
        ('disk_limit = "1GB"', "did you mean 'store.disk_limit'"),
        ('hooks.Dir = "x"', "did you mean 'store.dir'"),
        ("[Store]", "Store: unknown key; did you mean 'store'"),
        ('hooks.enabled = ["hybrid-cache"]', "did you mean 'hybrid_cache'"),
        ('hooks.enabled = ["EVICTION"]', "did you mean 'eviction'"),
        (
            'hooks.disabled = ["evict"]',
            "hooks.disabled: no plugin 'evict'; did you mean 'eviction'",
        ),
        ('hooks.enabled = "eviction"', "hooks.enabled = 'eviction': write a list"),
        ('hooks.paths = ["qmlx.toml"]', "neither a .py file nor a directory"),
        ('store.restore = "false"', "store.restore = 'false': write true or false"),
        ("store = 1", "write it as a [section]"),
        ("store.disk_limit = 20", "then a unit"),
        ("store.disk_limit = false", "then a unit"),
        ("store.disk_limit = 0", "0 is ambiguous"),
        ('store.disk_limit = "1,5GB"', "no comma"),
        ('store.disk_limit = "1 500 MB"', "write a size"),
        ('store.memory_limit = "-1GB"', "write a size"),
        ('store.memory_limit = "8 gigs"', "write a size"),
        ('store.dir = ""', "not a path"),
        ("store.dir = 3", "write a path in quotes"),
        ('store.dir = "$HOME/kv"', "variables are not expanded"),
        ('store.dir = "~no-such-user/kv"', "no home directory"),
        ('stability.drop_lines = ["("]', "not a regular expression"),
        ("[store]\ndir = kv", "not valid TOML: Invalid value (at line 2"),
        ('"\\u001b[2J" = 1', r"\x1b[2J: unknown key"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * (2 << 20), "larger than 1 MiB", id="huge"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(config_file, text, message):
    with pytest.raises(ConfigError) as error:
        Runtime(write_file(config_file, text))
    assert str(error.value).startswith(f"{config_file}: ")
    assert message in str(error.value)


def test_a_file_that_cannot_be_read(tmp_path, config_file):
    with pytest.raises(ConfigError, match="No such file"):
        load_config(config_file)
    with pytest.raises(ConfigError, match="Is a directory"):
        load_config(tmp_path)
    config_file.write_text(format_limit(1), encoding="utf-16")
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load_config(config_file)
    get_default_config_path().parent.mkdir(parents=True)
    get_default_config_path().symlink_to("gone.toml")
    with pytest.raises(ConfigError, match="No such file"):
        load_config(get_default_config_path())


def test_in_place_writes_and_saves_by_rename(start_runtime, tmp_path, config_file):
    runtime = start_runtime(write_file(config_file, format_limit(1)))
    write_file(config_file, format_limit(2))
    assert wait_for_limit(runtime, 2)
    write_file(tmp_path / "qmlx.toml.new", format_limit(3)).replace(config_file)
    assert wait_for_limit(runtime, 3)
    config_file.rename(tmp_path / "qmlx.toml~")  # as Vim saves
    write_file(config_file, format_limit(4))
    assert wait_for_limit(runtime, 4)


def test_a_config_in_a_large_directory_is_polled_instead_of_watched(
    start_runtime, tmp_path, config_file
):
    small = start_runtime(write_file(tmp_path / "alone/qmlx.toml", format_limit(1)))
    assert len(small._watcher._observer.emitters) == 1
    (tmp_path / "Library/a/b/c/d").mkdir(parents=True)
    runtime = start_runtime(write_file(config_file, format_limit(1)))
    assert not runtime._watcher._observer.emitters
    write_file(config_file, format_limit(2))
    assert wait_for_limit(runtime, 2)


def test_symlinks(start_runtime, tmp_path, config_file):
    write_file(tmp_path / "one/qmlx.toml", format_limit(1))
    (tmp_path / "current").symlink_to("one")
    config_file.symlink_to("current/qmlx.toml")
    runtime = start_runtime(config_file)
    write_file(tmp_path / "one/qmlx.toml", format_limit(2))
    assert wait_for_limit(runtime, 2)

    write_file(tmp_path / "two/qmlx.toml", format_limit(3))
    (tmp_path / "next").symlink_to("two")
    (tmp_path / "next").replace(tmp_path / "current")
    assert wait_for_limit(runtime, 3)
    write_file(tmp_path / "two/qmlx.toml", format_limit(4))
    assert wait_for_limit(runtime, 4)


def test_a_file_and_directory_that_are_created_later(start_runtime):
    runtime = start_runtime(None)
    write_file(get_default_config_path(), format_limit(1))
    assert wait_for_limit(runtime, 1)
    shutil.rmtree(get_default_config_path().parent)
    assert "No such file" in wait_until(lambda: runtime.problem)
    write_file(get_default_config_path(), format_limit(2))
    assert wait_for_limit(runtime, 2)


@pytest.mark.parametrize(
    ("text", "expected_problem"),
    [
        ("[store", "not valid TOML"),
        ("", "empty"),
        ("# Settings, cut short", "empty"),
        ('hooks.disabled = ["nothing"]', "no plugin 'nothing'"),
        (None, "No such file"),
    ],
)
def test_a_bad_save_keeps_the_last_good_config(config_file, caplog, text, expected_problem):
    runtime = Runtime(write_file(config_file, format_limit(500)))
    valid_config, plugins = runtime.config, runtime.plugins.active
    config_file.unlink() if text is None else write_file(config_file, text)
    runtime.reload_config()
    assert runtime.config is valid_config
    assert runtime.plugins.active == plugins
    assert expected_problem in runtime.problem
    assert expected_problem in caplog.text

    write_file(config_file, "[store]")
    runtime.reload_config()
    assert (runtime.config.store.disk_limit, runtime.problem) == (None, "")


def test_keys_that_need_a_restart_are_reported_and_the_rest_apply(config_file, caplog):
    runtime = Runtime(write_file(config_file, format_limit(500)))
    write_file(config_file, format_limit(2) + "restore = false")
    runtime.reload_config()
    assert (runtime.config.store.restore, runtime.config.store.disk_limit) == (True, 2 * GB)
    assert runtime.problem == "store.restore: a change needs a restart"
    assert runtime.problem in caplog.text


def test_the_limit_for_a_new_directory_does_not_shrink_the_old_one(config_file):
    runtime = Runtime(write_file(config_file, format_limit(500)))
    before = runtime.config.store
    write_file(config_file, format_limit(1) + 'dir = "small-disk"')
    runtime.reload_config()
    assert runtime.config.store == before
    assert runtime.problem == "store.dir, store.disk_limit: a change needs a restart"


@pytest.mark.logged_error("plugin mine failed in loading")
def test_drop_ins_are_added_reloaded_and_removed(start_runtime, tmp_path, config_file):
    runtime = start_runtime(write_file(config_file, "[hooks]"))
    write_file(config_file, 'hooks.paths = ["later/hooks"]')
    wait_until(lambda: runtime.config.hooks.paths)
    file = write_file(tmp_path / "later/hooks/mine.py", HOOK.format("a"))
    wait_until(lambda: list_lint_rules(runtime) == ["a"])
    write_file(file, HOOK.format("b"))
    wait_until(lambda: list_lint_rules(runtime) == ["b"])

    write_file(file, "def broken(")
    assert "SyntaxError" in wait_until(lambda: runtime.plugins.active[-1].last_error)
    assert list_lint_rules(runtime) == ["b"]

    write_file(config_file, "[broken")
    write_file(file, HOOK.format("c"))
    wait_until(lambda: list_lint_rules(runtime) == ["c"])
    file.unlink()
    wait_until(lambda: list_lint_rules(runtime) == [])


def test_other_files_cause_no_reload(start_runtime, tmp_path, config_file, caplog):
    caplog.set_level(logging.INFO)
    start_runtime(write_file(config_file, format_limit(1)))
    write_file(tmp_path / "unrelated.py", "")
    config_file.read_text()
    write_file(config_file, format_limit(2))
    wait_until(lambda: "reloaded" in caplog.text)
    write_file(config_file, "[broken")
    wait_until(lambda: "last good" in caplog.text)
    assert caplog.text.count("reloaded") == 1
