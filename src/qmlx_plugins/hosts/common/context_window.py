"""Reads a model's context window from its config.json."""

from typing import Any

_WINDOW_KEYS = ("max_position_embeddings", "max_seq_len", "n_positions", "seq_length")


def read_context_window(config: dict[str, Any]) -> int | None:
    """Return the window in tokens, or None if `config` declares none."""
    config = config | (config.get("text_config") or {})
    window = next((config[key] for key in _WINDOW_KEYS if config.get(key)), None)
    if not isinstance(window, int):
        return None
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn":
        # Users enable YaRN without raising max_position_embeddings.
        scaled_window = rope.get("original_max_position_embeddings", 0) * rope.get("factor", 1)
        return max(window, int(scaled_window))
    return window
