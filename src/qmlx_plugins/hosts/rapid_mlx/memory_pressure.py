"""Handles low memory: the host's admission check, its evictions, and a failed step.

The host evicts at two thresholds. The lower one is 0.9 of its memory cap, which the weights alone
can exceed permanently, so the active conversation stays in memory. At the cap itself, only the
prefix that a waiting request has reserved stays.
"""

import copy
import sys
import time
from typing import Any

import wrapt
from rapid_mlx.errors import BackpressureError
from rapid_mlx.service import helpers

from qmlx_plugins.engine.scheduler.memory_planner import describe_overflow
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.rapid_mlx.served_model import ServedModel
from qmlx_plugins.support import problems
from qmlx_plugins.support.errors import log_exceptions

SCHEDULER = "rapid_mlx.scheduler:Scheduler"


class EvictableCacheProxy(wrapt.ObjectProxy):  # type: ignore[misc]
    """The host's cache, made to appear non-empty so that the scheduler tries to evict."""

    _entries = (None,)


class TrimmableCacheProxy(EvictableCacheProxy):
    """An `EvictableCacheProxy` for the lower threshold, which protects the active conversation."""


class MemoryPressureHandler:
    REQUIRED_SYMBOLS = (
        PatchPoint(f"{SCHEDULER}._resolve_metal_cap_bytes", "self"),
        PatchPoint(f"{SCHEDULER}._resolve_pressure_evict_fraction", "self"),
        PatchPoint(f"{SCHEDULER}._current_metal_active_bytes", "self"),
        PatchPoint(
            "rapid_mlx.service.helpers:ContextLengthExceeded", "prompt_tokens, limit, message"
        ),
    )

    def __init__(self, served_model: ServedModel) -> None:
        self._served_model, self._engine = served_model, served_model.engine
        self._engine.get_host_headroom = self._get_headroom

    def _get_headroom(self) -> int | None:
        """Return the bytes left below the host's lower threshold, or None if it has no cap."""
        scheduler = self._served_model.scheduler
        if cap_bytes := getattr(scheduler, "_resolve_metal_cap_bytes", int)():
            threshold = cap_bytes * scheduler._resolve_pressure_evict_fraction()
            return int(threshold - scheduler._current_metal_active_bytes())
        return None

    @patches("rapid_mlx.service.helpers:enforce_context_length", "engine, prompt_tokens, ...")
    def _enforce_length(self, enforce: HostCall, _: Any, engine: Any, prompt_tokens: int) -> Any:
        """Reject a prompt that cannot fit in memory, like one that exceeds the context window."""
        max_tokens = enforce()
        limit = (
            self._engine.max_prompt_tokens if self._served_model.serves_component(engine) else None
        )
        if limit is not None and prompt_tokens > limit:
            message = describe_overflow(prompt_tokens, limit)
            raise helpers.ContextLengthExceeded(
                prompt_tokens=prompt_tokens, limit=limit, message=message
            )
        return max_tokens

    @patches(
        f"{SCHEDULER}._enforce_metal_cap_at_admission",
        "self, request",
        uses="prompt_token_ids num_prompt_tokens _evict_one_prefix_cache_entry",
    )
    def _wrap_enforce_metal_cap_at_admission(
        self, check_admission: HostCall, scheduler: Any, request: Any
    ) -> None:
        """Count only uncached tokens. The host checks before its lookup, and counts them all."""
        encoder, uncached_request = self._served_model.encoder, None
        is_served = self._served_model.serves_component(scheduler)
        if is_served and scheduler.running and self._engine.store.disk_capacity:
            return  # our scheduler makes it wait, or moves the other prefills to disk
        if is_served and encoder and scheduler._resolve_metal_cap_bytes():
            with log_exceptions("looking up a prompt"):
                if isinstance(request.prompt, str):
                    tokens = encoder.encode(request.prompt).tokens
                    cached_tokens, in_memory = self._engine.reserve_prefix(request, tokens)
                    uncached_request = copy.copy(request)
                    uncached_request.prompt_token_ids = tokens[
                        cached_tokens if in_memory else 0 :
                    ].tolist()
                    uncached_request.num_prompt_tokens = len(uncached_request.prompt_token_ids)
        try:
            check_admission(request=uncached_request or request)
            return
        except BackpressureError:
            if uncached_request is None or len(uncached_request.prompt_token_ids) == len(tokens):
                raise
        finally:
            self._engine.release_reservation(request)  # the lookup reserves it again
        check_admission()  # without the reservation, the host can evict the cached prefix too

    @patches(
        f"{SCHEDULER}._reclaim_prefix_cache_for_prefill",
        "self, request, cohort_need",
        uses="_entries _evict_one_prefix_cache_entry",
    )
    def _wrap_reclaim_prefix_cache_for_prefill(
        self, reclaim: HostCall, scheduler: Any, cohort_need: int | None
    ) -> Any:
        if not self._served_model.serves_component(scheduler):
            return reclaim()
        cache = scheduler.memory_aware_cache
        at_cap = cohort_need is not None
        scheduler.memory_aware_cache = (
            EvictableCacheProxy(cache) if at_cap else TrimmableCacheProxy(cache)
        )
        try:
            return reclaim()
        finally:
            scheduler.memory_aware_cache = cache

    @patches(f"{SCHEDULER}._evict_one_prefix_cache_entry", "self, keep_mru")
    def _wrap_evict_one_prefix_cache_entry(
        self, evict: HostCall, scheduler: Any, keep_mru: bool
    ) -> Any:
        if not self._served_model.serves_component(scheduler):
            return evict()
        cache = scheduler.memory_aware_cache
        protect_active = keep_mru or isinstance(cache, TrimmableCacheProxy)
        return (len(cache) > 0 and evict(keep_mru=False)) or self._engine.evict_one(
            protect_active=protect_active
        )

    @patches(f"{SCHEDULER}._recover_from_generation_error", "self")
    def _wrap_recover_from_generation_error(self, recover: HostCall, scheduler: Any) -> Any:
        """Save the cache after the host drops its requests: another error may end the process."""
        if not self._served_model.serves_component(scheduler):
            return recover()
        error = sys.exception()
        self._served_model.batch_driver.fail_runs(scheduler.batch_generator, error)
        aborted = recover()  # frees their memory first
        self._served_model.save_cache()
        saved = "The rest of the cache was saved. " if self._engine.is_persistent else ""
        problems.report_problem(
            "step",
            f"Generation failed at {time.strftime('%H:%M on %d %b')} ({type(error).__name__}), "
            f"and its requests were dropped. {saved}The server's log has the error. "
            "If memory ran out, close other apps that use the GPU.",
            until=problems.after_recovery(),
        )
        return aborted
