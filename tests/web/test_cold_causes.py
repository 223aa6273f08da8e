"""Grouping cold turns by cause, and writing the setting for one."""

import codecs
import stat
import tomllib

import pytest

from qmlx_plugins.config.editing import add_settings
from qmlx_plugins.config.loading import load_config
from qmlx_plugins.config.schema import StabilityConfig
from qmlx_plugins.support.errors import ConfigError
from qmlx_plugins.types import Cold
from qmlx_plugins.web.cold_causes import MAX_CAUSES, MAX_COLD_TURNS, ColdCauseTracker

APPEND_ONLY, PIN = "append_only = true", r"pin_lines = ['^Day \w+', 'a']"


def record_cold_turn(causes, lost_tokens, **fields):
    causes.record_turn(Cold("prompt", lost_tokens, "Changed.", "Fix.", **fields), {})


def test_causes_are_summed_ordered_and_kept_however_many_turns_follow():
    causes = ColdCauseTracker(StabilityConfig)
    for lost_tokens in (90_000, 30_000):
        record_cold_turn(
            causes,
            lost_tokens,
            code="QL306",
            setting=APPEND_ONLY,
            append_only_tokens=lost_tokens - 50,
        )
    for number in range(2 * MAX_CAUSES):
        record_cold_turn(causes, 300, code="QL313", subject=str(number))
        record_cold_turn(causes, 280, code="QL321")
    report = causes.build_report()
    totals = [
        (cause["code"], cause["count"], cause["lost_tokens"]) for cause in report["causes"][:2]
    ]
    assert totals == [("QL306", 2, 120_000), ("QL321", 400, 112_000)]
    assert (len(report["turns"]), len(report["causes"])) == (MAX_COLD_TURNS, MAX_CAUSES)
    assert report["append_only"] == {"setting": APPEND_ONLY, "in_force": False, "tokens": 119_900}


@pytest.mark.parametrize("setting", [APPEND_ONLY, "not TOML", "unknown = 1", "pin_lines = [7]"])
def test_a_setting_that_was_on_or_is_none_is_not_offered(setting):
    causes = ColdCauseTracker(lambda: StabilityConfig(append_only=True))
    record_cold_turn(causes, 900, setting=setting, append_only_tokens=800)
    (cause,) = causes.build_report()["causes"]
    assert (cause["setting"], cause["append_only_tokens"]) == (None, 0)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "# mine\n[store] # é\nrestore = false",
        "[stability] # one\nappend_only = false # two\npin_lines = [\n  'a', # three\n]\n[store]\n",
        "stability.sort_tools = true # dotted\n[store]\nrestore = false\n",
        "stability = { sort_tools = true } # inline\n",
    ],
)
def test_an_edit_keeps_the_rest_of_the_file(tmp_path, text, newline, mark):
    path = tmp_path / "qmlx.toml"
    path.write_bytes(mark + text.replace("\n", newline).encode())
    before = load_config(path)
    add_settings(path, [APPEND_ONLY, PIN])
    data, after = path.read_bytes(), load_config(path)
    assert sorted(after.stability.pin_lines) == [r"^Day \w+", "a"]
    assert after.stability.append_only
    assert (after.store, after.stability.sort_tools) == (before.store, before.stability.sort_tools)
    assert all(
        f"#{line.partition('#')[2]}".encode() in data for line in text.split("\n") if "#" in line
    )
    assert data.startswith(codecs.BOM_UTF8) == bool(mark)
    assert not text or data.count(b"\n") == data.count(newline.encode())
    add_settings(path, [APPEND_ONLY, PIN])
    assert path.read_bytes() == data


def test_a_link_stays_one_and_its_target_becomes_private(tmp_path):
    link, target = tmp_path / "qmlx.toml", tmp_path / "dotfiles" / "mine.toml"
    link.symlink_to(target)
    add_settings(link, [APPEND_ONLY])  # there is no file yet
    assert "# disk_limit" in target.read_text()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    target.chmod(0o644)
    add_settings(link, ["sort_tools = true"])
    assert tomllib.loads(target.read_text())["stability"] == {
        "append_only": True,
        "sort_tools": True,
    }
    assert (link.is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o600)
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize(
    ("text", "setting", "cause"),
    [
        ("[stability", APPEND_ONLY, "not valid TOML"),
        ("[store]\nrestor = true", APPEND_ONLY, "unknown key"),
        ("[store]", "pin_lines = ['(']", "was not changed.*not a regular expression"),
    ],
)
def test_a_bad_file_or_setting_changes_nothing(tmp_path, text, setting, cause):
    (path := tmp_path / "qmlx.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        add_settings(path, [setting])
    assert (path.read_text(), list(tmp_path.iterdir())) == (text, [path])
