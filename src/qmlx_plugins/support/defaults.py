"""Defaults shared by the config and the plugin loader. Fast to import, for the linter."""

BUILTINS = ("hybrid_cache", "interrupt", "eviction", "prefill_ahead", "stability")
HOOK_TIMEOUT_SECONDS = 3.0  # the default of hooks.time_limit
