"""Code that the mlx-lm and Rapid-MLX adapters share."""
