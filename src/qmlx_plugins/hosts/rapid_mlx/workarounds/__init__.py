"""Workarounds for defects in Rapid-MLX."""
