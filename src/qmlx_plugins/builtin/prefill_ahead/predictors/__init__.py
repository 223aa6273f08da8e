"""Each predictor turns a finished turn and its client's profile into prompts to prefill."""

from typing import Protocol

from qmlx_plugins.builtin.prefill_ahead.profile import ClientProfile
from qmlx_plugins.types import Guess, Turn


class Predictor(Protocol):
    def predict_prompts(self, turn: Turn, profile: ClientProfile) -> list[Guess]:
        """Return the prompts that may follow `turn`, the most useful first. Never wait for I/O."""
