"""The values that hooks receive and return."""

from qmlx_plugins.types.checkpoints import NEAR, Entry, Guess, Mark, Prompt, Reason, Write
from qmlx_plugins.types.request import Message, Request
from qmlx_plugins.types.roles import Role
from qmlx_plugins.types.turn import Cold, ColdKind, Outcome, Turn

__all__ = [
    "NEAR",
    "Cold",
    "ColdKind",
    "Entry",
    "Guess",
    "Mark",
    "Message",
    "Outcome",
    "Prompt",
    "Reason",
    "Request",
    "Role",
    "Turn",
    "Write",
]
