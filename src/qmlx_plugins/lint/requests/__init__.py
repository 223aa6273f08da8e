"""Checks request logs: parses them, pairs consecutive turns and measures each cache miss."""
