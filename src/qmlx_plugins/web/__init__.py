"""The routes under /qmlx/, and the discovery of servers by commands."""
