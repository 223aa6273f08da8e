"""Rapid-MLX's vision lane, which serves a checkpoint that has a vision tower."""
