"""Checkpoints in memory and on disk. Only `layers`, and `store` through it, import MLX."""
