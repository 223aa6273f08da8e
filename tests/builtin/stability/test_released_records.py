"""Records written by release 4303270 open whole and are used. Never regenerate the fixture.

`next_requests.json` has the next request of each recorded conversation, and under `released` the
result that the release gave for it. A test fails here if a stored key, hash or field changes.
"""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from qmlx_plugins.builtin.records import RecordStore
from qmlx_plugins.builtin.stability import Plugin
from qmlx_plugins.builtin.stability.history import RenderingRecord
from qmlx_plugins.builtin.stability.pins import LinesByPattern
from qmlx_plugins.builtin.stability.turn_records import TurnRecord
from qmlx_plugins.config import Config
from qmlx_plugins.store.record_files import get_record_files
from qmlx_plugins.types import Request, Turn

FIXTURE = Path(__file__).parents[2] / "data" / "records-v1"
CASES = json.loads((FIXTURE / "next_requests.json").read_text())
RECORD_TYPES = {
    "notes": list[RenderingRecord],
    "preambles": str,
    "pins": LinesByPattern,
    "turns": TurnRecord,
}


@pytest.fixture
def store_directory(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "qmlx-store.noindex")
    yield tmp_path
    get_record_files(tmp_path).flush()


def start_turn(store_directory, case, **request_fields):
    """The fixture's tokens are the code points of the messages as JSON."""
    plugin = Plugin()
    plugin.qmlx_config_changed(Config(store={"dir": store_directory}, stability=case["settings"]))
    messages = copy.deepcopy(case["messages"])
    request = Request(messages, case["tools"], client="agent/1.0", **request_fields)
    plugin.qmlx_prepare_request(request)
    tokens = np.array([ord(c) for c in "".join(map(json.dumps, request.messages))], np.int32)
    turn = Turn(1, request, model="model-a", tokens=tokens, prompt_tokens=len(tokens))
    plugin.qmlx_turn_started(turn)
    return turn


@pytest.mark.parametrize("record_name", RECORD_TYPES)
def test_every_record_is_read_without_loss(store_directory, record_name):
    records = RecordStore(RECORD_TYPES[record_name], store_directory, record_name, 4096)
    paths = list((FIXTURE / f"{record_name}-v1").iterdir())
    assert paths
    for path in paths:
        value = records.get(path.name)
        assert value is not None
        records.put("copy", value)
        stored = get_record_files(store_directory).read_record(record_name, "copy")
        assert json.loads(stored) == json.loads(path.read_text())


@pytest.mark.parametrize("name", ["notes", "pins"])
def test_a_conversation_is_rendered_as_the_release_rendered_it(store_directory, name):
    request, expected = start_turn(store_directory, CASES[name]).request, CASES[name]["released"]
    assert request.messages == expected["messages"] != CASES[name]["messages"]
    assert request.rendered_tools == expected["rendered_tools"]


@pytest.mark.parametrize(
    "name", ["leaked_through_examples", "leaked_through_repetition", "user_text_in_system_note"]
)
def test_a_record_with_a_leak_is_not_used(store_directory, name):
    request = start_turn(store_directory, CASES[name]).request
    assert request.messages == CASES[name]["messages"] != CASES[name]["released"]["messages"]


@pytest.mark.parametrize("name", ["notes", "pins"])
def test_a_record_is_used_for_a_session_but_not_for_a_named_user(store_directory, name):
    for identity, expected in (
        ("header.x-session-id", CASES[name]["released"]),
        ("user", CASES[name]),
    ):
        request = start_turn(store_directory, CASES[name], identity={identity: "1"}).request
        assert request.messages == expected["messages"]


@pytest.mark.parametrize("name", ["turns_changed_date", "turns_evicted", "turns_edited_result"])
def test_a_cold_turn_is_diagnosed_from_its_turn_record(store_directory, name):
    cold = start_turn(store_directory, CASES[name]).cold
    assert [cold.kind, cold.code, cold.message, cold.lost_tokens] == CASES[name]["released"]["cold"]
