"""Checkpoint positions and disk writes for a model with a large state."""

from dataclasses import replace
from itertools import pairwise
from random import Random
from types import SimpleNamespace

import pytest

from qmlx_plugins.builtin.hybrid_cache import PREAMBLE_BASE_TOKENS, Plugin
from qmlx_plugins.engine.host_chunks import HostChunkTracker
from qmlx_plugins.engine.prompt_layout import VARYING_PATTERN
from qmlx_plugins.engine.scheduler import prefill_timer
from qmlx_plugins.types import Prompt, Request, Turn
from qmlx_plugins.types.checkpoints import TAIL_TOKENS
from tests.support.agent import count_prefilled_tokens
from tests.support.harness import concatenate_tokens, generate_tokens

pytestmark = pytest.mark.usefixtures("heavy_state")


@pytest.mark.parametrize("seed", range(20))
def test_a_preamble_change_prefills_at_most_twice_the_tokens_after_it(seed):
    random = Random(seed)
    end = int(300 * 200 ** random.random())
    prompt = Prompt(Request(), end + 40, 0, 0, end + 35, [end], (end, end + 35), end, 0, 6250)
    chunk_ends = range(2048, end, 2048)
    prompt = replace(prompt, chunk_ends=chunk_ends, tools_end=random.randrange(end))
    marks = sorted({0, *(mark.position for mark in Plugin().qmlx_plan_checkpoints(prompt))})
    for position_before, position_after in pairwise(
        position for position in marks if position <= end
    ):
        assert end - position_before <= 2 * (end - position_after) + PREAMBLE_BASE_TOKENS
    assert len({mark for mark in marks if 0 < mark < end} - {*chunk_ends}) <= 6  # extra passes


@pytest.mark.parametrize(
    "line",
    [
        "You may write below /Users/ada/garden and nowhere else.",
        "Projet : /home/ada/jardin",
        "Work in /srv/garden.",
        "Work in ~/code/garden.",
        r"Root: C:\code\garden",
        "Heute ist der 4.1.2027.",
        "It is 2027-01-04.",
        "Mon Jan 04 2027",
        "Started at 09:41.",
        "Session 3f2b8c1e-77aa-4c1d-9e10-0123456789ab",
        "message_id: 17",
    ],
)
def test_a_second_project_resumes_at_the_first_varying_line(agent, line):
    client = agent()
    rules, closing = client.generate_text(300), client.generate_text(24)
    for text in (line, "Another project."):
        client.messages = [{"role": "system", "content": f"{rules}\n{text}\n{closing}"}]
        client.add_user_message()
        turn = client.run_verified_turn(idle=False)
    assert turn.stored_tokens - turn.cached_tokens <= 2


def test_plain_rules_have_no_varying_line():
    rules = "Use and/or, a 3:1 ratio, src/tmp/a.py, Python 3.11.4 or a facade. May be valid: yes."
    assert not VARYING_PATTERN.search(rules)


def test_each_recent_question_of_a_loaded_conversation_can_be_replaced(agent):
    client = agent(store="")
    for _ in range(5):
        client.add_user_message(tokens=200)
        client.messages.append({"role": "assistant", "content": client.generate_text(100)})
    client.add_user_message()
    client.run_turn()
    client.harness.simulate_crash()
    for index in (9, 7, 5):
        del client.messages[index:]
        client.add_user_message()
        assert count_prefilled_tokens(client.run_verified_turn()) <= 30


def test_a_paragraph_appended_to_the_preamble_resumes_near_its_end(agent):
    client = agent()
    rules = client.generate_text(600)
    for mode in ("", "\n\nPlan mode is on."):
        client.messages = [{"role": "system", "content": rules + mode}]
        client.add_user_message()
        turn = client.run_verified_turn(idle=False)
    assert turn.stored_tokens - turn.cached_tokens <= 64


def test_text_appended_to_a_long_message_resumes_near_its_end(agent):
    client = agent()
    client.add_user_message(tokens=600)
    client.run_turn()
    client.messages.pop()
    client.messages[-1]["content"] += " And the tests?"
    assert count_prefilled_tokens(client.run_verified_turn()) <= 64


@pytest.mark.parametrize("hooks", ["", '[hooks]\nenabled = ["hybrid_cache"]'])
def test_a_crash_between_turns_loses_nothing(agent, hooks):
    client = agent(store="", config=hooks)
    for _ in range(3):
        client.add_user_message(tokens=200)
        client.run_turn()
    client.drain_idle_work()
    client.harness.simulate_crash()
    client.add_user_message()
    assert count_prefilled_tokens(client.run_verified_turn()) <= (100 if hooks else 30)


def test_a_quick_tool_loop_writes_few_states_and_keeps_its_last_steps(agent):
    client = agent(store="")
    client.add_user_message(tokens=400)
    client.run_turn(call=True, idle=False)
    before = len(client.harness.list_files("state"))
    for _ in range(6):
        client.run_turn(call=True, idle=False)
    assert len(client.harness.list_files("state")) - before <= 1

    del client.messages[-8:]
    client.messages[-1]["content"] = "[cleared]"
    assert count_prefilled_tokens(client.run_verified_turn(idle=False)) <= 200


def test_a_short_warm_turn_is_split_only_before_its_last_token(agent):
    client = agent()
    client.result_tokens = 12
    client.add_user_message(tokens=400)
    client.run_turn()
    for call in (False, True):
        client.add_user_message()
        turn = client.run_turn(call=call)
        assert client.split_positions == [turn.prompt_tokens - 1]
    turn = client.run_verified_turn()
    assert client.split_positions == [turn.prompt_tokens - 1]


def test_a_small_prompt_is_cached_in_memory_only(agent):
    client = agent(store="")
    for _ in range(2):
        del client.messages[1:]
        client.add_user_message()
        turn = client.run_verified_turn(tools=None)
    assert count_prefilled_tokens(turn) <= 30
    client.harness.restart_engine()
    assert client.harness.list_files() == []


def test_a_batched_prefill_divides_its_time_by_token_count(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(prefill_timer, "time", clock)
    timer, turns = prefill_timer.PrefillTimer(), [Turn(uid, Request()) for uid in range(3)]
    for now in (14, 18):  # noqa: B007 (two passes of 4 s over the first two prompts)
        timer.record_chunk(turns[0], 300, began=10)
        timer.record_chunk(turns[1], 100, began=10)
    now = 31
    timer.record_chunk(turns[2], 100, began=30)
    assert [turn.prefill_seconds for turn in turns] == [6, 2, 1]
    assert [(turn.wait_seconds, turn.waited_for) for turn in turns] == [(2, 1), (6, 0), (0, None)]


def test_chunks_are_counted_from_where_the_host_would_resume():
    tracker, first = HostChunkTracker(), generate_tokens(0, 3000)
    assert tracker.compute_chunk_ends(first, 2995, 2048) == [2048]
    end = 2995 - TAIL_TOKENS
    assert tracker.compute_chunk_ends(
        concatenate_tokens(first, generate_tokens(1, 3000)), 5995, 512
    ) == [2048, end, end + 2048]
    assert tracker.compute_chunk_ends(
        concatenate_tokens(first[:2500], generate_tokens(2, 4000)), 6495, 2048
    ) == [2048, 4096, 6144]
    ambiguous_ends = tracker.compute_chunk_ends(
        concatenate_tokens(first[:2970], generate_tokens(3, 2500)), 5465, 2048
    )
    assert ambiguous_ends == [2048, end, 4096, end + 2048]
