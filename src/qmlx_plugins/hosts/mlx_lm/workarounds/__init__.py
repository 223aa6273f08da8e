"""Workarounds for defects that affect only `mlx_lm.server`."""
