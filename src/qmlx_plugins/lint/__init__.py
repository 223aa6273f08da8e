"""The prompt-stability linter. Plugins build their rules from the names exported here."""

from qmlx_plugins.chat.rules import Cadence, Rule, Severity
from qmlx_plugins.lint.findings import Match, PromptText

__all__ = ["Cadence", "Match", "PromptText", "Rule", "Severity"]
