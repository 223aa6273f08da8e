"""Patches the HTTP handler to begin and end each turn, and to send a response for each error."""

import copy
import functools
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from mlx_lm import server

from qmlx_plugins.chat import stream_events
from qmlx_plugins.chat.conversations.identity import extract_identity
from qmlx_plugins.chat.stream_events import Dialect
from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.hosts.common.template_overrides import TemplateOverrides
from qmlx_plugins.hosts.mlx_lm.client_connection import ClientConnection, Stream
from qmlx_plugins.hosts.mlx_lm.errors import RequestError
from qmlx_plugins.hosts.mlx_lm.request_context import (
    MlxLmRequestContext,
    attach_request_context,
    get_request_context,
)
from qmlx_plugins.hosts.mlx_lm.tokenizer_proxy import validate_template
from qmlx_plugins.hosts.mlx_lm.workarounds.request_validation import check_body
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.plugins import guard
from qmlx_plugins.support.errors import log
from qmlx_plugins.support.worker_pool import WorkerPool, WorkerTimeoutError
from qmlx_plugins.types import Outcome, Request
from qmlx_plugins.web import server_state

HANDLER = "mlx_lm.server:APIHandler"
TURN_END_TIMEOUT_SECONDS = 0.5  # how long a response stays open while `qmlx_turn_ended` runs


class _PassthroughError(BaseException):
    """Carries an error past the host, which would answer any Exception with 404."""


class RequestHandler:
    """Runs on the HTTP threads. The generation thread uses the two public attributes."""

    REQUIRED_SYMBOLS = (
        PatchPoint(HANDLER, has="response_generator body stream chat_template_kwargs"),
        PatchPoint(HANDLER, has="request_id created requested_model"),
        PatchPoint(f"{HANDLER}._set_completion_headers", "self, status_code, ..."),
        PatchPoint(f"{HANDLER}._set_stream_headers", "self, status_code, ..."),
        PatchPoint("mlx_lm.server:CompletionRequest", has="request_type messages tools"),
        PatchPoint("mlx_lm.server:GenerationContext", has="stop _should_stop prompt_cache_count"),
        PatchPoint("mlx_lm.server:Response", has="text"),
    )

    def __init__(self, engine: Engine) -> None:
        self.open_requests: set[MlxLmRequestContext] = set()
        self.fatal_error: RequestError | None = None  # the error that ended the generation thread
        self._engine = engine
        self._turn_end_pool = WorkerPool("qmlx-turn-end")

    @patches(f"{HANDLER}.do_POST", "self, ...", uses="handle_completion")
    def _wrap_post(self, post: HostCall, handler: Any) -> None:
        """Buffer what the host writes before `handle_completion`, which can only be a rejection."""
        handler.client_file = handler.wfile
        handler.completion_request = None  # set when the turn begins
        rejection = handler.wfile = io.BytesIO()
        try:
            try:
                post()
            finally:
                handler.wfile = handler.client_file
            if rejection.tell():
                _forward_rejection(handler, rejection.getvalue())
        except RequestError as failure:
            _send_error(handler, failure)
        except Exception as error:  # mlx-lm 0.31 drops the connection when its validation fails
            if handler.completion_request:
                raise
            host_error = RequestError(HTTPStatus.BAD_REQUEST, str(error))
            _send_error(handler, _find_validation_error(handler) or host_error)

    @patches(f"{HANDLER}.handle_completion", "self, request, stop_words")
    def _wrap_handle_completion(
        self, handle: HostCall, handler: Any, request: Any, stop_words: list[str]
    ) -> None:
        handler.wfile = handler.client_file
        check_body(handler.body, chat=request.request_type == "chat")
        context = self._begin_request(handler, request, stop_words)
        outcome: Outcome = "error"
        try:
            handle(stop_words=context.turn.request.stop)
            outcome = "finished"
        except ConnectionError:
            outcome = "interrupted"
        except (_PassthroughError, Exception) as error:
            failure = _convert_error(error)
            outcome = failure.outcome
            _send_error(handler, failure)
        finally:
            self._end_request(context, outcome)

    def _begin_request(self, handler: Any, request: Any, stop: list[str]) -> MlxLmRequestContext:
        client = handler.headers.get("User-Agent", "")
        pin = handler.body.get("qmlx_pin") is True
        hook_request = Request(request.messages, request.tools, list(stop), client, pin)
        hook_request.identity = extract_identity(handler.headers.items(), handler.body)
        if isinstance(handler.chat_template_kwargs, dict):
            hook_request.template_arguments = dict(handler.chat_template_kwargs)
        provider = handler.response_generator.model_provider
        with guard.use_renderer(functools.partial(validate_template, server, provider)):
            turn = self._engine.turns.begin_turn(hook_request)
        request.messages, request.tools = hook_request.messages, hook_request.tools
        stream = _describe_stream(handler) if handler.stream else None
        handler.wfile = ClientConnection(handler.connection, handler.protocol_version, stream)
        overrides = TemplateOverrides.from_request(hook_request)
        context = MlxLmRequestContext(turn, overrides=overrides, connection=handler.wfile)
        attach_request_context(request, context)
        handler.completion_request = request
        self.open_requests.add(context)
        return context

    def _end_request(self, context: MlxLmRequestContext, outcome: Outcome) -> None:
        if context.connection:
            context.connection.stop_monitor()
        if context.generation_context:
            context.generation_context.stop()
        self.open_requests.remove(context)
        context.record_partial_reply()
        with suppress(WorkerTimeoutError):
            end_turn = functools.partial(self._engine.turns.end_turn, context.turn, outcome)
            self._turn_end_pool.call_with_timeout(end_turn, TURN_END_TIMEOUT_SECONDS)
        context.generation_context = None  # break a cycle: its prompt refers to `context`

    @patches("mlx_lm.server:ResponseGenerator.generate", "self, request, generation_args, ...")
    def _wrap_generate(self, generate: HostCall, _: Any, request: Any) -> Any:
        context = get_request_context(request)
        try:
            context.generation_context, responses = generate()
        except Exception as error:
            raise _PassthroughError from self.fatal_error or error
        return context.generation_context, _record_responses(responses, context)

    @patches(
        f"{HANDLER}.generate_response",
        "self, text, finish_reason, prompt_token_count, completion_token_count, prompt_cache_count,"
        " token_logprobs, top_tokens, tokens, tool_calls, reasoning_text, ...",
    )
    def _wrap_generate_response(
        self,
        build_response: HostCall,
        handler: Any,
        text: str,
        finish_reason: str | None,
        tool_calls: list[Any] | None,
        reasoning_text: str | None,
    ) -> Any:
        context = get_request_context(handler.completion_request)
        context.has_responded = True
        if context.turn.request.has_only_rendered_tools:
            tool_calls = []
            finish_reason = "stop" if finish_reason == "tool_calls" else finish_reason
        context.turn.reply_text += text
        context.turn.reply_reasoning += reasoning_text or ""
        context.turn.reply_tool_calls += tool_calls or []
        return build_response(finish_reason=finish_reason, tool_calls=tool_calls)


