"""The first cold turn after a restart is diagnosed from a turn record."""

import json

import numpy as np

from qmlx_plugins.builtin.stability.diagnosis import diagnose_cold_turn
from qmlx_plugins.builtin.stability.turn_records import TurnRecordStore
from qmlx_plugins.config.schema import StabilityConfig
from qmlx_plugins.store.directories import create_private_directory
from qmlx_plugins.store.record_files import get_record_files
from qmlx_plugins.types import Request, Turn
from tests.support.request_builders import (
    build_assistant_message,
    build_system_message,
    build_user_message,
)

# Do not edit the text: a stored key and hash below are derived from it.
QUESTION = build_user_message("Mend the build, please. " * 80)


def create_turn(*messages):
    """Return a turn whose tokens are the code points of its messages."""
    tokens = np.array([ord(c) for message in messages for c in message["content"]])
    request = Request(list(messages))
    return Turn(1, request, tokens=tokens, prompt_tokens=len(tokens), first_token_seconds=1)


def diagnose_from_record(store_directory, next_turn):
    return diagnose_cold_turn(
        TurnRecordStore(store_directory).find_previous_turn(next_turn), next_turn, StabilityConfig()
    )


def test_a_changed_listing_is_quoted_and_the_question_is_not_stored(tmp_path):
    history = [build_assistant_message("Noted."), QUESTION]
    TurnRecordStore(tmp_path).save_turn(
        create_turn(build_system_message(), build_user_message("Files:\na.py"), *history),
        StabilityConfig(),
    )
    get_record_files(tmp_path).flush()
    (record,) = tmp_path.rglob("turns-v1/*")
    assert "the build" not in record.read_text()
    history += [build_assistant_message("Done."), build_user_message("New text. " * 500)]
    cold = diagnose_from_record(
        tmp_path,
        create_turn(build_system_message(), build_user_message("Files:\na.py\nb.py"), *history),
    )
    assert (cold.message, cold.new_text, cold.setting) == (1, "b.py", "append_only = true")
    assert len(QUESTION["content"]) < cold.lost_tokens < len(QUESTION["content"]) + 100


def test_a_record_in_the_first_format_is_read(tmp_path):
    record = {
        "model": "",
        "settings": '{"drop_lines":[],"pin_lines":[],"sort_tools":false}',
        "prompt_tokens": 1940,
        "read_tokens": 1940,
        "head": {
            "tools": [],
            "system": [["system", "Today is 2031-01-05.", [], "", ""]],
            "history": [],
        },
        "history": [8776685307297388020],
        "blocks": [0],
    }
    (
        create_private_directory(tmp_path, "turns-v1") / "3694b72779bc670c61911a4ca995ccfa"
    ).write_text(json.dumps(record))
    next_turn = create_turn(
        build_system_message("Today is 2031-01-06."),
        QUESTION,
        build_assistant_message("Done."),
        build_user_message("Thanks."),
    )
    cold = diagnose_from_record(tmp_path, next_turn)
    assert (cold.kind, cold.code, cold.old_text) == ("prompt", "QL303", "Today is 2031-01-05.")
