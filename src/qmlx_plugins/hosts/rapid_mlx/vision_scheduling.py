"""Patches the vision lane: a request's arrival, prefill and exit, and the clear route."""

import uuid
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from rapid_mlx import mllm_batch_generator as host
from rapid_mlx.request import ClientRequestError

from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.scheduler.memory_planner import describe_overflow
from qmlx_plugins.hosts.common.deferred_eval import defer_async_eval
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.rapid_mlx.http_request_state import get_current_request
from qmlx_plugins.hosts.rapid_mlx.request_context import (
    GenerationContext,
    get_request_context,
    register_context,
)
from qmlx_plugins.hosts.rapid_mlx.scheduling import plan_preamble_checkpoint
from qmlx_plugins.hosts.rapid_mlx.served_model import ServedModel
from qmlx_plugins.hosts.rapid_mlx.vision.lane import VisionLane, VisionPrompt
from qmlx_plugins.hosts.rapid_mlx.workarounds.vision_batch_failure import isolate_failure
from qmlx_plugins.support import problems
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.web import bypasses

SCHEDULER = "rapid_mlx.mllm_scheduler:MLLMScheduler"
GENERATOR = "rapid_mlx.mllm_batch_generator:MLLMBatchGenerator"
BATCH = "rapid_mlx.mllm_batch_generator:MLLMBatch"


@dataclass
class VisionRequestView:
    """A vision lane request, with the attribute names of a text lane request."""

    request: Any

    def __post_init__(self) -> None:
        self.prompt, self.output_token_ids = self.request.prompt, self.request.output_tokens

    def get_finish_reason(self) -> object:
        return self.request.status.get_finish_reason(self.request.status)