def _describe_stream(handler: Any) -> Stream:
    def format_headers() -> bytes:
        """Use a copy of `handler`, whose header buffer belongs to the HTTP thread."""
        writer = copy.copy(handler)
        writer.wfile, writer._headers_buffer = io.BytesIO(), []
        writer._set_stream_headers(HTTPStatus.OK)
        writer.end_headers()
        return bytes(writer.wfile.getvalue())

    fields = {
        "id": handler.request_id,
        "created": handler.created,
        "model": handler.requested_model,
    }
    event = stream_events.format_keepalive(Dialect.from_path(handler.path), fields)
    return Stream(format_headers, event.encode())


def _record_responses(responses: Iterator[Any], context: MlxLmRequestContext) -> Iterator[Any]:
    for response in responses:
        # The count rises after the host has read it if the request waited for a shared prefix.
        context.generation_context.prompt_cache_count = context.turn.cached_tokens
        context.reply_chunks.append((getattr(response, "state", None), response.text))
        yield response


def _convert_error(error: BaseException) -> RequestError:
    cause = error.__cause__ if isinstance(error, _PassthroughError) else error
    if isinstance(cause, RequestError):
        return cause
    log.error("a request failed", exc_info=cause)
    return RequestError(HTTPStatus.INTERNAL_SERVER_ERROR, str(cause))


def _find_validation_error(handler: Any) -> RequestError | None:
    """Return the error of `check_body`, if any. The host's does not always name the field."""
    try:
        if isinstance(body := getattr(handler, "body", None), dict):
            check_body(body, chat="chat" in handler.path)
    except RequestError as failure:
        return failure
    return None


def _forward_rejection(handler: Any, rejection: bytes) -> None:
    if failure := _find_validation_error(handler):
        raise failure
    headers, _, reason = rejection.decode(errors="replace").partition("\r\n\r\n")
    server_state.record_refusal(int(headers.split()[1]), reason)
    handler.wfile.write(rejection)


def _send_error(handler: Any, failure: RequestError) -> None:
    server_state.record_refusal(failure.status, failure)
    request = handler.completion_request
    connection = get_request_context(request).connection if request else None
    if connection:
        connection.stop_monitor()
    with suppress(ConnectionError):
        if connection and connection.has_sent_headers and handler.stream:
            is_client_error = failure.status < HTTPStatus.INTERNAL_SERVER_ERROR
            error_type = "invalid_request_error" if is_client_error else "server_error"
            error = {"type": error_type, "message": str(failure)}
            event = stream_events.format_error(Dialect.from_path(handler.path), error, {})
            handler.wfile.write(event.encode())
        else:
            handler._headers_buffer = []  # it may hold a 200 that has not been sent
            handler._set_completion_headers(failure.status)
            handler.end_headers()
            handler.wfile.write(json.dumps({"error": str(failure)}).encode())
