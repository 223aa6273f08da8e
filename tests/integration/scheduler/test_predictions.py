"""Learned transforms through a real server, compared with a cold one."""

import re

import pytest

from tests.support import compactions
from tests.support.helpers import ScriptedChat, assert_matches_cold, wait_until
from tests.support.recording_server import get_status

pytestmark = [pytest.mark.every_lane]

WARM_TOKENS = 100
BUILDERS = (compactions.build_summary_under_other_system, compactions.build_transcript_summary)
# In production, these delays prevent a prefill from starting during a short pause. The write budget
# grows with earlier writes, which a conversation this quick may not have finished.
NO_DELAY = """
from qmlx_plugins.builtin.prefill_ahead.predictors import learned_transform
from qmlx_plugins.engine.idle import idle_scheduler, prediction_budget

learned_transform.DELAY_SECONDS = idle_scheduler.SAVE_DELAY_SECONDS = 0.3
prediction_budget.INITIAL_STATE_COUNT = 64
"""


def run_conversation(server, seed):
    chat = ScriptedChat(server, system=100, seed=seed)
    chat.add_user_message(120)
    chat.call_tool(120)
    chat.request_reply()
    chat.ask_question(120)
    return chat


def count_predictions(server):
    """Return how many transformed prompts were prefilled after the latest turn."""
    *_, uid, later_log = re.split(r"uid=(\d+) (?:HIT|MISS) ", server.log)
    return later_log.count(f"after uid={uid} prefilled transform")


@pytest.mark.long("text")
def test_summary_requests_are_warm_after_a_restart(start_server, cold_server, tmp_path):
    (tmp_path / "no_delay.py").write_text(NO_DELAY)
    server = start_server(config='[hooks]\npaths = ["no_delay.py"]')
    chat = run_conversation(server, seed=1)
    for build_request in BUILDERS:
        messages, tools = build_request(chat.messages)
        assert server.stream_chat(messages, tools=tools, final=True).cached_tokens < WARM_TOKENS
    wait_until(lambda: len(get_status(server)["ahead"]["transforms"]) == len(BUILDERS))
    server.restart()

    chat = run_conversation(server, seed=2)
    wait_until(lambda: count_predictions(server) == len(BUILDERS))
    for build_request in BUILDERS:
        messages, tools = build_request(chat.messages)
        reply = assert_matches_cold(server, cold_server, messages, tools=tools)
        assert reply.prompt_tokens - reply.cached_tokens <= WARM_TOKENS < reply.cached_tokens

    def list_transforms():
        return get_status(server)["ahead"]["transforms"]

    wait_until(lambda: [transform["hits"] for transform in list_transforms()] == [1, 1])
    assert all(transform["idle_tokens"] > WARM_TOKENS for transform in list_transforms())
