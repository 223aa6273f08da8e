"""Tests `keep_reply` and `akeep_reply` with the official OpenAI client and a real server."""

import asyncio
import signal
import subprocess
import sys

import openai
import pytest
from openai.types.chat import ChatCompletionChunk

from qmlx_plugins.check import script
from qmlx_plugins.client import PartialReply, akeep_reply, keep_reply
from tests.support.servers import MLX_LM, Server

QUESTION = {"role": "user", "content": "Read the parser."}
REASONING = script.REASONING + script.PLANNED
PARTIAL_MESSAGE = {
    "role": "assistant",
    "content": "\n\nSure the parser",
    "reasoning_content": REASONING,
}


@pytest.fixture(scope="module")
def server(model):
    with Server(MLX_LM, model) as server:
        yield server


@pytest.fixture
def history():
    return [QUESTION]


@pytest.fixture
def send_request(server, history):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield lambda **extra: create_completion(client, server, history, **extra)


def create_completion(client, server, history, **extra):
    options = {"tools": script.TOOLS, "temperature": 0, "stream": True} | extra
    return client.chat.completions.create(model=server.model_name, messages=history, **options)


def is_parser_chunk(chunk):
    return chunk.choices[0].delta.content == " parser"


def test_complete_reply_is_kept_and_the_next_turn_is_warm(send_request, history):
    with keep_reply(send_request(stream_options={"include_usage": True}), history) as chunks:
        first = list(chunks)[-1].usage
    (call,) = history[-1]["tool_calls"]
    assert call["function"] == {"name": "read_file", "arguments": '{"path": "src/app.py"}'}
    assert history[-1]["reasoning_content"] == REASONING
    assert script.ANSWER in history[-1]["content"]

    history.append({"role": "tool", "tool_call_id": call["id"], "content": "pass"})
    usage = send_request(stream=False).usage
    assert usage.prompt_tokens_details.cached_tokens >= first.total_tokens - 1


def test_break_keeps_the_partial_reply_and_closes_the_stream(send_request, history):
    stream = send_request()
    with keep_reply(stream, history) as chunks:
        for chunk in chunks:
            if is_parser_chunk(chunk):
                break
    assert history == [QUESTION, PARTIAL_MESSAGE]
    assert stream.response.is_closed


def raise_agent_error():
    raise RuntimeError("the agent failed")


@pytest.mark.parametrize(
    ("interrupt", "error"),
    [
        (raise_agent_error, RuntimeError),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
    ids=["exception", "ctrl-c"],
)
def test_an_error_keeps_the_reply_and_propagates(send_request, history, interrupt, error, request):
    # A background job starts with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with pytest.raises(error), keep_reply(send_request(), history) as chunks:
        for chunk in chunks:
            if is_parser_chunk(chunk):
                interrupt()
    assert history == [QUESTION, PARTIAL_MESSAGE]


@pytest.mark.parametrize("exit_kind", ["break", "exception", "cancel"])
def test_async_exits_keep_the_reply(server, history, exit_kind):
    streams = []

    async def run_turn():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            streams.append(await create_completion(client, server, history))
            try:
                await read_stream(streams[0])
            finally:
                assert streams[0].response.is_closed

    async def read_stream(stream):
        async with akeep_reply(stream, history) as chunks:
            async for chunk in chunks:
                if not is_parser_chunk(chunk):
                    continue
                if exit_kind == "break":
                    break
                if exit_kind == "exception":
                    raise_agent_error()
                asyncio.current_task().cancel()
                await asyncio.sleep(10)

    if exit_kind == "break":
        asyncio.run(run_turn())
    else:
        with pytest.raises(RuntimeError if exit_kind == "exception" else asyncio.CancelledError):
            asyncio.run(run_turn())
    assert history == [QUESTION, PARTIAL_MESSAGE]


@pytest.mark.parametrize("field", ["reasoning", None])
def test_the_reasoning_field_can_be_chosen(send_request, history, field):
    with keep_reply(send_request(stop=script.STOP), history, reasoning_field=field) as chunks:
        list(chunks)
    assert history[-1].keys() - {"role", "content"} == ({field} if field else set())


def test_a_reply_of_only_reasoning_is_kept(send_request, history):
    with keep_reply(send_request(), history) as chunks:
        next(chunks)
    assert history[-1] == {"role": "assistant", "content": "", "reasoning_content": "First"}


def test_an_empty_reply_is_not_kept(send_request, history):
    with keep_reply(send_request(), history):
        pass
    assert history == [QUESTION]


def test_unreceived_tool_call_is_omitted(send_request, history):
    with keep_reply(send_request(), history) as chunks:
        next(chunk for chunk in chunks if "STOP" in (chunk.choices[0].delta.content or ""))
    assert script.ANSWER in history[-1]["content"]
    assert "tool_calls" not in history[-1]


def build_call_chunk(index, arguments, name=None, finish_reason=None):
    """Build a partial tool call. mlx-lm sends complete calls, but other servers stream them."""
    function = {"name": name, "arguments": arguments}
    delta = {"tool_calls": [{"index": index, "id": name and f"id{index}", "function": function}]}
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return ChatCompletionChunk(
        id="reply", created=0, model="model", object="chat.completion.chunk", choices=[choice]
    )


@pytest.mark.parametrize(
    ("chunk_count", "expected_count"), [(1, 0), (2, 0), (3, 1), (4, 1), (5, 2)]
)
def test_only_complete_calls_are_kept(chunk_count, expected_count):
    stream = [
        build_call_chunk(0, "", "read_file"),
        build_call_chunk(0, '{"path": '),
        build_call_chunk(0, '"a"}'),
        build_call_chunk(1, '{"path": "b', "read_file"),
        build_call_chunk(1, '"}'),
    ]
    history = []
    with keep_reply(stream[:chunk_count], history) as chunks:
        list(chunks)
    calls = [(c["id"], c["function"]["arguments"]) for m in history for c in m["tool_calls"]]
    assert calls == [("id0", '{"path": "a"}'), ("id1", '{"path": "b"}')][:expected_count]


@pytest.mark.parametrize(
    ("finish_reason", "expected_count"), [(None, 0), ("length", 0), ("tool_calls", 1)]
)
def test_a_call_without_arguments_needs_a_finished_reply(finish_reason, expected_count):
    reply = PartialReply()
    reply.add(build_call_chunk(0, "", "list_files", finish_reason))
    assert len(reply.calls) == expected_count


def test_non_streaming_reply_is_rejected(send_request, history):
    with (
        pytest.raises(TypeError, match="stream=True"),
        keep_reply(send_request(stream=False), history),
    ):
        pass


def test_async_helper_rejects_a_sync_stream(send_request, history):
    with send_request() as stream, pytest.raises(TypeError, match="keep_reply"):
        asyncio.run(akeep_reply(stream, history).__aenter__())


def test_importing_the_helper_loads_no_mlx():
    code = "import sys, qmlx_plugins.client; print([m for m in sys.modules if m[:3] == 'mlx'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
