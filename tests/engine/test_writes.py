"""How many states are written when one is as large as thousands of tokens of KV."""

from random import Random

import pytest

from qmlx_plugins.engine.host_chunks import HostEntry
from qmlx_plugins.store import writer
from qmlx_plugins.store.layers import CacheLayout
from qmlx_plugins.types import NEAR
from tests.support.agent import count_prefilled_tokens

pytestmark = pytest.mark.usefixtures("heavy_state")


def count_states(client):
    return len(client.harness.list_files("state"))


def test_a_tool_loop_writes_a_state_per_two_state_sizes_of_kv(agent, monkeypatch):
    monkeypatch.setattr(CacheLayout, "state_tokens", 2000)
    client = agent(store="")
    client.add_user_message(tokens=400)
    client.result_tokens = 2400
    first_turn = client.run_turn(call=True, idle=False)
    initial_count = count_states(client)
    turns = [client.run_turn(call=True, idle=False) for _ in range(3)]
    assert turns[-1].prompt_tokens - first_turn.prompt_tokens > 3 * 2000
    assert count_states(client) - initial_count == 1

    # The host would have a state at the end of this result's first chunk. The store's is in memory.
    del client.messages[-2:]
    result = client.messages[-1]["content"]
    client.messages[-1]["content"] = f"{result[:-900]} changed {result[-900:]}"
    turn = client.run_turn(idle=False)
    assert turn.cached_tokens >= turns[-2].prompt_tokens + 2048 - 2 * NEAR


def test_a_turn_and_the_idle_work_after_it_write_one_state(agent, monkeypatch):
    client = agent(store="")
    counts = []
    generate_text = client.generate_text
    client.generate_text = lambda _: generate_text(12)  # a reply shorter than NEAR
    for _ in range(5):
        client.add_user_message(suffix=generate_text(200))
        client.run_turn()
        client.drain_idle_work()
        with monkeypatch.context() as patch:
            patch.setattr(writer, "IDLE_SECONDS", 0)
            client.drain_idle_work()
        counts.append(count_states(client))
    assert counts[-1] - counts[0] == 4

    # The end of an earlier question was not written, but is still in memory.
    del client.messages[-3:]
    client.messages[-1]["content"] += " And the tests?"
    assert count_prefilled_tokens(client.run_verified_turn()) <= NEAR


@pytest.mark.rapid_mlx
@pytest.mark.parametrize("seed", range(20))
def test_host_entry_retains_the_same_states_as_rapid_mlx(seed):
    from rapid_mlx import hybrid_state_checkpoints as host

    random, position = Random(seed), 0
    entry, expected = HostEntry(), host.StateCheckpoints()
    limits = {"max_count": host.checkpoint_max(), "stride": host.checkpoint_stride()}
    for _ in range(40):
        position += random.choice([2048, random.randint(1, 3000)])
        is_forced = random.random() < 0.3
        entry = entry.add_state(position, is_forced=is_forced)
        expected = expected.with_checkpoint(
            position, [], force=is_forced, anchor=is_forced, **limits
        )
        assert entry.states == expected.positions
