"""Decides what the generation thread prefills next, and how much of it."""
