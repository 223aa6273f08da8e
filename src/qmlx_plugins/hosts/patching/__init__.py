"""Declares, checks and applies patches to a host."""
