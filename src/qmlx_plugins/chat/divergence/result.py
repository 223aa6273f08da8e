"""The result of comparing two requests."""

from dataclasses import dataclass

from qmlx_plugins.chat.rules import Cadence, Rule


@dataclass(frozen=True)
class Divergence:
    """The first difference between two requests.

    `summary` is safe to log. `old_text`, `new_text`, `subject` and `setting` quote the prompt.
    """

    rule: Rule
    message: int | None
    """The index of the first message that differs; None for the tools."""
    role: str
    old_text: str
    new_text: str
    summary: str
    lost_characters: int
    """The characters of the old request after the difference that the new one also has."""
    cadence: Cadence = Cadence.SOMETIMES
    subject: str | None = None
    """The name of the block or tool that changed."""
    setting: str | None = None
    """A line of TOML for the `[stability]` table that removes the difference."""
    append_only_fraction: float = 0.0
    """The fraction of `lost_characters` that `append_only` would have avoided."""
    is_branch: bool = False
    """Whether the last question was replaced, by a person or a sub-agent. Not an error."""

    @property
    def code(self) -> str:
        return self.rule.code

    @property
    def fix(self) -> str:
        return self.rule.fix
