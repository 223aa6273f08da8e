"""The checkpoint roles, and one table of the rules that depend on a role."""

from dataclasses import dataclass
from typing import Literal

# In order of precedence: when two marks need one checkpoint, the earlier role names it.
Role = Literal[
    "pinned",  # a prefix that `qmlx-plugins warm` or `qmlx_pin` asked to keep
    "system",  # the system prompt, or the part of it that conversations share
    "history",  # the whole conversation, without the generation prompt
    "ahead",  # a prediction of the next prompt
    "question",  # the start, or nearly the end, of the latest user message
    "fork",  # the position where this prompt diverged from a stored prompt
    "reply",  # the start or the end of the reply
    "progress",  # the last completed chunk of a prefill
    "boundary",  # a position to resume from after an edit
    "step",  # where an earlier turn resumed or ended; stays in memory for a few more turns
]


@dataclass(frozen=True)
class RoleProperties:
    """How the store and the engine treat a role. Plugins decide what is written and evicted."""

    # The role that it takes once no mark of its conversation needs it. None removes it.
    demoted_role: Role | None
    # Among one conversation's checkpoints in memory, a higher value is likelier to be resumed from.
    resume_priority: int = 0
    # It ends a prefix that conversations share, so its label holds no user message.
    is_shared: bool = False
    # A checkpoint up to NEAR tokens before its mark cannot substitute for it.
    needs_exact_position: bool = False
    # It serves only an edit of earlier messages, so the active conversation does not protect it.
    is_edit_only: bool = False
    # It leaves memory as soon as the write policy has considered it.
    is_disk_only: bool = False
    # Its file may be deleted for being too close to the previous state.
    is_prunable: bool = True
    # It is included when the host exports its prompt cache.
    is_exported: bool = False


ROLE_PROPERTIES: dict[Role, RoleProperties] = {
    "pinned": RoleProperties(
        "pinned", is_shared=True, needs_exact_position=True, is_prunable=False, is_exported=True
    ),
    "system": RoleProperties(
        "system", resume_priority=6, is_shared=True, is_prunable=False, is_exported=True
    ),
    "history": RoleProperties(
        "step", resume_priority=7, needs_exact_position=True, is_exported=True
    ),
    "ahead": RoleProperties("step", resume_priority=1, needs_exact_position=True),
    "question": RoleProperties("boundary", resume_priority=4),
    "fork": RoleProperties("boundary", resume_priority=3, is_prunable=False),
    "reply": RoleProperties("step", resume_priority=2, needs_exact_position=True),
    "progress": RoleProperties(None, resume_priority=5),
    "boundary": RoleProperties("boundary", is_edit_only=True, is_disk_only=True),
    "step": RoleProperties("step", is_edit_only=True),
}
_UNKNOWN_ROLE_PROPERTIES = RoleProperties("step")


def get_role_properties(role: Role) -> RoleProperties:
    """Return the row for `role`. A file from a later release may have a role that has no row."""
    return ROLE_PROPERTIES.get(role, _UNKNOWN_ROLE_PROPERTIES)