class VisionLaneDriver:
    """Serves the vision lane's prompts from the store.

    The `add_request` wrappers run on the event loop, and the others on the generation thread.
    """

    REQUIRED_SYMBOLS = (
        PatchPoint(SCHEDULER, has="batch_generator cooperative_prefill request_id_to_uid requests"),
        PatchPoint(SCHEDULER, has="running uid_to_request_id waiting"),
        PatchPoint(GENERATOR, has="active_batch unprocessed_requests _prefix_cache_tokens_saved"),
        PatchPoint(GENERATOR, has="_prefix_cache_hits _prefix_cache_misses"),
        PatchPoint(f"{GENERATOR}._next_unlocked", "self", uses="_pending_prefill extract_cache"),
        PatchPoint(f"{GENERATOR}._next_unlocked", "self", uses="mx async_eval"),
        PatchPoint(f"{SCHEDULER}._ensure_batch_generator", "self", uses="cooperative_prefill"),
        PatchPoint(BATCH, has="cache cache_layout logprobs num_tokens requests uids y"),
        PatchPoint(
            f"{BATCH}Request", has="cached_tokens images input_ids prompt request_id uid videos"
        ),
        PatchPoint(f"{BATCH}Response", has="finish_reason prompt_cache token uid"),
    )

    def __init__(self, served_model: ServedModel) -> None:
        self._served_model, self._engine = served_model, served_model.engine

    def _find_lane(self, component: object) -> VisionLane | None:
        """Return this model's lane if `component` is its scheduler or generator."""
        lane = self._served_model.vision_lane
        if lane and component is lane.scheduler.batch_generator:
            lane.bind_generator(component)
            return lane
        return lane if lane and component is lane.scheduler else None

    @patches(f"{SCHEDULER}.add_request", "self, prompt, images, videos, ...")
    def _add_request(
        self, add: HostCall, scheduler: Any, stop: list[str] | None, request_id: str | None
    ) -> Any:
        request_state, lane = get_current_request(), self._find_lane(scheduler)
        if lane is None or request_state is None:
            return add()
        if request_state.path == "/v1/completions":
            stop = request_state.begin_text_turn(self._engine, stop or [])
        request_id = request_id or str(uuid.uuid4())
        if request_state.turn:
            register_context(request_id, GenerationContext(http=request_state))
            request_state.is_queued = True
        add(stop=stop, request_id=request_id)
        if request := scheduler.requests.get(request_id):
            request_state.host_request = VisionRequestView(request)
            request_state.tokenizer = self._served_model.tokenizer
        return request_id

    @patches("rapid_mlx.engine_core:EngineCore.add_request", "self, prompt, ...")
    async def _add_text_request(self, add: HostCall, core: Any, prompt: Any) -> Any:
        if (lane := self._served_model.vision_lane) and self._served_model.serves_component(core):
            await lane.wait_for_shared_prefix(prompt)
        return await add()

    @patches(f"{SCHEDULER}._schedule_waiting", "self", uses="waiting popleft running")
    def _wrap_schedule_waiting(self, admit: HostCall, scheduler: Any) -> Any:
        if self._find_lane(scheduler) and (queue := self._served_model.vision_queue):
            turns = {
                request_id: context.http.turn
                for request_id in list(scheduler.requests)
                if (context := get_request_context(request_id)) and context.http.turn
            }
            with log_exceptions("scheduling the vision lane"):
                queue.schedule_step(turns)
        return admit()

    @patches(f"{GENERATOR}._preprocess_request", "self, request")
    def _wrap_preprocess_request(self, prepare: HostCall, generator: Any, request: Any) -> None:
        """The host would tokenize the whole history, and decode and scale every image in it."""
        lane = self._find_lane(generator)
        with isolate_failure(lane, request):
            prompt = self._encode_prompt(lane, request) if lane else None
            if prompt is None:
                prepare()
                return
            request.input_ids = prompt.encoded.tokens  # the host reads only its size
            limit = self._engine.max_prompt_tokens
            if limit is not None and len(request.input_ids) > limit:  # including image tokens
                raise ClientRequestError(describe_overflow(len(request.input_ids), limit))

    def _encode_prompt(self, lane: VisionLane, request: Any) -> VisionPrompt | None:
        """Return the prompt of `request`, or None if the host must preprocess it."""
        if not self._engine.is_caching and lane.scheduler.config.enable_prefix_cache:
            lane.discard_prompts(lane.prompts.keys() & {request.request_id})
            return None
        try:
            return lane.get_prompt(request)
        except Exception as error:  # if the request is invalid, the host reports its own error
            if context := get_request_context(request.request_id):
                context.bypass_cause = str(error)
            return None

    @patches(f"{GENERATOR}._lookup_exact_text_prefix", "self, request")
    def _wrap_lookup_exact_text_prefix(self, lookup: HostCall, generator: Any, request: Any) -> Any:
        lane, caches = self._find_lane(generator), None
        context, prompt = get_request_context(request.request_id), _get_prompt(lane, request)
        if lane is None or prompt is None:
            if lane and context and context.bypass_cause:
                _report_bypass(context)
            return lookup()
        if run := prompt.run:  # it was suspended
            caches = lane.bind_caches(request.uid, run, run.resume_prefill())
            request.cached_tokens = run.cached_tokens
            return caches
        with log_exceptions("resuming a prompt"):
            if context:
                turn = context.claim_turn()
                rendering = context.http.create_rendering(turn, prompt.encoder, request.prompt)
                caches = lane.start_run(request.uid, prompt, turn, rendering)
                if prompt.run:
                    plan_preamble_checkpoint(prompt.run, context.http, prompt.encoder)
        cached_tokens = request.cached_tokens = prompt.run.cached_tokens if prompt.run else 0
        generator._prefix_cache_hits += bool(cached_tokens)
        generator._prefix_cache_misses += not cached_tokens
        generator._prefix_cache_tokens_saved += cached_tokens
        return caches

    @patches(f"{GENERATOR}._vision_encoding_steps", "self, request, cache")
    def _wrap_vision_encoding_steps(
        self, prefill: HostCall, generator: Any, request: Any, cache: Any
    ) -> Any:
        lane = self._find_lane(generator)
        prompt = _get_prompt(lane, request)
        if lane:
            lane.begin_prefill(request.request_id, prompt)
        return lane.prefill_prompt(prompt, cache) if lane and prompt else prefill()

    @patches(f"{GENERATOR}.next", "self")
    def _wrap_next(self, step: HostCall, generator: Any) -> Any:
        if (lane := self._find_lane(generator)) is None:
            return step()
        self._engine.run_maintenance()
        try:
            batch = generator.active_batch
            if batch is not None and batch.num_tokens[0] == 1:
                mx.async_eval(batch.y, batch.logprobs)
            with defer_async_eval(host, is_first=batch is None):
                responses = step()
            for run in lane.runs.values():
                run.raise_if_invalid()
        except Exception as error:
            lane.fail_runs(error)
            raise
        lane.record_tokens(responses)
        return responses

    @patches(f"{BATCH}.extract_cache", "self, idx")
    def _wrap_extract_cache(self, extract: HostCall, batch: Any) -> Any:
        """At the end of a reply, the host would copy the cache that it is about to drop."""
        is_single = batch.cache_layout == "singleton_regular"
        if is_single and _get_prompt(self._served_model.vision_lane, batch.requests[0]):
            return batch.cache
        return extract()

    @patches(f"{GENERATOR}.remove", "self, uids")
    def _wrap_remove(self, remove: HostCall, generator: Any, uids: list[int]) -> None:
        if lane := self._find_lane(generator):
            for uid in lane.runs.keys() & uids:
                lane.runs.pop(uid).finish(RunOutcome.INTERRUPTED)
        remove()

    @patches(f"{SCHEDULER}._cleanup_finished", "self, finished_ids")
    def _clean_up(self, clean: HostCall, scheduler: Any, finished_ids: Any) -> None:
        """Remove a request that hit a stop string. The host would continue to decode it."""
        if lane := self._find_lane(scheduler):
            for uid in lane.runs.keys() & map(scheduler.request_id_to_uid.get, finished_ids):
                lane.runs.pop(uid).finish(RunOutcome.COMPLETED)
                scheduler.batch_generator.remove([uid])
        clean()

    @patches(f"{SCHEDULER}._clear_prefix_cache_on_worker", "self, ...")
    def _wrap_clear_prefix_cache_on_worker(self, clear: HostCall, scheduler: Any) -> Any:
        cleared = clear()
        if self._served_model.serves_component(scheduler) and not self._served_model.is_busy:
            self._engine.clear_cache()
            return True
        return cleared


def _get_prompt(lane: VisionLane | None, request: Any) -> VisionPrompt | None:
    return lane.prompts.get(request.request_id) if lane else None


def _report_bypass(context: GenerationContext) -> None:
    problems.report_problem(
        "vision",
        f"A request was left to the host's own cache: {context.bypass_cause}.",
        until=problems.after_recovery(),
        private=context.bypass_cause,
    )
    bypasses.set_bypass_reason(context.http.turn, bypasses.UNSUPPORTED_MEDIA)
