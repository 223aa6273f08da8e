"""Redirects the host's cache routes and disk writers to the store."""

import functools
from typing import Any

from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.rapid_mlx.memory_pressure import SCHEDULER
from qmlx_plugins.hosts.rapid_mlx.served_model import ServedModel
from qmlx_plugins.support.errors import log
from qmlx_plugins.types import NEAR, Write
from qmlx_plugins.types.roles import ROLE_PROPERTIES

CORE = "rapid_mlx.engine_core:EngineCore"
LANE = "rapid_mlx.mllm_scheduler:MLLMScheduler"
CACHE = "rapid_mlx.memory_cache:MemoryAwarePrefixCache"
EXPORTED_ROLES = [role for role, properties in ROLE_PROPERTIES.items() if properties.is_exported]
MEBIBYTE = 1 << 20


class PrefixCacheAdapter:
    REQUIRED_SYMBOLS = (
        PatchPoint("rapid_mlx.scheduler:SchedulerConfig", has="kv_disk_checkpoint_interval"),
        PatchPoint(f"{CORE}._run_on_step_thread", "self, func, args, kwargs"),
        PatchPoint(f"{CACHE}.remove", "self, tokens"),
    )

    def __init__(self, served_model: ServedModel) -> None:
        self._served_model, self._engine = served_model, served_model.engine

    def _replaces_cache(self, cache: Any) -> bool:
        """Return whether the store replaces `cache`, one of the host's prefix caches."""
        host_cache = getattr(self._served_model.scheduler, "memory_aware_cache", None)
        return self._engine.is_caching and cache is getattr(host_cache, "__wrapped__", host_cache)

    @patches(f"{SCHEDULER}._maybe_disk_checkpoint", "self, ...")
    def _wrap_maybe_disk_checkpoint(self, write: HostCall, scheduler: Any) -> None:
        if not scheduler.config.kv_disk_checkpoint_interval:
            return
        if self._engine.policy.allows_write(Write("periodic", keyed=False)):
            write()
        else:
            _log_skipped_checkpoints()

    @patches(f"{SCHEDULER}.clear_prefix_cache", "self, ...")
    def _wrap_scheduler_clear(self, clear: HostCall, scheduler: Any) -> Any:
        """Evict from memory but keep the files, because the host's idle timer calls this too."""
        cleared = clear()
        if scheduler is self._served_model.scheduler:
            self._engine.evict_all()
        return cleared

    @patches(f"{CORE}.clear_prefix_cache", "self, ...")
    def _wrap_core_clear(self, clear: HostCall, core: Any) -> Any:
        if core is self._served_model.core:
            core._run_on_step_thread(self._clear_store)
        return clear()

    def _clear_store(self) -> None:
        """Delete this model's files too: after the host's clear route, requests must be cold."""
        if not self._served_model.scheduler.has_requests():  # otherwise the host rejects the call
            self._engine.clear_cache()

    @patches(f"{CORE}.load_cache_from_disk", "self, ...")
    @patches(f"{LANE}.load_prefix_cache_from_disk", "self, ...")
    def _wrap_load_cache(self, load: HostCall, component: Any) -> Any:
        return 0 if self._served_model.serves_component(component) else load()

    @patches(f"{CORE}.save_cache_to_disk", "self, ...")
    @patches(f"{LANE}.save_prefix_cache_to_disk", "self, ...")
    def _wrap_save_cache(self, save: HostCall, component: Any) -> Any:
        if not self._served_model.serves_component(component):
            return save()
        if component is self._served_model.core:
            component._run_on_step_thread(self._served_model.save_cache)
        else:
            self._served_model.host.execute_on_model_worker_sync(self._served_model.save_cache)
        return self._engine.is_persistent

    @patches(f"{CACHE}.store", "self, tokens, cache, evict_prefixes, message_boundary, ...")
    def _wrap_store(self, store: HostCall, cache: Any, tokens: Any) -> Any:
        """Skip the host's warm-up prompt, which would cost a whole recurrent state."""
        return not (self._replaces_cache(cache) and len(tokens) < NEAR) and store()

    @patches(f"{CACHE}.get_stats", "self")
    def _wrap_get_stats(self, get: HostCall, cache: Any) -> Any:
        stats = get()
        if self._replaces_cache(cache):
            usage = self._engine.usage
            used_bytes, limit_bytes = (
                stats["current_memory_bytes"] + usage.memory_bytes,
                usage.memory_limit,
            )
            stats["entry_count"] += usage.checkpoint_count
            stats["memory_utilization"] = round(used_bytes / limit_bytes, 4) if limit_bytes else 0.0
            for name, size in (("current", used_bytes), ("max", limit_bytes)):
                stats[f"{name}_memory_bytes"] = size
                stats[f"{name}_memory_mb"] = round(size / MEBIBYTE, 2)
        return stats

    @patches(f"{CACHE}.save_to_disk", "self, ...")
    def _wrap_save_to_disk(self, save: HostCall, cache: Any) -> Any:
        """Export in the host's format, by copying checkpoints into its cache temporarily."""
        if not self._replaces_cache(cache):
            return save()
        copied_keys = []
        try:
            for tokens, load_layers in self._engine.export_checkpoints(EXPORTED_ROLES):
                if (key := tokens.tolist()) not in cache:
                    copied_keys.append(key)
                    cache.store(key, load_layers(), evict_prefixes=False, message_boundary=True)
            return save()
        finally:
            for key in copied_keys:
                cache.remove(key)


@functools.cache
def _log_skipped_checkpoints() -> None:
    log.info("qmlx-plugins skips the host's periodic checkpoints: no prompt could match them")
