"""A bad request gets an error that names its field, and affects no other request.

For a long run: QMLX_FUZZ=5000 pytest tests/integration/hosts/test_bad_requests.py
"""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from threading import Event

import pytest

from tests.support import fuzz
from tests.support.helpers import MAX_DRIFT, ScriptedChat, wait_until
from tests.support.recording_server import get_status
from tests.support.servers import Server, build_patched_command

pytestmark = [pytest.mark.every_lane, pytest.mark.every_version]
FUZZ_COUNT = int(os.environ.get("QMLX_FUZZ", "0"))
OFFLINE = {"HF_HUB_OFFLINE": "1"}
REJECTED_REQUESTS = {
    "mlx-lm": [
        (fuzz.CHAT, {"logit_bias": fuzz.OUT_OF_RANGE_BIAS}),
        (fuzz.CHAT, {"logit_bias": {"-1": 5}}),
        *((fuzz.TEXT, {"prompt": prompt}) for prompt in ("", ["the"], [5], "\ud800")),
        *((fuzz.CHAT, {"stop": stop}) for stop in ([None], [5], "\ud800", 5)),
        (fuzz.CHAT, {"top_k": 100_000}),
        (fuzz.CHAT, {"top_k": 100_000, "seed": 1}),
        (fuzz.CHAT, {"xtc_threshold": 0.9}),
        (fuzz.CHAT, {"seed": -1}),
        (fuzz.CHAT, {"tools": ["x"]}),
        (fuzz.CHAT, {"top_logprobs": True}),
        (fuzz.CHAT, {"temperature": "x"}),
        (fuzz.CHAT, {"repetition_context_size": 2**64}),
        (fuzz.CHAT, {"messages": [{"role": "wizard", "content": "x"}]}),
        (fuzz.CHAT, {"chat_template_kwargs": {"chat_template": "{{ '' }}"}}),
    ],
    "rapid-mlx": [
        *((fuzz.TEXT, {"prompt": prompt}) for prompt in ("", [], "\ud800")),
        (fuzz.CHAT, {"logit_bias": fuzz.OUT_OF_RANGE_BIAS}),
        (fuzz.CHAT, {"dry_multiplier": 1e-320}),
        (fuzz.CHAT, {"temperature": 10**400}),
        (fuzz.CHAT, {"chat_template_kwargs": {"chat_template": "{{ '' }}"}}),
        (fuzz.ANTHROPIC, {"system": "\ud800"}),
        (fuzz.RESPONSES, {"input": "\ud800"}),
    ],
}
VALID_FIELDS = {
    "mlx-lm": [
        {"top_k": 100_000, "temperature": 0},
        {"xtc_threshold": 0.9, "xtc_probability": 0.0},
        {"logit_bias": {"5": float("-inf")}},
        {"stop": ""},
        {"stop": [""]},
        {"stream_options": {}},
    ],
    "rapid-mlx": [{"top_k": 100_000, "top_p": 1.0}, {"top_k": 100_000, "top_p": 0.5}],
}


@pytest.fixture(scope="module")
def server(host_command, model):
    with Server(build_patched_command(host_command), model, env=OFFLINE) as server:
        yield server


@pytest.fixture
def concurrent_client(server, cold_server):
    """Repeat another client's request during the test. Each reply must be cached and correct."""
    chat, stop_event, replies = ScriptedChat(server, system=200), Event(), []
    reference = cold_server.complete_chat(chat.add_user_message())

    def repeat_request():
        while not (replies and stop_event.is_set()):
            replies.append(server.complete_chat(chat.messages))

    with ThreadPoolExecutor(1) as pool:
        server.complete_chat(chat.messages)
        future = pool.submit(repeat_request)
        yield
        stop_event.set()
        future.result()
    assert max(reply.measure_drift(reference) for reply in replies) < MAX_DRIFT
    assert max(reply.prefilled_tokens for reply in replies) <= 8
    assert fuzz.send_case(
        server, fuzz.create_case(fuzz.CHAT, server.model_name, {"top_k": 5, "top_p": 1.0})
    ).is_complete
    assert "generation" not in " ".join(get_status(server)["problems"])


def mentions_changed_field(response, case):
    """An error may instead name a field that depends on a changed one, or the template."""
    fields = {
        *case.changed,
        *(f for name in case.changed for f in fuzz.DEPENDENT_FIELDS.get(name, ())),
    }
    fields |= {"max_tokens"} if "max_completion_tokens" in fields else set()
    fields |= {"template"} if "chat_template_kwargs" in fields else set()
    fields |= {"image", "content"} if "messages" in fields else set()
    return any(field in response.text for field in fields)


