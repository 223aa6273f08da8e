"""Reproduces the defects of Rapid-MLX by calling its functions with stubs instead of a model.

`reproduce_NAME` returns whether the unpatched host has the defect of the workaround NAME. It cannot
detect a fix in another layer, such as a route that rejects the input before this function runs.
"""

import asyncio
import sys
import threading
from collections import OrderedDict
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, patch

import mlx.core as mx
from jinja2 import TemplateError
from rapid_mlx.api.errors import GuidedGenerationCancelledError
from rapid_mlx.api.models import CompletionRequest
from rapid_mlx.engine import batched
from rapid_mlx.engine_core import EngineCore
from rapid_mlx.middleware import body_depth
from rapid_mlx.mllm_scheduler import MLLMScheduler
from rapid_mlx.request import ClientRequestError, SamplingParams
from rapid_mlx.routes import chat
from rapid_mlx.scheduler import Scheduler
from rapid_mlx.service import helpers

TEXT_LENGTH = 1000
VOCABULARY_SIZE = 512
MESSAGES = [{"role": "user", "content": "Hello"}]


def count_executed_lines(function, *args):
    """Return how many lines of Python `function(*args)` runs. Unlike a time, it is repeatable."""
    events, previous_tracer = [], sys.gettrace()

    def trace_event(frame, event, argument):
        events.append(event)
        return trace_event

    sys.settrace(trace_event)
    try:
        function(*args)
    finally:
        sys.settrace(previous_tracer)
    return events.count("line")


def create_engine(rendered_prompt):
    """Return a text-lane engine without a model, whose chat template returns `rendered_prompt`."""
    engine = batched.BatchedEngine("model", force_text=True)
    engine._loaded = True
    engine._tokenizer = SimpleNamespace(apply_chat_template=lambda *_, **__: rendered_prompt)
    return engine


def create_http_request(path):
    is_disconnected = AsyncMock(return_value=False)
    return SimpleNamespace(url=SimpleNamespace(path=path), is_disconnected=is_disconnected)


def reproduce_empty_prompt():
    with suppress(TemplateError, ValueError):
        return create_engine("")._apply_chat_template(MESSAGES) == ""
    return False


def reproduce_guided_cancellation():
    has_started, is_canceled, logged_errors = threading.Event(), threading.Event(), []

    def generate_json(**_):
        has_started.set()
        is_canceled.wait()
        raise GuidedGenerationCancelledError

    async def cancel_request():
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: logged_errors.append(context.get("exception"))
        )
        task = asyncio.create_task(create_engine("prompt").generate_with_schema(MESSAGES, {}))
        try:
            await asyncio.to_thread(has_started.wait, 10)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        finally:
            is_canceled.set()
        await asyncio.gather(
            *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
        )

    generator = SimpleNamespace(generate_json=generate_json)
    with patch.multiple(batched, HAS_GUIDED=True, GuidedGenerator=lambda *_: generator):
        asyncio.run(cancel_request())
    is_logged = any(isinstance(error, GuidedGenerationCancelledError) for error in logged_errors)
    return is_logged or sys.version_info < (3, 14)  # an earlier `asyncio.shield` logs nothing


def reproduce_json_depth_scan():
    body = b'{"content": "%s"}' % (b"x" * TEXT_LENGTH)
    return count_executed_lines(body_depth._quick_depth_might_exceed, body, 64) > TEXT_LENGTH


def reproduce_request_validation():
    """Check one of the invalid fields: a tiny `dry_multiplier`, which raises during a step."""
    try:
        request = CompletionRequest(model="model", prompt="Hello", dry_multiplier=5e-324)
        options = helpers.dry_sampling_kwargs(SimpleNamespace(), request)
        options["dry_logits_processor"].penalties([1, 2, 1, 2])
    except OverflowError:
        return True
    except ValueError:
        pass
    return False


def reproduce_stream_events():
    """Look for a Chat Completions error in an Anthropic stream."""

    async def generate_events():
        yield "event: message_start\ndata: {}\n\n"
        raise ClientRequestError("the request is invalid")

    async def collect_events():
        stream = chat._disconnect_guard(generate_events(), create_http_request("/v1/messages"))
        return [event async for event in stream]

    with patch.object(helpers, "logger"):
        events = asyncio.run(collect_events())
    return any(event.startswith('data: {"error"') for event in events)


def reproduce_surrogate_scan():
    return count_executed_lines(helpers._find_lone_surrogate, "x" * TEXT_LENGTH) > TEXT_LENGTH


def reproduce_top_k():
    core = MagicMock(_hybrid_throttle=False, _mlx_executor=None, _admission_seq=0)
    core.tokenizer = range(VOCABULARY_SIZE)
    parameters = SamplingParams(temperature=1.0, top_p=1.0, top_k=VOCABULARY_SIZE)
    asyncio.run(EngineCore.add_request.__get__(core)("Hello", parameters))
    (request,) = core.scheduler.add_request.call_args.args
    scheduler = SimpleNamespace(_sampler_cache=OrderedDict(), _sampler_cache_max=1)
    sampler = Scheduler._get_request_sampler(scheduler, request.sampling_params)
    try:
        sampler(mx.zeros((1, VOCABULARY_SIZE)))
    except ValueError:
        mx.random.seed(0)  # the error leaves MLX's random state unusable
        return True
    return False


def reproduce_vision_batch_failure():
    scheduler = MagicMock(running={"invalid": MagicMock(), "valid": MagicMock()})
    scheduler.batch_generator.next.side_effect = ClientRequestError("Failed to process image")
    with patch("rapid_mlx.mllm_scheduler.logger"):
        output = MLLMScheduler._step_no_queue(scheduler)
    return "valid" in output.finished_request_ids


def reproduce_vision_input():
    """Check whether a prompt with invalid Unicode, or with a video token, enters the queue."""
    scheduler = MagicMock(_generation_paused=False, config=None)
    scheduler.processor.video_token = "<|video_pad|>"
    for prompt in ("\ud800", "<|video_pad|>"):
        with suppress(TypeError, ValueError):
            MLLMScheduler.add_request.__get__(scheduler)(prompt, ["image.png"])
    return scheduler._commit_request.called


def reproduce_vision_preflight():
    """Check whether the preflight still waits for a first token after a simulated minute."""
    first_token = asyncio.Event()

    async def generate_events():
        yield "data: {}\n\n"
        await first_token.wait()

    async def is_preflight_pending():
        loop, request = asyncio.get_running_loop(), create_http_request("/v1/chat/completions")
        start = loop.time()
        task = asyncio.create_task(
            chat._preflight_mllm_chat_stream(generate_events(), request, timeout=3600)
        )
        for seconds in range(60):
            with patch.object(loop, "time", return_value=start + seconds):
                await asyncio.sleep(0)
        is_pending = not task.done()
        first_token.set()
        async for _ in await task:
            pass
        return is_pending

    return asyncio.run(is_preflight_pending())
