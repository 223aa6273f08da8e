"""Runs conversations, and their transformed requests, with a `SimulatedAgent`."""

from tests.support import compactions
from tests.support.agent import count_prefilled_tokens
from tests.support.compactions import build_transcript_summary

WARM_TOKENS = 100  # the instruction, which this tokenizer spells out, and the generation prompt
ROUND_LENGTH = 4  # messages


def run_rounds(client, round_count):
    for _ in range(round_count):
        client.add_user_message(tokens=60)
        client.run_tool_loop(1)
        client.run_turn()


def start_conversation(client, round_count=2):
    """Each conversation has a system prompt of its own, as another project would."""
    client.messages = [{"role": "system", "content": client.generate_text(100)}]
    run_rounds(client, round_count)
    client.drain_idle_work()


def send_transformed(client, build_request, end=None, *, is_checked=False):
    history = client.messages
    client.messages, tools = build_request(history[:end])
    turn = (client.run_verified_turn if is_checked else client.run_turn)(tools=tools)
    client.messages = history
    return turn


def teach_transform(client, build_request):
    start_conversation(client)
    assert count_prefilled_tokens(send_transformed(client, build_request)) > 3 * WARM_TOKENS
    return client


def compact_history(client):
    summary = send_transformed(client, build_transcript_summary, -ROUND_LENGTH)
    client.messages = compactions.build_compacted_history(
        client.messages, summary.reply_text, ROUND_LENGTH
    )
    client.drain_idle_work()
    client.add_user_message()
    return summary, client.run_verified_turn()


def list_transforms(client):
    return next(
        plugin.code.list_transforms()
        for plugin in client.harness.engine.runtime.plugins.active
        if plugin.name == "prefill_ahead"
    )


def count_idle_tokens(client):
    return client.harness.engine.idle_scheduler.transforms.idle_token_counts.total()
