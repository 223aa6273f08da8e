"""A program written for release 0.2.1 finds every name that it may use. Additions are allowed."""

import json
from pathlib import Path

import pytest

from tests.support import public_interface

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "data/interface-0.2.1"


def read_golden(name):
    return json.loads((GOLDEN_DIRECTORY / name).read_text())


@pytest.mark.every_python
@pytest.mark.parametrize(("name", "expected"), read_golden("types.json").items())
def test_types_and_hooks_keep_their_members_in_order(name, expected):
    members = public_interface.collect_types()[name]
    if isinstance(expected, dict):
        assert set(expected["values"]) <= set(members["values"])
    else:
        assert members[: len(expected)] == expected


@pytest.mark.mlx_lm  # the hosts share this code
def test_routes_and_commands_keep_their_keys(start_server, tmp_path):
    (tmp_path / "delayed.py").write_text(public_interface.DELAYED_PREFILL)
    server = start_server(*public_interface.SERVER_FLAGS, config="[hooks]\npaths = ['delayed.py']")
    reports = public_interface.collect_reports(server, tmp_path)
    missing = {name: {*keys} - {*reports[name]} for name, keys in read_golden("keys.json").items()}
    assert {name: keys for name, keys in missing.items() if keys} == {}
