"""Patches a request's path from its route to the scheduler, and begins its turn."""

import contextvars
import copy
import functools
import uuid
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter
from rapid_mlx.service.helpers import get_engine

from qmlx_plugins.chat import dialects, notice_rendering
from qmlx_plugins.hosts.common.template_overrides import TemplateOverrides
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.rapid_mlx.http_request_state import get_current_request
from qmlx_plugins.hosts.rapid_mlx.rendering import (
    GenerationPromptCache,
    HostEncoder,
    TemplateCall,
    convert_messages,
)
from qmlx_plugins.hosts.rapid_mlx.request_context import (
    GenerationContext,
    register_context,
)
from qmlx_plugins.hosts.rapid_mlx.served_model import ServedModel
from qmlx_plugins.plugins import guard
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.types import Message, Request

EDITABLE_FIELDS = {"messages", "tools", "stop"}
ENGINE = "rapid_mlx.engine.batched:BatchedEngine"


class RequestHandler:
    """Runs the request hooks, and renders and tokenizes each prompt incrementally."""

    REQUIRED_SYMBOLS = (
        PatchPoint(ENGINE, has="is_mllm preserve_native_tool_format tokenizer"),
        PatchPoint("rapid_mlx.api.tool_calling:convert_tools_for_template", "tools"),
        PatchPoint(
            "rapid_mlx.api.utils:extract_multimodal_content",
            "messages, preserve_native_format, ...",
        ),
        PatchPoint("rapid_mlx.api.utils:decode_inline_tool_call_arguments", "messages"),
        PatchPoint("rapid_mlx.service.helpers:get_engine", "model_name"),
        PatchPoint("rapid_mlx.service.helpers:served_chat_template", "engine"),
    )

    def __init__(self, served_model: ServedModel) -> None:
        self._served_model = served_model
        self._generation_prompts = GenerationPromptCache()

    @patches("starlette.requests:Request.json", "self")
    async def _record_fields(self, parse: HostCall, _: Any) -> Any:
        """Reuse the host's parse of the body, which takes milliseconds for a long prompt."""
        fields = await parse()
        if (request_state := get_current_request()) and isinstance(fields, dict):
            request_state.fields = fields
        return fields

    @patches("rapid_mlx.routes.chat:_create_chat_completion_impl", "request, ...")
    def _wrap_create_chat_completion_impl(self, serve: HostCall, _: Any, request: Any) -> Any:
        self._begin_turn(request)
        return serve()

    @patches("rapid_mlx.routes.prefill:_warm", "engine, body, ...")
    def _wrap_warm(self, serve: HostCall, _: Any, body: Any) -> Any:
        self._begin_turn(body)
        return serve()

    @patches("rapid_mlx.routes.anthropic:anthropic_to_openai", "request, ...")
    @patches("rapid_mlx.routes.responses:responses_to_openai", "request, ...")
    def _wrap_dialect_conversion(self, convert: HostCall, _: Any, request: Any) -> Any:
        body = convert()
        self._begin_turn(body, dialects.extract_late_system(request.model_dump(exclude_none=True)))
        return body

    def _begin_turn(self, body: Any, late_system: Sequence[str] = ()) -> None:
        """Begin the turn, and apply the hooks' edits to `body`, the host's parsed request."""
        request_state = get_current_request()
        if request_state is None or request_state.turn:
            return
        with log_exceptions("preparing a request, which stays as it was sent"):
            original = _extract_fields(body)
            request = request_state.create_request(**_extract_fields(body))
            request.late_system += late_system
            request.reasoning_effort = str(getattr(body, "reasoning_effort", None) or "")
            request.enable_thinking = getattr(body, "enable_thinking", None)
            with guard.use_renderer(functools.partial(_validate_template, body)):
                request_state.turn = self._served_model.engine.turns.begin_turn(request)
            edited = {name: getattr(request, name) for name in EDITABLE_FIELDS}
            if request.system_in_place:  # the host also renders these without our overrides
                render = functools.partial(_render_template, body, Request())
                edited["messages"] = notice_rendering.adapt_messages(render, request.messages)
            edits = _parse_host_fields(
                body, {name: value for name, value in edited.items() if value != original[name]}
            )
            if request.has_only_rendered_tools and hasattr(body, "tool_choice"):
                edits["tool_choice"] = "none"  # so the host drops a call that the model makes
            for name, value in edits.items():
                setattr(body, name, value)

    @patches(
        f"{ENGINE}._apply_chat_template",
        "self, messages, tools, num_images, enable_thinking, add_generation_prompt, "
        "chat_template_kwargs, ...",
    )
    def _wrap_apply_chat_template(
        self, apply: HostCall, host: Any, messages: Any, add_generation_prompt: bool
    ) -> Any:
        """Record the request's last rendering with a generation prompt: the host serves it."""
        request_state = get_current_request()
        if not (request_state and request_state.turn):
            return apply()
        options = apply.get_arguments()
        del options["messages"]
        previous, history_only = request_state.template, {"add_generation_prompt": False}
        if (
            previous
            and previous.messages is messages
            and options == previous.options | history_only
        ):
            previous.history_text = self._generation_prompts.render_history(previous)
            return previous.history_text
        template = TemplateCall(
            host,
            apply.function,
            messages,
            options,
            TemplateOverrides.from_request(request_state.turn.request),
        )
        may_be_served = add_generation_prompt and not request_state.is_queued
        if may_be_served and isinstance(template.text, str):
            request_state.template = template
        return template.text

    @patches("rapid_mlx.engine.batched:shared_apply_chat_template", "...")
    def _expand_notice_frames(self, apply: HostCall, _: Any) -> Any:
        """A `json_schema` request is rendered only by this function."""
        return notice_rendering.expand_notice_frames(apply())

    @patches(f"{ENGINE}._needs_prefix_boundary_snapshot", "self, ...")
    def _needs_boundary(self, needs_boundary: HostCall, host: Any) -> Any:
        """The host would render and tokenize probe prompts for a snapshot that is never taken."""
        request_state = get_current_request()
        uses_store = (
            request_state and request_state.turn and self._served_model.find_served_model(host)
        )
        return not uses_store and needs_boundary()

    @patches("rapid_mlx.scheduler:Scheduler._encode_prompt_string", "self, prompt", uses="encode")
    def _wrap_encode_prompt_string(self, encode: HostCall, scheduler: Any, prompt: Any) -> Any:
        if encoder := self._find_encoder(scheduler):
            return encoder.encode(prompt).tokens.tolist()
        return encode()

    @patches("rapid_mlx.service.helpers:count_prompt_tokens", "engine, prompt")
    def _wrap_count_prompt_tokens(self, count: HostCall, _: Any, engine: Any, prompt: Any) -> Any:
        """To check its length, the host tokenizes a prompt that begins with BOS a second time."""
        encoder = self._find_encoder(engine)
        bos = engine.tokenizer.bos_token if encoder else None
        if encoder and bos and isinstance(prompt, str) and prompt.startswith(bos):
            return encoder.count_tokens(prompt)
        return count()

    def _find_encoder(self, component: object) -> HostEncoder | None:
        served_model = self._served_model.find_served_model(component)
        return served_model.encoder if served_model else None

    @patches(
        "rapid_mlx.engine_core:EngineCore.add_request",
        "self, prompt, sampling_params, request_id, ...",
    )
    def _add_request(
        self, add: HostCall, _: Any, sampling_params: Any, request_id: str | None
    ) -> Any:
        request_state = get_current_request()
        if request_state and request_state.path == "/v1/completions":
            sampling_params.stop = request_state.begin_text_turn(
                self._served_model.engine, sampling_params.stop
            )
        if request_state and request_state.turn:
            request_id = request_id or str(uuid.uuid4())
            register_context(request_id, GenerationContext(http=request_state))
            request_state.is_queued = True
        return add(request_id=request_id)


