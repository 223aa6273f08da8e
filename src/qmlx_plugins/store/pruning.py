"""Chooses which of a conversation's older states to remove from disk or memory."""

from qmlx_plugins.store.file_format import CheckpointFile
from qmlx_plugins.types.roles import get_role_properties

RECENT_STATE_COUNT = 32  # a conversation's latest states, pruned only when the disk is full
PROTECTED_STATE_COUNT = 3  # its latest states, which are never redundant
MIN_SPACING = 512  # tokens between old states
STEP_TOKENS = 131_072  # the memory budget of a conversation and its steps, in tokens of KV
MIN_STEPS = 2  # the latest steps, which have priority over older ones


def count_fitting_steps(free_tokens: int, state_tokens: int) -> int:
    """Return how many `step` states fit in `free_tokens`, the unused part of STEP_TOKENS."""
    return max(0, free_tokens // max(1, state_tokens))


def find_prunable_states(states: list[CheckpointFile], state_tokens: int) -> list[CheckpointFile]:
    """Return the old `states` that are too close to the previous one. Pass them shortest first.

    `state_tokens` is the size of a state in tokens of KV. With at least that spacing, the old
    states that remain are smaller in total than their KV.
    """
    preamble_end = max(
        (state.end for state in states if get_role_properties(state.role).is_shared), default=0
    )
    prunable, retained_end = [], 0
    for state in states[:-RECENT_STATE_COUNT]:
        if state.end > preamble_end and _is_too_close(state, retained_end, state_tokens):
            prunable.append(state)
        else:
            retained_end = state.end
    return prunable


def find_redundant_states(
    lineage: dict[CheckpointFile, CheckpointFile | None],
) -> set[CheckpointFile]:
    """Return the states to evict first. `lineage` maps each state to the previous one."""
    successor_counts: dict[CheckpointFile | None, int] = {}  # on the longest branch after each
    for state, previous in reversed(lineage.items()):
        successor_counts[previous] = max(
            successor_counts.get(previous, 0), successor_counts.get(state, 0) + 1
        )
    redundant = set()
    # The last retained position, up to each state.
    retained_ends: dict[CheckpointFile | None, int] = {}
    for state, previous in lineage.items():
        retained_end = retained_ends.get(previous, 0)
        is_old = successor_counts.get(state, 0) >= PROTECTED_STATE_COUNT
        if is_old and _is_too_close(state, retained_end, _estimate_state_tokens(state)):
            redundant.add(state)
        retained_ends[state] = retained_end if state in redundant else state.end
    return redundant


def _is_too_close(state: CheckpointFile, retained_end: int, state_tokens: int) -> bool:
    min_gap = max(MIN_SPACING, state_tokens)
    return get_role_properties(state.role).is_prunable and state.end - retained_end < min_gap


def _estimate_state_tokens(state: CheckpointFile) -> int:
    """Return how many tokens of its KV take as many bytes as `state`."""
    kv_file = state.parent_file
    return (
        state.nbytes * (kv_file.end - kv_file.start) // kv_file.nbytes
        if kv_file and kv_file.nbytes
        else 0
    )
