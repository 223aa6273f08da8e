"""Serves `json_schema` requests from the store. The text lane runs them outside its scheduler."""

import asyncio
import functools
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from rapid_mlx.api import guided
from rapid_mlx.engine import batched

from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.prompt_layout import Rendering
from qmlx_plugins.engine.run import Run
from qmlx_plugins.hosts.common.template_overrides import TemplateOverrides
from qmlx_plugins.hosts.patching.patch_points import HostCall, Kwargs, PatchPoint, patches
from qmlx_plugins.hosts.rapid_mlx.guided_prefill import GuidedPrefill, RestoredModel
from qmlx_plugins.hosts.rapid_mlx.http_request_state import get_current_request
from qmlx_plugins.hosts.rapid_mlx.rendering import HostEncoder, TemplateCall
from qmlx_plugins.hosts.rapid_mlx.request_context import (
    GenerationContext,
    get_request_context,
    register_context,
)
from qmlx_plugins.hosts.rapid_mlx.requests import ENGINE
from qmlx_plugins.hosts.rapid_mlx.served_model import ServedModel
from qmlx_plugins.store.layers import Caches
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.types import Message, Request

GUIDED = "rapid_mlx.api.guided"
TEMPLATE_OPTIONS = ("enable_thinking", "chat_template_kwargs")
POLL_SECONDS = 0.02  # between checks of whether a suspended prefill may resume

Submit = Callable[..., Future[Any]]


@dataclass(eq=False, kw_only=True)
class GuidedContext(GenerationContext):
    """The context of a `json_schema` request."""

    served_model: ServedModel
    messages: list[Message]  # as the host passes them to the chat template
    template_options: Kwargs
    prefill: GuidedPrefill | None = None

    def start_run(self, prompt: str) -> tuple[Run, Caches] | None:
        """Restore the longest checkpoint of `prompt`. Call this on the generation thread."""
        encoder, turn = self.served_model.encoder, self.claim_turn()
        assert encoder
        with log_exceptions("finding the messages in a guided prompt"):
            self.rendering = self._create_rendering(encoder, prompt, turn.request.messages)
        self.tokens = encoder.encode(prompt).tokens
        engine = self.served_model.engine
        started = engine.start_run(turn, self.tokens, self.rendering, can_defer=True)
        self.run = started[0] if started else None
        return started

    def _create_rendering(
        self, encoder: HostEncoder, prompt: str, client_messages: list[Message]
    ) -> Rendering | None:
        """The host renders these requests with no tools, and without our template overrides."""
        host, options = self.served_model.host, self.template_options | {"tools": None}
        render = functools.partial(
            batched.shared_apply_chat_template, host.tokenizer, model_name=host.model_name or ""
        )
        template = TemplateCall(
            host, render, self.messages, options, TemplateOverrides.from_request(Request())
        )
        template.history_text = render(self.messages, **options, add_generation_prompt=False)
        return (
            template.create_rendering(encoder, prompt, client_messages) if client_messages else None
        )


class GuidedGeneration:
    """Passes a request's context from the event loop to the host's constrained decoding loop."""

    REQUIRED_SYMBOLS = (
        PatchPoint(f"{GUIDED}:GuidedGenerator", has="_model"),
        PatchPoint(f"{GUIDED}:GuidedGenerationCancelledError"),
        PatchPoint(f"{GUIDED}:GuidedTokenLimitError"),
        PatchPoint(
            f"{ENGINE}._run_guided_generation",
            "self, prompt, json_schema, max_tokens, temperature, should_abort, ...",
        ),
    )

    def __init__(self, served_model: ServedModel) -> None:
        self._served_model = served_model
        # The abort event is the only object that the host passes from a request to its worker.
        self._contexts: WeakKeyDictionary[threading.Event, GuidedContext] = WeakKeyDictionary()

    @patches(
        f"{ENGINE}.generate_with_schema",
        "self, messages, json_schema, ...",
        uses="partial run_in_executor _model_load_executor",
    )
    async def _wrap_generate_with_schema(self, generate: HostCall, host: Any, messages: Any) -> Any:
        request_state = get_current_request()
        served_model = self._served_model.find_served_model(host)
        if not (request_state and request_state.turn and served_model):
            return await generate()
        arguments = generate.get_arguments()
        options = {name: arguments.get(name) for name in TEMPLATE_OPTIONS}
        context = GuidedContext(
            http=request_state,
            served_model=served_model,
            messages=messages,
            template_options=options,
        )
        request_id = arguments.get("request_id") or f"guided-{uuid.uuid4().hex}"
        register_context(request_id, context)
        if "submit" not in vars(executor := host._model_load_executor):
            executor.submit = functools.partial(self._submit_work, executor.submit)
        output = await generate(request_id=request_id)
        if context.run and not output.cached_tokens:
            output.cached_tokens = context.run.cached_tokens
        return output

    @patches(f"{ENGINE}._register_guided_request", "self, request_id, abort_event, ...")
    def _wrap_register_guided_request(
        self, register: HostCall, _: Any, request_id: str, abort_event: Any
    ) -> Any:
        if isinstance(context := get_request_context(request_id), GuidedContext):
            self._contexts[abort_event] = context
        return register()

    def _submit_work(self, submit: Submit, work: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Replaces the executor's `submit`, to split a request's one task into several."""
        arguments = work.keywords if isinstance(work, functools.partial) else {}
        should_abort: Any = arguments.get("should_abort")
        if (context := self._find_context(should_abort)) is None:
            return submit(work, *args, **kwargs)
        start_run = functools.partial(context.start_run, arguments["prompt"])
        context.prefill = GuidedPrefill(context.served_model, start_run, should_abort)
        generation = _prefill_and_decode(submit, context.prefill, work)
        return asyncio.run_coroutine_threadsafe(generation, asyncio.get_running_loop())

    def _find_context(self, should_abort: Any) -> GuidedContext | None:
        abort_event = getattr(should_abort, "__self__", None)
        return self._contexts.get(abort_event) if abort_event else None

    @patches(
        f"{GUIDED}:GuidedGenerator._decode_constrained",
        "self, grammar, prompt, max_tokens, temperature, should_abort",
        uses="make_prompt_cache _model",
    )
    def _wrap_decode_constrained(self, decode: HostCall, generator: Any, should_abort: Any) -> Any:
        context = self._find_context(should_abort)
        if not (context and (prefill := context.prefill) and (run := prefill.run)):
            return decode()
        host_model, prefill.outcome = generator._model, RunOutcome.COMPLETED
        generator._model = RestoredModel(host_model, run, prefill.get_caches)
        try:
            return decode()
        except guided.GuidedGenerationCancelledError:
            prefill.outcome = RunOutcome.INTERRUPTED
            raise
        except Exception as error:
            if not isinstance(error, guided.GuidedTokenLimitError):
                run.fail(error)
            raise
        finally:
            generator._model = host_model


async def _prefill_and_decode(
    submit: Submit, prefill: GuidedPrefill, decode: Callable[[], Any]
) -> Any:
    """Submit a task for each chunk, so that the host's steps run between them."""

    def run_step() -> tuple[bool, Any]:
        """Return whether the request has ended, and its result."""
        if prefill.advance_prefill():
            return False, None
        try:
            return True, decode()
        finally:
            prefill.finish_run()

    while True:
        has_ended, result = await asyncio.wrap_future(submit(run_step))
        if has_ended:
            return result
        if prefill.run and prefill.run.is_suspended:
            await asyncio.sleep(POLL_SECONDS)
