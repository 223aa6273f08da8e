"""The agent profiles, and the parts of `connect` that need no server."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from qmlx_plugins.agents.profile import Endpoint, load_profiles
from qmlx_plugins.cli.common import CommandError
from qmlx_plugins.cli.connect import select_context_window
from qmlx_plugins.hosts.common.context_window import read_context_window

PROFILES = load_profiles()
ENDPOINT = Endpoint("http://127.0.0.1:8123", 'org/{a} "b".5', 123_456, "secret-key")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}


@pytest.mark.parametrize("profile", PROFILES.values(), ids=list(PROFILES))
def test_launch_has_the_endpoint_and_no_api_key_in_its_arguments(profile, tmp_path):
    launch = profile.create_launch(ENDPOINT, tmp_path, ["{file}"])
    text = repr(launch) + "".join(path.read_text() for path in tmp_path.iterdir())
    for expected in (ENDPOINT.url, "org/{a}", "123456", ENDPOINT.api_key):
        assert expected in text
        assert expected in profile.format_instructions(ENDPOINT)
    assert ENDPOINT.api_key not in " ".join(launch.arguments)
    assert "{file}" in launch.arguments


def test_codex_overrides_equal_its_permanent_settings_and_follow_a_subcommand(tmp_path):
    profile = PROFILES["codex"]
    arguments = profile.create_launch(ENDPOINT, tmp_path, ["exec", "--", "-x"]).arguments
    assert (arguments[0], arguments[-2:]) == ("exec", ["--", "-x"])
    settings = tomllib.loads("\n".join(arguments[2:-2:2]))
    assert settings == tomllib.loads(profile.files[0].format_content(ENDPOINT.get_placeholders()))
    assert (settings["model"], settings["model_context_window"]) == (ENDPOINT.model, 123_456)


def test_claude_code_variables_are_strings():
    (file,) = PROFILES["claude-code"].files
    variables = json.loads(file.format_content(ENDPOINT.get_placeholders()))["env"]
    assert {type(value) for value in variables.values()} == {str}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"max_position_embeddings": 1000}, 1000),
        ({"max_position_embeddings": 5, "text_config": {"max_position_embeddings": 1000}}, 1000),
        ({"n_positions": 1000, "rope_scaling": None}, 1000),
        ({"max_position_embeddings": 1000, "rope_scaling": YARN}, 4000),
        ({"max_position_embeddings": 5000, "rope_parameters": YARN}, 5000),
        ({}, None),
    ],
)
def test_read_context_window(config, expected):
    assert read_context_window(config) == expected


def create_report(model_window, memory_window):
    scheduler = {"max_prompt_tokens": memory_window}
    return {"model": {"context_window": model_window}, "scheduler": scheduler}


@pytest.mark.parametrize(
    ("model_window", "memory_window", "requested_window", "expected", "source"),
    [
        (8000, None, None, 8000, "the model's"),
        (8000, 9000, 10_000, 8000, "the model's"),
        (8000, 5000, None, 5000, "memory holds (the model's is 8,000)"),
        (None, 5000, 4000, 4000, "--context-window"),
    ],
)
def test_smallest_limit_is_the_window(
    model_window, memory_window, requested_window, expected, source
):
    report = create_report(model_window, memory_window)
    window, description = select_context_window(report, requested_window)
    assert window == expected
    assert description.endswith(source)


def test_unknown_or_empty_window_is_an_error():
    with pytest.raises(CommandError, match="--context-window"):
        select_context_window(create_report(None, 5000), None)
    with pytest.raises(CommandError, match="holds only 0 tokens"):
        select_context_window(create_report(8000, 0), None)


def test_documentation_matches_the_profiles():
    page = (Path(__file__).parents[2] / "docs/guide/clients.md").read_text()
    rows = dict(re.findall(r"^\| `([a-z-]+)` \| (\d.*)$", page, re.MULTILINE))
    assert sorted(rows) == list(PROFILES)
    for name, profile in PROFILES.items():
        paths = [file.path for file in profile.files]
        for expected in (profile.tested_version, profile.install_command, *paths):
            assert expected in rows[name]
