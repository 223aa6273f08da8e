"""Workarounds for defects in the mlx-lm library, which both hosts use."""
