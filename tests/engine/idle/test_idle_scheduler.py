"""Prefill ahead, on the real engine, over real chat templates."""

import traceback

import pytest
from jinja2 import TemplateError

from qmlx_plugins.builtin.prefill_ahead.predictors import next_turn
from qmlx_plugins.engine.idle import idle_prefill
from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.prompt_layout import HEADER_TOKENS
from qmlx_plugins.store import lease
from tests.support import model_factory
from tests.support.agent import count_prefilled_tokens

TEMPLATES = model_factory.load_real_templates()
REMINDER = "\n<system-reminder>Plan only, step {}.</system-reminder>"


@pytest.mark.parametrize("name", TEMPLATES)
def test_after_a_tool_loop_only_the_question_is_prefilled(
    agent, name, loaded_model, monkeypatch, caplog
):
    # Templates add markers that the small model has no embedding for.
    embedding = loaded_model[0].model.embed_tokens
    size, look_up = embedding.weight.shape[0], type(embedding).__call__
    monkeypatch.setattr(type(embedding), "__call__", lambda self, ids: look_up(self, ids % size))
    client = agent(TEMPLATES[name])
    client.result_tokens = 24
    client.add_user_message()
    try:
        client.run_tool_loop()
        client.run_turn()
        client.add_user_message()
        turn = client.run_turn(idle=False)
    except (TemplateError, TypeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        if not any(frame.filename == "<template>" for frame in frames):
            raise
        pytest.skip("the template cannot render a tool conversation")
    if client.messages[-2]["content"] not in client.tokenizer_proxy.rendering.encoded.text:
        pytest.skip("the template drops plain text messages")
    assert turn.guessed is True
    assert count_prefilled_tokens(turn) <= client.count_tokens_from(turn, -1) + HEADER_TOKENS
    assert "ERROR" not in caplog.text


@pytest.mark.parametrize("reasoning", [True, False])
def test_it_learns_whether_reasoning_comes_back(agent, reasoning):
    client = agent(reasoning=reasoning)
    client.add_user_message()
    first, second, third = client.run_tool_loop(3)
    assert (first.guessed, second.guessed, third.guessed) == (None, reasoning, True)
    assert count_prefilled_tokens(third) <= client.count_tokens_from(third, -1) + HEADER_TOKENS


def test_a_message_typed_in_mid_loop_is_warm(agent):
    client = agent()
    client.add_user_message()
    client.run_tool_loop(4)
    client.add_user_message()
    turn = client.run_turn()
    assert count_prefilled_tokens(turn) <= client.count_tokens_from(turn, -2) + HEADER_TOKENS


def test_it_learns_what_a_client_removes_from_older_messages(agent):
    client, turns = agent(), []
    for number in range(3):
        client.add_user_message(REMINDER.format(number))
        question = client.messages[-1]
        turns.append(client.run_tool_loop()[0])
        client.run_turn()
        question["content"] = question["content"].removesuffix(REMINDER.format(number))
    assert [turn.guessed for turn in turns] == [None, False, True]
    assert count_prefilled_tokens(turns[2]) < 80 < count_prefilled_tokens(turns[1]) < 500


def test_prediction_backs_off_when_predictions_keep_missing(agent):
    client, work = agent(), []
    for _ in range(8):
        client.add_user_message()
        before = client.harness.engine.idle_scheduler.prefilled_tokens
        client.run_turn()
        client.messages[-1]["content"] = client.generate_text(30)  # never what we replied
        work.append(client.harness.engine.idle_scheduler.prefilled_tokens > before)
    assert work == [True] * 3 + [False] * 5


def test_a_one_off_request_gets_no_idle_work(agent):
    client = agent()
    client.add_user_message()
    client.run_turn(tools=None)
    assert client.harness.engine.idle_scheduler.prefilled_tokens == 0


def test_a_prediction_evicts_nothing(agent):
    client = agent()
    client.add_user_message()
    client.run_turn(idle=False)
    store = client.harness.store
    client.harness.engine.memory_cap = store.memory.nbytes + 1000
    held = list(store.memory.trees[0].checkpoints)
    client.harness.engine.run_idle_work(lambda: False)
    assert (
        client.harness.engine.idle_scheduler.prefilled_tokens,
        store.memory.trees[0].checkpoints,
    ) == (0, held)


def test_a_request_takes_over_unfinished_idle_work(agent, monkeypatch):
    monkeypatch.setattr(next_turn, "SLOW_TOOL_SECONDS", 1000)
    client = agent()
    client.add_user_message()
    client.run_tool_loop(4)
    client.run_turn(idle=False)
    engine, before = client.harness.engine, client.harness.engine.idle_scheduler.prefilled_tokens
    engine.idle_scheduler._prefiller._chunk_tokens = 32
    engine.run_idle_work(lambda: engine.idle_scheduler.prefilled_tokens > before)
    assert engine.idle_scheduler.prefilled_tokens - before == 32
    client.add_user_message()
    turn = client.run_turn()
    assert turn.shared_tokens < turn.cached_tokens <= turn.shared_tokens + 32


def test_the_latest_conversation_is_loaded_after_a_start(agent, monkeypatch):
    monkeypatch.setattr(idle_prefill, "LOAD_BYTES", 100_000)
    client = agent(store="")
    client.add_user_message()
    client.run_tool_loop()
    client.run_turn()
    client.harness.restart_engine()
    client.harness.engine.run_idle_work(lambda: False)
    client.add_user_message()
    turn = client.run_turn()
    assert (turn.tier, count_prefilled_tokens(turn) <= 40) == ("memory", True)


@pytest.mark.parametrize(("step_tokens", "most"), [(0, 5), (lease.STEP_TOKENS, 9)])
def test_a_long_conversation_holds_few_states(agent, monkeypatch, step_tokens, most):
    monkeypatch.setattr(lease, "STEP_TOKENS", step_tokens)
    client, counts = agent(store=""), []
    for _ in range(6):
        client.add_user_message()
        client.run_tool_loop(3)
        client.run_turn()
        counts.append(sum(len(tree.checkpoints) for tree in client.harness.store.memory.trees))
    assert max(counts) <= most


def test_a_miss_that_no_prediction_could_win_is_not_counted(agent):
    client, turns = agent(), []
    for number in range(5):
        client.messages[0]["content"] += f"\nMode {number} is on."
        client.add_user_message()
        turns.append(client.run_turn())
    client.add_user_message()
    turn = client.run_turn()
    assert [turn.guessed for turn in turns] == [None] * 5
    assert (turn.guessed, count_prefilled_tokens(turn) <= 30) == (True, True)


def cancel(client, tokens):
    """Hang up on a long prompt after its first 100 tokens."""
    client.add_user_message(tokens=tokens)
    run, caches = client.begin_turn()
    client.harness.prefill_run(run, caches, 100)
    run.finish(RunOutcome.INTERRUPTED)
    client.harness.engine.turns.end_turn(run.turn, "interrupted")
    return run.turn


@pytest.mark.parametrize(
    ("store", "kept"),
    [
        ('memory_limit = "100KB"\ndisk_limit = "100KB"', False),
        ('memory_limit = "100KB"\nrestore = false', False),
        ('memory_limit = "100KB"', True),
        ("restore = false", True),
    ],
)
def test_a_cancelled_prompt_is_finished_only_if_it_can_be_kept(agent, store, kept):
    client = agent(store=store)
    turn = cancel(client, 800)
    client.drain_idle_work()
    work = client.harness.engine.idle_scheduler.prefilled_tokens
    assert turn.read_tokens == 100
    assert turn.prompt_tokens - 101 <= work < turn.prompt_tokens if kept else work == 0
    assert (count_prefilled_tokens(client.run_verified_turn()) <= 8) == kept


def test_idle_work_that_is_not_kept_is_not_done_again(agent, monkeypatch):
    client = agent(store='memory_limit = "100KB"')
    monkeypatch.setattr(client.harness.store.writer, "_allows_write", lambda _: False)
    engine, turn = client.harness.engine, cancel(client, 800)
    for _ in range(8):
        limit = engine.idle_scheduler.prefilled_tokens + 200
        engine.run_idle_work(lambda: engine.idle_scheduler.prefilled_tokens > limit)  # noqa: B023
    assert 0 < engine.idle_scheduler.prefilled_tokens < turn.prompt_tokens


def test_idle_work_shows_its_progress_and_waits_for_mains_power(agent, monkeypatch):
    client = agent()
    engine, turn = client.harness.engine, cancel(client, 2400)
    engine.run_idle_work(lambda: engine.idle_scheduler.prefilled_tokens > 0)
    paused = engine.idle_scheduler.progress
    assert (paused.uid, paused.pause_reason) == (turn.uid, "a request is running")
    assert paused[2:5] == (
        100,
        100 + engine.idle_scheduler.prefilled_tokens,
        turn.prompt_tokens - 1,
    )

    monkeypatch.setattr(idle_prefill, "is_on_battery", lambda: True)
    client.drain_idle_work()
    assert engine.idle_scheduler.progress == paused._replace(pause_reason="on battery")

    monkeypatch.setattr(idle_prefill, "is_on_battery", lambda: False)
    client.drain_idle_work()
    assert engine.idle_scheduler.progress is None
    assert count_prefilled_tokens(client.run_verified_turn()) == 1


def test_a_short_prediction_is_prefilled_on_battery_too(agent, monkeypatch):
    monkeypatch.setattr(idle_prefill, "is_on_battery", lambda: True)
    client = agent()
    client.add_user_message()
    client.run_turn()
    client.add_user_message()
    assert count_prefilled_tokens(client.run_turn()) <= 30


def test_a_long_conversation_leaves_its_early_states_to_the_disk(agent, monkeypatch):
    monkeypatch.setattr(idle_prefill, "LONG_TOKENS", 0)
    client = agent(store="")
    for _ in range(2):
        client.add_user_message(tokens=120)
        client.run_turn()
    assert "system" not in [entry.role for entry in client.harness.store.memory.list_entries()]
    del client.messages[1:]
    client.add_user_message()
    assert count_prefilled_tokens(client.run_verified_turn()) <= 30
