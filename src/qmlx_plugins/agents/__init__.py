"""The settings that connect each supported agent to a local server."""
