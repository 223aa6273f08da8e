"""Prefills predicted prompts while no request is running."""