def test_known_bad_requests_are_rejected(server, host, concurrent_client):
    for path, changed_fields in REJECTED_REQUESTS[host]:
        response = fuzz.send_case(server, fuzz.create_case(path, server.model_name, changed_fields))
        assert response.status == 400, (changed_fields, response)
        assert next(iter(changed_fields)) in response.text


def test_unusual_but_valid_requests_are_served(server, host, concurrent_client):
    for changed_fields in VALID_FIELDS[host]:
        assert fuzz.send_case(
            server, fuzz.create_case(fuzz.CHAT, server.model_name, changed_fields)
        ).is_complete, changed_fields


def test_requests_with_and_without_penalties_mix(server):
    options = [{}, {"presence_penalty": 2.0}, {}, {"repetition_penalty": 1.5}]
    prompts = [
        ScriptedChat(server, system=24, seed=seed).add_user_message()
        for seed in range(len(options))
    ]
    with ThreadPoolExecutor(len(options)) as pool:
        batched_replies = list(
            pool.map(lambda prompt, extra: server.complete_chat(prompt, **extra), prompts, options)
        )
    for prompt, extra, reply in zip(prompts, options, batched_replies, strict=True):
        assert reply.measure_drift(server.complete_chat(prompt, **extra)) < MAX_DRIFT
    assert batched_replies[1].measure_drift(server.complete_chat(prompts[1])) > 0.1


def start_prefill(pool, server, system, seed):
    """Send a cold prompt from `pool`, and return its future once the server runs it."""
    prompt = ScriptedChat(server, system=system, seed=seed).add_user_message()
    future = pool.submit(server.stream_chat, prompt, max_tokens=2)
    wait_until(lambda: get_status(server)["running"] or future.done())
    return future


def test_a_bad_image_or_text_does_not_end_a_running_prefill(server):
    with ThreadPoolExecutor(1) as pool:
        running_future = start_prefill(pool, server, system=1800, seed=7)
        text = fuzz.create_case(fuzz.TEXT, server.model_name, {"prompt": "\ud800"})
        assert fuzz.send_case(server, text).status == 400
        for messages in (
            fuzz.build_image_messages((1, 1)),
            fuzz.build_image_messages((64, 64), keep=50),
        ):
            response = fuzz.send_case(
                server, fuzz.create_case(fuzz.CHAT, server.model_name, {"messages": messages})
            )
            assert response.status == 400
        assert running_future.result().text


def test_a_broken_image_does_not_end_a_waiting_request(server):
    broken = fuzz.create_case(
        fuzz.CHAT, server.model_name, {"messages": fuzz.build_image_messages((64, 64), broken=True)}
    )
    with ThreadPoolExecutor(2) as pool:
        running_future = start_prefill(pool, server, system=1500, seed=8)
        rejected_future = pool.submit(fuzz.send_case, server, broken)
        wait_until(lambda: get_status(server)["running"] > 1 or rejected_future.done())
        assert server.stream_chat(
            ScriptedChat(server, system=24, seed=9).add_user_message(), max_tokens=2
        ).text
        assert rejected_future.result().status == 400
        assert running_future.result().text


@pytest.mark.long("mlx-lm")
def test_fuzzed_requests_are_served_or_rejected_by_name(server, host, concurrent_client):
    cases = [*fuzz.generate_random_cases(host, server.model_name, seed=0, count=FUZZ_COUNT or 40)]
    images = [
        fuzz.create_case(fuzz.CHAT, server.model_name, {"messages": messages})
        for messages in fuzz.SPECIAL["messages"]
    ]
    cases += fuzz.generate_all_cases(host, server.model_name) if FUZZ_COUNT else images
    responses = [fuzz.send_case(server, case) for case in cases]
    for case, response in zip(cases, responses, strict=True):
        is_rejected = response.status in (400, 404) and mentions_changed_field(response, case)
        assert response.is_complete or is_rejected, (case, response)
    assert {200, 400} <= {response.status for response in responses}


@pytest.mark.skipif(not FUZZ_COUNT, reason="it restarts the stock server each time that one dies")
def test_nothing_is_rejected_that_stock_serves(server, host, host_command, model):
    cases = fuzz.generate_random_cases(host, server.model_name, seed=1, count=FUZZ_COUNT // 5)
    with Server(host_command, model, env=OFFLINE) as stock:
        for case in cases:
            response = fuzz.send_case(server, case)
            # With a token id out of range, the stock server would write out of bounds.
            if response.is_complete or "token ids must be" in response.text:
                continue
            try:
                is_served = fuzz.send_case(stock, case, timeout=5).is_complete
            except (OSError, HTTPException):
                is_served = False
            assert not is_served, (case, response)
            if re.search("Exception in thread|thread died|generation error", stock.log):
                stock.stop(signal.SIGKILL)
                stock.log_file.write_text("")
                stock.start()
