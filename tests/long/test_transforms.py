"""Learned transforms on the real engine: their cost, and the less common cases."""

import json

import pytest

from qmlx_plugins.builtin.prefill_ahead.transforms import record
from qmlx_plugins.engine.idle import idle_prefill, prediction_budget, transform_prefill
from tests.engine.conftest import _disable_idle_delays, agent, loaded_model
from tests.store.test_clearing import run_clear
from tests.support import compactions
from tests.support.agent import count_prefilled_tokens
from tests.support.compactions import build_summary_without_tools, build_transcript_summary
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

__all__ = ["_disable_idle_delays", "agent", "loaded_model"]  # fixtures


@pytest.mark.parametrize("start", [1, 2])
def test_a_second_compaction_is_warm_with_or_without_the_first_summary(agent, start):
    client = agent(store="")
    start_conversation(client, 3)
    compact_history(client)
    run_rounds(client, 2)
    client.drain_idle_work()
    turn = send_transformed(
        client, lambda messages: build_transcript_summary(messages[start - 1 :])
    )
    assert count_prefilled_tokens(turn) <= WARM_TOKENS


def test_the_sent_preamble_is_warm_after_an_append_only_compaction(agent):
    client = agent(store="", config="[stability]\nappend_only = true")
    client.messages[0]["content"] = client.generate_text(600)
    run_rounds(client, 2)
    client.messages[0] = {"role": "system", "content": f"Plan.\n{client.messages[0]['content']}"}
    run_rounds(client, 1)
    assert count_idle_tokens(client) > 600
    client.messages[1:] = [{"role": "user", "content": "Summary so far: nothing."}]
    assert count_prefilled_tokens(client.run_verified_turn()) <= WARM_TOKENS


def test_a_request_waits_for_one_chunk_and_the_prediction_resumes(agent, monkeypatch):
    client = teach_transform(agent(store=""), build_summary_without_tools)
    idle_scheduler = client.harness.engine.idle_scheduler
    client.messages = [{"role": "system", "content": client.generate_text(100)}]
    client.add_user_message(tokens=1200)
    client.run_turn(idle=False)
    client.harness.engine.run_idle_work(
        lambda: bool(idle_scheduler.progress and "predicted" in idle_scheduler.progress.description)
    )
    assert 0 < count_idle_tokens(client) <= idle_prefill.FIRST_CHUNK_TOKENS
    client.drain_idle_work()
    turn = send_transformed(client, build_summary_without_tools, is_checked=True)
    assert count_prefilled_tokens(turn) <= WARM_TOKENS


def test_a_prediction_waits_for_mains_power(agent, monkeypatch):
    client = teach_transform(agent(store=""), build_summary_without_tools)
    monkeypatch.setattr(transform_prefill, "is_on_battery", lambda: True)
    start_conversation(client)
    assert count_idle_tokens(client) == 0
    monkeypatch.setattr(transform_prefill, "is_on_battery", lambda: False)
    client.drain_idle_work()
    assert count_idle_tokens(client) > 0


def test_idle_prefill_and_writes_stay_within_the_budget(agent, monkeypatch):
    monkeypatch.setattr(prediction_budget, "INITIAL_TOKENS", 0)
    monkeypatch.setattr(prediction_budget, "INITIAL_STATE_COUNT", 0)
    client = agent(store="")
    for build_request in compactions.BUILDERS:
        start_conversation(client)
        send_transformed(client, build_request)
    written_bytes = {}
    for is_enabled in (False, True):
        client.harness.restart_engine()
        engine, turns = client.harness.engine, []
        engine.turns.listeners.append(turns.append)
        with monkeypatch.context() as patch:
            patch.setattr(transform_prefill, "is_on_battery", lambda: not is_enabled)  # noqa: B023
            start_conversation(client, 5)
        written_bytes[is_enabled] = client.harness.disk.written_bytes
    assert (
        0
        < count_idle_tokens(client)
        < engine.idle_scheduler.prefilled_tokens
        <= 2 * sum(map(count_prefilled_tokens, turns))
    )
    assert written_bytes[False] < written_bytes[True] <= 2.5 * written_bytes[False]


def test_transform_with_repeated_misses_is_disabled_until_it_is_observed_again(agent, monkeypatch):
    monkeypatch.setattr(record, "MAX_OPEN_CONVERSATIONS", 1)
    monkeypatch.setattr(record, "MAX_CONSECUTIVE_MISSES", 2)
    client = teach_transform(agent(store=""), build_summary_without_tools)
    for _ in range(3):
        start_conversation(client)
    before = count_idle_tokens(client)
    start_conversation(client)
    assert count_idle_tokens(client) == before
    assert [
        (transform["misses"], transform["retired"]) for transform in list_transforms(client)
    ] == [(2, True)]
    send_transformed(client, build_summary_without_tools)
    assert [transform["retired"] for transform in list_transforms(client)] == [False]


@pytest.mark.parametrize("content", ["{", json.dumps({"transforms": [{"id": 1}]})])
def test_corrupt_profile_is_ignored(agent, content):
    client = teach_transform(agent(store=""), build_summary_without_tools)
    client.harness.engine.shut_down()
    (path,) = client.harness.disk.directory.parent.glob("clients-v1/*")
    path.write_text(content)
    client.harness.start_engine()
    start_conversation(client)
    assert list_transforms(client) == []


def test_cache_clear_deletes_learned_transforms(agent):
    client = teach_transform(agent(store=""), build_summary_without_tools)
    client.harness.store.flush_records()
    assert list(client.harness.disk.directory.parent.glob("clients-v1/*"))
    run_clear(client.harness.config_file)
    start_conversation(client)
    assert (list_transforms(client), count_idle_tokens(client)) == ([], 0)
    client.harness.store.flush_records()
    records = client.harness.disk.directory.parent.glob("clients-v1/*")
    assert not any(json.loads(path.read_text())["transforms"] for path in records)
