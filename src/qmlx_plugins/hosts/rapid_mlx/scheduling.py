"""Patches the text lane's scheduler: a request's lookup, admission to the batch, and exit.

A waiting request holds no cache. It reports the length of its cached prefix to the scheduler, and
restores the best checkpoint when it enters the batch.
"""

from typing import Any
from weakref import ref

from mlx_lm.models.cache import KVCache

from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.prompt_layout import find_message_boundary
from qmlx_plugins.engine.request_context import ContextCaches, ContextTokens
from qmlx_plugins.engine.run import Run
from qmlx_plugins.engine.tokenization import IncrementalEncoder
from qmlx_plugins.hosts.common import batch_caches, batch_driver
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.rapid_mlx import modes
from qmlx_plugins.hosts.rapid_mlx.http_request_state import HttpRequestState
from qmlx_plugins.hosts.rapid_mlx.memory_pressure import SCHEDULER
from qmlx_plugins.hosts.rapid_mlx.request_context import (
    GenerationContext,
    get_request_context,
)
from qmlx_plugins.hosts.rapid_mlx.served_model import ServedModel
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.support.tokens import count_common_prefix, to_token_array
from qmlx_plugins.types import NEAR, Mark
from qmlx_plugins.web import bypasses


class TextLaneDriver:
    """Serves the text lane's prompts from the store. Owned by the generation thread."""

    REQUIRED_SYMBOLS = (
        PatchPoint(
            SCHEDULER,
            has="batch_generator config memory_aware_cache waiting _kv_quant_live_disabled",
        ),
        PatchPoint(f"{SCHEDULER}._schedule_waiting", "self", uses="remaining_tokens insert"),
        PatchPoint("rapid_mlx.engine_core:EngineCore", has="_running"),
        PatchPoint("rapid_mlx.memory_cache:MemoryAwarePrefixCache", has="_stats probe"),
        PatchPoint("rapid_mlx.request:Request", has="cached_tokens cache_hit_type pflash_metadata"),
    )

    def __init__(self, served_model: ServedModel) -> None:
        self._served_model, self._engine = served_model, served_model.engine

    @patches(f"{SCHEDULER}.add_request", "self, request", uses="_fetch_memory_aware_prefix")
    def _add_request(self, add: HostCall, scheduler: Any, request: Any) -> None:
        context = get_request_context(request.request_id)
        if context:
            context.http.host_request, context.http.tokenizer = request, scheduler.tokenizer
        add()
        if context is None:
            return
        if (request.pflash_metadata or {}).get("compressed"):
            modes.report_fallback(modes.COMPRESSED)
            bypasses.set_bypass_reason(context.http.turn, bypasses.COMPRESSED)
        if not _uses_store(request) and scheduler is self._served_model.scheduler:
            turn = context.claim_turn()
            turn.tier = "host"
            self._engine.record_lookup(
                turn, to_token_array(request.prompt_token_ids), request.cached_tokens
            )

    @patches(f"{SCHEDULER}._fetch_memory_aware_prefix", "self, request, ...")
    def _wrap_fetch_memory_aware_prefix(
        self, fetch: HostCall, scheduler: Any, request: Any
    ) -> None:
        context, is_reserved = get_request_context(request.request_id), False
        if context and self._served_model.serves_component(scheduler):
            with log_exceptions("looking up a prompt"):
                is_reserved = self._reserve_prefix(request, context, scheduler.memory_aware_cache)
        if is_reserved:
            scheduler._reclaim_prefix_cache_for_prefill(request)
        else:
            fetch()

    def _reserve_prefix(self, request: Any, context: GenerationContext, host_cache: Any) -> bool:
        """Reserve the cached prefix. Return False if `host_cache` has a longer, imported one."""
        encoder, prompt = self._served_model.encoder, request.prompt
        assert encoder
        tokens = (
            encoder.encode(prompt).tokens if isinstance(prompt, str) else to_token_array(prompt)
        )
        cached_tokens, in_memory = self._engine.reserve_prefix(request, tokens)
        if (
            host_cache
            and host_cache.probe(request.prompt_token_ids).matched_tokens > cached_tokens + NEAR
        ):
            self._engine.release_reservation(request)
            bypasses.set_bypass_reason(context.http.turn, bypasses.IMPORTED)
            return False
        _set_cached_tokens(request, cached_tokens if in_memory else 0)
        context.tokens, context.host_request = tokens, ref(request)
        context.is_warm = cached_tokens > len(tokens) // 2
        request.remaining_tokens = ContextTokens(request.remaining_tokens, context)
        return True

    @patches("rapid_mlx.engine_core:EngineCore._await_admission_wave", "self", uses="scheduler")
    async def _wrap_await_admission_wave(self, wait: HostCall, core: Any) -> None:
        """An idle host waits 8 ms for more prompts to batch. Warm prompts gain nothing from it."""
        waiting = [request.remaining_tokens for request in list(core.scheduler.waiting)]
        are_warm = (isinstance(rest, ContextTokens) and rest.context.is_warm for rest in waiting)
        if not (waiting and all(are_warm)):
            await wait()

    @patches(f"{SCHEDULER}._validated_prompt_tail_cost", "self, request")
    def _wrap_tail_cost(self, cost: HostCall, _: Any, request: Any) -> Any:
        return len(request.remaining_tokens) if _uses_store(request) else cost()

    @patches(f"{SCHEDULER}._prefill_cohort_fits", "self, request")
    def _admit_to_batch(self, is_compatible: HostCall, _: Any, request: Any) -> Any:
        """Admit at once: our scheduler, not the host's, decides which prefill waits."""
        return _uses_store(request) or is_compatible()

    @patches(f"{SCHEDULER}._resolve_snapshot_boundary", "self, request")
    def _wrap_resolve_snapshot_boundary(self, resolve: HostCall, _: Any, request: Any) -> Any:
        return 0 if _uses_store(request) else resolve()

    @patches(f"{SCHEDULER}._shared_prefix_local_split", "self, request, ...")
    def _wrap_shared_prefix_local_split(self, split: HostCall, _: Any, request: Any) -> Any:
        return None if _uses_store(request) else split()

    @patches(
        f"{batch_driver.GENERATOR}.insert", "self, prompts, max_tokens, caches, all_tokens, ..."
    )
    def _wrap_insert(self, insert: HostCall, generator: Any, prompts: Any) -> Any:
        pending = prompts[0] if prompts else None
        if not (
            isinstance(pending, ContextTokens)
            and self._served_model.batch_driver.serves_generator(generator)
        ):
            return insert()
        context = pending.context
        request = context.host_request()
        caches = self._start_run(context, request.prompt)
        prompt = request.prompt_token_ids
        cached_tokens = 0 if caches is None else context.run.cached_tokens
        _set_cached_tokens(request, cached_tokens)
        stats = self._served_model.scheduler.memory_aware_cache._stats
        stats.hits += bool(cached_tokens)
        stats.misses += not cached_tokens
        stats.tokens_saved += cached_tokens
        # With `all_tokens`, penalties see the whole prompt, as they do in a cold run.
        options = insert.get_arguments() | {
            "caches": [caches],
            "all_tokens": [prompt[:cached_tokens]],
        }
        del options["prompts"]
        return generator.insert_segments([[request.remaining_tokens]], **options)

    def _start_run(
        self, context: GenerationContext, prompt: object
    ) -> ContextCaches[GenerationContext] | None:
        """Set `context.run` and return its caches. With None, the host prefills all of `prompt`."""
        encoder, tokens = self._served_model.encoder, context.tokens
        if encoder is None or tokens is None or context.http.has_ended:
            return None
        with log_exceptions("resuming a prompt"):
            turn = context.claim_turn()
            context.rendering = context.http.create_rendering(turn, encoder, prompt)
            if started := self._engine.start_run(turn, tokens, context.rendering, can_defer=True):
                context.run, caches = started
                plan_preamble_checkpoint(context.run, context.http, encoder)
                return ContextCaches(caches, context)
        return None

    @patches(f"{SCHEDULER}._close_batch_generator", "self")
    def _wrap_close_batch_generator(self, close: HostCall, scheduler: Any) -> None:
        """Finish the batch's runs. It has some only after an error or as the model unloads."""
        if scheduler is self._served_model.scheduler:
            is_unloading = not self._served_model.core._running
            if scheduler.batch_generator is not None:
                outcome = RunOutcome.INTERRUPTED if is_unloading else RunOutcome.STATE_INVALID
                self._served_model.batch_driver.finish_runs(scheduler.batch_generator, outcome)
            if is_unloading:
                self._served_model.close()
        close()

    @patches("rapid_mlx.singleton_cache_fastpath:_copy_exact_layer", "cache_obj")
    def _copy_layer(self, copy_layer: HostCall, _: Any, cache_obj: Any) -> Any:
        """Alias the KV buffers, which a batch of one would copy at each change of stage."""
        if type(cache_obj) is KVCache and self._engine.is_caching:
            return batch_caches.alias_kv_cache(cache_obj, cache_obj.offset)
        return copy_layer()


def plan_preamble_checkpoint(
    run: Run, request_state: HttpRequestState, encoder: IncrementalEncoder
) -> None:
    """Plan a checkpoint at the end of a system prompt that the prefill route received alone.

    Qwen's template rejects a lone system message, so the host renders it with two different user
    messages and serves the first. The preamble ends where the two prompts diverge.
    """
    messages = run.turn.request.messages if run.turn else []
    if request_state.template and [message.get("role") for message in messages] == ["system"]:
        second_prompt = encoder.encode(request_state.template.text)
        if (end := count_common_prefix(run.tokens, second_prompt.tokens)) < len(run.tokens):
            run.plan_checkpoints(
                [Mark(find_message_boundary(second_prompt.anchors, end), "system")]
            )


def _uses_store(request: Any) -> bool:
    return isinstance(request.remaining_tokens, ContextTokens)


def _set_cached_tokens(request: Any, cached_tokens: int) -> None:
    request.cached_tokens, request.cache_hit_type = (
        cached_tokens,
        "prefix" if cached_tokens else "miss",
    )
    request.remaining_tokens = request.prompt_token_ids[cached_tokens:]
