"""The default policy: where to put checkpoints, and when to write one to disk."""

from itertools import pairwise

from qmlx_plugins import hookimpl
from qmlx_plugins.store.pruning import MIN_STEPS, STEP_TOKENS, count_fitting_steps
from qmlx_plugins.types import NEAR, Mark, Prompt, Role, Write
from qmlx_plugins.types.checkpoints import TAIL_TOKENS

SHORT_TURN_TOKENS = 60  # so few new tokens are cheaper to prefill again than to split for
PREAMBLE_BASE_TOKENS = 256  # a change in a preamble costs twice the tokens after it, plus these
MAX_VARYING_BLOCKS = 2  # besides the first: the last blocks of paths and dates in a preamble
MIN_SPACING = 512  # between older boundaries, however small a state is
MIN_UNSAVED_TOKENS = 16  # fewer tokens are quicker to prefill than a state is to read
MIN_TOKENS_DIVISOR = 16  # fewer tokens than `state_tokens` over this do not justify a write
# Distances between states on disk, in multiples of `state_tokens`.
LONG_SPACING = 2.0  # while `step` states in memory cover an edit of the latest turns
MEDIUM_SPACING = 1.0  # once those no longer fit
SHORT_SPACING = 0.25  # for small states, and for any that leaves memory


class Plugin:
    @hookimpl
    def qmlx_plan_checkpoints(self, prompt: Prompt) -> list[Mark]:
        shared_role: Role = "pinned" if prompt.request.pin else "system"
        marks = [
            Mark(prompt.length - 1, "reply"),  # for a retry; a prefill stops here anyway
            Mark(prompt.system_end, shared_role),
            Mark(prompt.varies_at, shared_role),
        ]
        if prompt.cached + NEAR < prompt.stored < prompt.history_end:
            is_in_system = prompt.stored < prompt.system_end
            marks.append(Mark(prompt.stored, "system" if is_in_system else "fork"))
        if not prompt.state_tokens:  # a cache without states can be truncated at any position
            return [*marks, Mark(prompt.history_end, "history")]
        marks += [
            *_plan_history_marks(prompt),
            *_plan_question_marks(prompt),
            *_mark_host_states(prompt),
        ]
        for select_positions in (
            _select_varying_blocks,
            _select_preamble_positions,
            _select_older_messages,
        ):
            marked_positions = sorted({prompt.cached, *(mark.position for mark in marks)})
            marks += [
                Mark(position, "boundary")
                for position in select_positions(prompt, marked_positions)
            ]
        return marks

    @hookimpl
    def qmlx_allow_write(self, write: Write) -> bool | None:
        if not write.keyed:
            return None
        if write.role == "pinned":
            return True
        if write.role == "step" or 0 < MIN_TOKENS_DIVISOR * write.position < write.state_tokens:
            return False
        is_useful = write.unsaved_tokens >= MIN_UNSAVED_TOKENS
        is_due = write.unsaved_tokens >= _compute_spacing(write)
        if write.reason == "periodic":
            if write.role == "progress":
                return is_due
            return write.unsaved_tokens >= write.state_tokens // MIN_TOKENS_DIVISOR
        if write.role == "reply":  # templates mostly render a reply differently later
            return write.reason == "shutdown" and is_useful
        if write.role in ("system", "fork", "boundary"):
            return is_useful
        if write.reason == "turn":  # a prediction may be wrong, and a tool loop may continue
            return is_due and write.role != "ahead"
        is_resume_point = write.role in ("history", "progress") and not write.has_successor
        if is_resume_point or write.reason == "shutdown":
            return is_useful or write.role == "history"
        return is_useful and write.unsaved_tokens >= SHORT_SPACING * write.state_tokens


def _compute_spacing(write: Write) -> float:
    """Return the tokens between two states on disk while a conversation is active."""
    if write.state_tokens < MIN_SPACING:
        return SHORT_SPACING * write.state_tokens
    step_count = count_fitting_steps(STEP_TOKENS - write.position, write.state_tokens)
    return (LONG_SPACING if step_count >= MIN_STEPS else MEDIUM_SPACING) * write.state_tokens


def _plan_history_marks(prompt: Prompt) -> list[Mark]:
    """Mark the next turn's checkpoint. Avoid a split, which delays the first token."""
    end, messages = prompt.history_end, prompt.request.messages
    is_tool_loop = bool(messages) and messages[-1].get("role") == "tool"
    if not (is_tool_loop or prompt.prefilled_ahead):
        return [Mark(end, "history")]
    # The next turn resumes from the reply, or from a prediction. This is only for an edit.
    is_short = end - prompt.cached <= SHORT_TURN_TOKENS
    position = prompt.cached if is_short else min(end, _get_tail_position(prompt.cached, end))
    return [Mark(position, "history")]


def _plan_question_marks(prompt: Prompt) -> list[Mark]:
    """Mark the start of each recent user message, and the tail of a long one."""
    marks = []
    for start, end in prompt.earlier_questions:
        marks.append(Mark(start, "boundary"))
        tail_position = _get_tail_position(start, end)
        if tail_position < end <= prompt.cached + TAIL_TOKENS:  # the checkpoint already exists
            marks.append(Mark(tail_position, "step"))
    if prompt.question:
        start, end = prompt.question
        marks += [
            Mark(start, "question"),
            Mark(min(end, _get_tail_position(start, end)), "question"),
        ]
    return marks


def _get_tail_position(start: int, end: int) -> int:
    return max(end - TAIL_TOKENS, start + NEAR + 1)


def _mark_host_states(prompt: Prompt) -> list[Mark]:
    """Mark the host's own state positions: in memory only, unless states are small."""
    if prompt.state_tokens < MIN_SPACING:
        return [Mark(position, "boundary") for position in prompt.chunk_ends]
    step_count = count_fitting_steps(STEP_TOKENS - prompt.length, prompt.state_tokens)
    return [Mark(position, "step") for position in prompt.chunk_ends[::-1][:step_count]]


def _select_varying_blocks(prompt: Prompt, _marked_positions: list[int]) -> list[int]:
    """Select the end of the tools, and later varying lines, since the first may be an example."""
    blocks = [
        line
        for previous_line, line in pairwise(prompt.varying)
        if line - previous_line > PREAMBLE_BASE_TOKENS
    ]
    return [prompt.tools_end, *blocks[-MAX_VARYING_BLOCKS:]]


def _select_preamble_positions(prompt: Prompt, marked_positions: list[int]) -> list[int]:
    """Select positions at doubling distances before the preamble's end, reusing marked ones."""
    position = prompt.system_end - NEAR - 1  # clients often add a paragraph at the very end
    position = next(
        (marked for marked in marked_positions if position - NEAR <= marked < prompt.system_end),
        position,
    )
    positions = [position]
    while (
        earliest := position - (prompt.system_end - position) - PREAMBLE_BASE_TOKENS
    ) > prompt.cached:
        position = next(
            (marked for marked in marked_positions if earliest <= marked < position), earliest
        )
        positions.append(position)
    return positions


def _select_older_messages(prompt: Prompt, marked_positions: list[int]) -> list[int]:
    """Select the message starts that are at least `state_tokens` after the previous checkpoint."""
    positions, last_position, starts = [], prompt.cached, set(prompt.starts)
    for position in sorted({*starts, *marked_positions}):
        if position in starts and position - last_position >= max(MIN_SPACING, prompt.state_tokens):
            positions.append(position)
            last_position = position
        elif position in marked_positions:
            last_position = max(last_position, position)
    return positions
