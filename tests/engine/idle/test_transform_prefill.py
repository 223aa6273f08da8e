"""Learned transforms on the real engine: summary requests and mode toggles."""

import pytest

from qmlx_plugins.engine.idle import transform_prefill
from tests.support import compactions
from tests.support.agent import count_prefilled_tokens
from tests.support.compactions import build_summary_without_tools
from tests.support.transforms import (
    WARM_TOKENS,
    compact_history,
    count_idle_tokens,
    list_transforms,
    run_rounds,
    send_transformed,
    start_conversation,
    teach_transform,
)


@pytest.mark.parametrize("build_request", compactions.BUILDERS)
def test_a_transform_is_warm_in_another_conversation_after_a_restart(agent, build_request):
    client = teach_transform(agent(store=""), build_request)
    client.harness.restart_engine()
    start_conversation(client, 3)
    turn = send_transformed(client, build_request, is_checked=True)
    assert (turn.tier, count_prefilled_tokens(turn) <= WARM_TOKENS) == ("disk", True)
    assert [(each["hits"], each["misses"]) for each in list_transforms(client)] == [(1, 0)]


def test_a_summary_request_can_reorder_the_parts_of_the_first_message(agent):
    client = agent(store="")
    for _ in range(2):
        parts = [{"type": "text", "text": client.generate_text(120)} for _ in range(2)]
        client.messages[1:] = [{"role": "user", "content": parts}]
        client.run_turn()
        client.drain_idle_work()
        turn = send_transformed(client, compactions.build_summary_with_reordered_opening)
    assert count_prefilled_tokens(turn) <= WARM_TOKENS < turn.cached_tokens


def test_both_requests_of_a_compaction_are_warm(agent):
    client = agent(store="")
    start_conversation(client, 3)
    assert min(map(count_prefilled_tokens, compact_history(client))) > 2 * WARM_TOKENS
    start_conversation(client, 4)
    assert max(map(count_prefilled_tokens, compact_history(client))) <= WARM_TOKENS


def test_a_client_that_never_compacts_costs_nothing(agent):
    client = agent(store="")
    for _ in range(3):
        start_conversation(client)
    assert (list_transforms(client), count_idle_tokens(client)) == ([], 0)


def test_the_reply_after_a_mode_toggle_is_not_taken_for_a_summary(agent):
    client = agent(store="")
    start_conversation(client, 3)
    reply_text = send_transformed(client, compactions.build_mode_toggle).reply_text
    client.messages[1:] = [
        {"role": "user", "content": "Another question."},
        {"role": "assistant", "content": reply_text},
    ]
    client.add_user_message()
    client.run_turn()
    client.drain_idle_work()
    kinds = [transform["id"].partition("-")[0] for transform in list_transforms(client)]
    assert kinds == ["preamble"]


@pytest.mark.parametrize("step_count", [0, 2])
def test_a_side_request_after_each_turn_leaves_the_summary_predicted(agent, step_count):
    """qwen-code extracts memories so: the history and most tools, under another system prompt."""
    client = teach_transform(agent(store=""), build_summary_without_tools)
    client.messages = [{"role": "system", "content": client.generate_text(100)}]
    for _ in range(3):
        run_rounds(client, 1)
        history = client.messages
        client.messages = [{"role": "system", "content": "Extract memories."}, *history[1:]]
        client.add_user_message()
        client.run_tool_loop(step_count)
        client.run_turn()
        client.messages = history
        client.drain_idle_work()
    turn = send_transformed(client, build_summary_without_tools, is_checked=True)
    assert count_prefilled_tokens(turn) <= WARM_TOKENS


def test_a_request_that_continues_a_conversation_is_not_taken_for_a_compaction(agent):
    client = agent(store="")
    start_conversation(client)
    side_turn = send_transformed(client, compactions.build_summary_under_other_system)
    client.messages[-1] = {"role": "user", "content": f"Why did you say {side_turn.reply_text}?"}
    client.run_turn()
    client.drain_idle_work()
    kinds = [transform["id"].partition("-")[0] for transform in list_transforms(client)]
    assert kinds == ["preamble"]


def test_a_prediction_is_kept_on_disk_and_leaves_the_conversation_in_memory(agent, monkeypatch):
    monkeypatch.setattr(transform_prefill, "LOAD_BYTES", 100_000)
    client = teach_transform(agent(store=""), build_summary_without_tools)
    client.harness.engine.evict_all()
    # The limit is below the live conversation, so anything that is not live is evicted at once.
    monkeypatch.setattr("qmlx_plugins.engine.engine.compute_default_limit", lambda **_: 1)
    start_conversation(client, 4)
    assert count_idle_tokens(client) > 1000
    assert [tree.is_prediction for tree in client.harness.store.memory.trees] == [False]
    client.add_user_message()
    assert client.run_verified_turn().tier == "memory"
    client.drain_idle_work()
    turn = send_transformed(client, build_summary_without_tools, is_checked=True)
    assert count_prefilled_tokens(turn) <= WARM_TOKENS


def test_next_turn_behavior_survives_a_restart(agent):
    client = agent(store="", reasoning=False)
    client.add_user_message()
    assert [turn.guessed for turn in client.run_tool_loop(2)] == [None, False]
    client.harness.restart_engine()
    assert [turn.guessed for turn in client.run_tool_loop(2)] == [None, True]