def _extract_fields(body: Any) -> dict[str, Any]:
    fields = body.model_dump(include={*EDITABLE_FIELDS, "chat_template_kwargs"}, exclude_none=True)
    stop = fields.get("stop") or []
    hides_tools = getattr(body, "tool_choice", None) == "none"  # the host renders no tools then
    return {
        "messages": fields["messages"],
        "tools": None if hides_tools else fields.get("tools") or None,
        "stop": [stop] if isinstance(stop, str) else stop,
        "template_arguments": fields.get("chat_template_kwargs") or {},
    }


def _parse_host_fields(body: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the `fields` that the type of `body` declares to the host's types."""
    model_fields = type(body).model_fields
    return {
        name: _get_type_adapter(model_fields[name].annotation).validate_python(
            copy.deepcopy(fields[name] or [])
        )
        for name in fields.keys() & model_fields.keys()
    }


@functools.cache
def _get_type_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def _validate_template(body: Any, request: Request) -> None:
    """Raise the error, if any, that the host would raise for `request`."""
    _parse_host_fields(body, {name: getattr(request, name) for name in EDITABLE_FIELDS})
    _render_template(body, request, request.messages)


def _render_template(body: Any, request: Request, messages: list[Message]) -> str:
    host = get_engine(body.model)
    options = {"tools": request.tools, "chat_template_kwargs": request.template_arguments}
    messages = convert_messages(host, messages, flatten=not host.is_mllm)
    # Outside the request's context, or `RequestHandler` would apply its overrides too.
    apply = functools.partial(contextvars.Context().run, host._apply_chat_template)
    return TemplateCall(
        host, apply, messages, options, TemplateOverrides.from_request(request)
    ).text
