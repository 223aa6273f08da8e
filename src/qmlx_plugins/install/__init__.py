"""Loads this package into a server's Python environment, without changing its packages."""
