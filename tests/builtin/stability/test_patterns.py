"""The timeout on `drop_lines` and `pin_lines` patterns."""

from qmlx_plugins.builtin.stability import Plugin, patterns
from qmlx_plugins.config import Config
from qmlx_plugins.support import problems
from qmlx_plugins.types import Request


def rewrite_system_prompt(plugin, system):
    request = Request([{"role": "system", "content": system}, {"role": "user", "content": "Hi"}])
    plugin.qmlx_prepare_request(request)
    return request.messages[0]["content"]


def test_a_pattern_that_times_out_is_disabled_and_the_others_still_apply(monkeypatch):
    monkeypatch.setattr(patterns, "TIMEOUT_SECONDS", 0.05)
    sentence = "You are a careful assistant who reads the code before changing it: always " * 40
    plugin = Plugin()
    slow_pattern = r"^(\w+\s?)+: \1\d+$"
    for key in ("drop_lines", "pin_lines"):
        settings = {"drop_lines": ["^id: "]}
        settings[key] = [slow_pattern, *settings.get(key, [])]
        plugin.qmlx_config_changed(Config(store={"restore": False}, stability=settings))
        for _ in range(2):
            assert rewrite_system_prompt(plugin, f"id: 7\n{sentence}") == sentence
        assert [
            text for text in problems.list_problems() if f"{key} pattern {slow_pattern!r}" in text
        ]
    nested_quantifier_settings = {"drop_lines": [r"^(\w+\s?)+: \d+$"]}
    plugin.qmlx_config_changed(
        Config(store={"restore": False}, stability=nested_quantifier_settings)
    )
    assert rewrite_system_prompt(plugin, f"message id: 7\n{sentence[:49]}") == sentence[:49]
    plugin.qmlx_config_changed(Config(store={"restore": False}))
    assert not [text for text in problems.list_problems() if "pattern" in text]
