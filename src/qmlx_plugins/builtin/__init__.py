"""The built-in plugins. They hold policy only, and use the same hooks as any other."""
