"""A client stays connected while its request waits, and a half-closed client gets its answer."""

import json
import socket
from contextlib import ExitStack, closing, contextmanager
from itertools import count, islice

import pytest
from openai import OpenAI

from qmlx_plugins.chat.response_reader import ResponseReader
from qmlx_plugins.check import script
from tests.support.commands import fetch_report
from tests.support.helpers import ScriptedChat, wait_until
from tests.support.servers import Server, build_patched_command

pytestmark = [pytest.mark.every_lane, pytest.mark.every_version]

# A prefill waits while the file `hold` exists, and then fails if the file `fail` exists.
DROP_IN = """
import pathlib, time
import mlx.nn
from qmlx_plugins.chat import stream_events

stream_events.KEEPALIVE_SECONDS = 0.1
directory = pathlib.Path(__file__).parent

def embed(self, ids, original=mlx.nn.Embedding.__call__):
    while ids.size > 1 and (directory / "hold").exists():
        (directory / "held").touch()
        time.sleep(0.01)
    if (directory / "fail").exists():
        (directory / "fail").unlink()
        raise RuntimeError("the model failed")
    return original(self, ids)

mlx.nn.Embedding.__call__ = embed
"""
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ANTHROPIC, RESPONSES = "/v1/messages", "/v1/responses"
PATHS = [
    CHAT,
    TEXT,
    *(pytest.param(p, marks=pytest.mark.rapid_mlx) for p in (ANTHROPIC, RESPONSES)),
]
SEEDS = count()


@pytest.fixture(scope="module")
def server(host_command, model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("keep_alive")
    (directory / "hold.py").write_text(DROP_IN)
    config = directory / "qmlx.toml"
    config.write_text('[hooks]\npaths = ["hold.py"]\ndisabled = ["prefill_ahead"]\n')
    with Server(
        build_patched_command(host_command, config), model, home=directory / "home"
    ) as server:
        server.directory = directory
        yield server


@contextmanager
def hold_prefill(server):
    (server.directory / "held").unlink(missing_ok=True)
    (server.directory / "hold").touch()
    try:
        yield lambda: wait_until((server.directory / "held").exists)
    finally:
        (server.directory / "hold").unlink()


def create_body(server, path=CHAT, **fields):
    """Return a streaming request for a prompt that is not cached."""
    text = ScriptedChat(server, seed=next(SEEDS)).generate_text(48)
    messages = [{"role": "user", "content": text}]
    prompt = {
        CHAT: {"messages": messages, "max_tokens": 24},
        TEXT: {"prompt": text, "max_tokens": 24},
        ANTHROPIC: {"messages": messages, "max_tokens": 24},
        RESPONSES: {"input": messages, "max_output_tokens": 24},
    }[path]
    return {"model": server.model_name, "stream": True, "temperature": 0} | prompt | fields


def read_events(response):
    return (json.loads(line[5:]) for line in response if line.startswith(b"data: {"))


def is_keepalive(event):
    choice = event.get("choices", [{}])[0]
    is_empty = choice.get("delta") == {} or choice.get("text") == ""
    return is_empty or event.get("type") in ("ping", "response.in_progress")


def read_keepalives(response):
    events = list(islice(filter(is_keepalive, read_events(response)), 3))
    assert (response.status, len(events)) == (200, 3)
    assert response.getheader("Content-Type").startswith("text/event-stream")


def read_text(response):
    reader = ResponseReader()
    reader.is_streamed = True
    reader.feed_bytes(response.read(), last=False)
    assert reader.is_complete and not reader.has_failed
    return reader.reasoning + reader.content


@pytest.mark.parametrize("path", PATHS)
def test_events_arrive_while_prefilling_and_queued_and_the_reply_is_unchanged(server, path):
    body = create_body(server, path)
    with hold_prefill(server) as wait_until_held:
        prefilling = server.send_request(body, path)
        wait_until_held()
        queued = server.send_request(body, path)
        responses = [connection.getresponse() for connection in (prefilling, queued)]
        for response in responses:
            read_keepalives(response)
    with closing(prefilling), closing(queued), closing(server.send_request(body, path)) as warm:
        expected = read_text(warm.getresponse())
        assert expected
        assert list(map(read_text, responses)) == [expected, expected]


@pytest.mark.parametrize("path", PATHS)
def test_an_error_after_the_headers_is_the_dialects_error_event(server, path):
    with hold_prefill(server) as wait_until_held:
        connection = server.send_request(create_body(server, path), path)
        wait_until_held()
        read_keepalives(response := connection.getresponse())
        (server.directory / "fail").touch()
    with closing(connection):
        *_, event = read_events(response)
    assert event.get("type") == {ANTHROPIC: "error", RESPONSES: "response.failed"}.get(path)
    assert event.get("response", event)["error"]["message"]
    wait_until(lambda: not fetch_report(server)["running"])
    assert fetch_report(server)["turns"][0]["outcome"] == "error"


def test_the_openai_client_accumulates_a_stream_with_keepalives(server):
    client = OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)
    body = create_body(server, max_tokens=64, stop=[script.STOP])
    del body["stream"]
    with client, ExitStack() as stack:
        with hold_prefill(server):
            stream = stack.enter_context(client.chat.completions.stream(**body))
            assert len(list(islice(stream, 4))) == 4
        message = stream.get_final_completion().choices[0].message
    assert script.ANSWER in message.content


def test_a_prompt_rejection_keeps_its_status(server):
    with closing(server.send_request(create_body(server, max_tokens="many"))) as connection:
        assert connection.getresponse().status == 400


def test_a_client_that_disconnects_after_the_headers_interrupts_its_turn(server):
    with (
        hold_prefill(server) as wait_until_held,
        closing(server.send_request(create_body(server))) as connection,
    ):
        wait_until_held()
        with connection.getresponse() as response:
            read_keepalives(response)
    wait_until(lambda: not fetch_report(server)["running"])
    assert fetch_report(server)["turns"][0]["outcome"] == "interrupted"


def send_and_half_close(server, body):
    connection = server.send_request(body)
    connection.sock.shutdown(socket.SHUT_WR)
    return closing(connection)


@pytest.mark.mlx_lm
@pytest.mark.parametrize("fields", [{}, {"stream": False}, {"seed": 1}])
def test_a_half_closed_client_gets_the_whole_answer(server, fields):
    body = create_body(server, **fields)
    with hold_prefill(server) as wait_until_held:
        half_closed = send_and_half_close(server, body)
        wait_until_held()
    with half_closed as connection:
        response, reader = connection.getresponse(), ResponseReader()
        reader.is_streamed = body["stream"]
        reader.feed_bytes(response.read(), last=True)
    assert (response.status, reader.finish_reason) == (200, "length")
    assert script.REASONING in reader.reasoning


@pytest.mark.mlx_lm
def test_a_half_closed_client_gets_an_error_status(server):
    body = create_body(server, messages=[{"role": "wizard", "content": "x"}], stream=False)
    with send_and_half_close(server, body) as connection:
        assert connection.getresponse().status == 400


@pytest.mark.rapid_mlx
def test_rapid_mlx_treats_a_half_close_as_stock_does(server, cold_server):
    for target in (server, cold_server):
        with send_and_half_close(target, create_body(target, stream=False)) as connection:
            assert connection.sock.recv(1) == b""
