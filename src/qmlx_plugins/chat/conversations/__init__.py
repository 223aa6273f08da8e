"""Finds the previous turn of a request, because clients send no conversation id.

`matcher` finds the most probable previous turn, for cache management and diagnostics, where a
false match costs only time. `continuations` requires proof, for the settings that change a prompt.
"""
