"""Limits the idle prefill and the disk writes that transformed prompts may cost."""

TOKENS_PER_FOREGROUND_TOKEN = 2
INITIAL_TOKENS = 8192
MAX_TOKENS = 524_288  # unused budget accumulates up to this
BYTES_PER_OTHER_BYTE = 1.5  # so that all writes together are at most 2.5 times the others
INITIAL_STATE_COUNT = 4


class PredictionBudget:
    """All idle prefill is charged, but only transformed prompts are refused."""

    def __init__(self) -> None:
        self.available_tokens = INITIAL_TOKENS
        self._prediction_bytes = 0

    def record_foreground_prefill(self, token_count: int) -> None:
        earned_tokens = TOKENS_PER_FOREGROUND_TOKEN * token_count
        self.available_tokens = min(MAX_TOKENS, self.available_tokens + earned_tokens)

    def record_idle_prefill(self, token_count: int) -> None:
        self.available_tokens = max(0, self.available_tokens - token_count)

    def record_write(self, byte_count: int) -> None:
        self._prediction_bytes += byte_count

    def get_available_bytes(self, written_bytes: int, state_bytes: int) -> int:
        """`written_bytes` is all that the store has written, transformed prompts included."""
        other_bytes = max(0, written_bytes - self._prediction_bytes)
        limit = int(BYTES_PER_OTHER_BYTE * other_bytes) + INITIAL_STATE_COUNT * state_bytes
        return limit - self._prediction_bytes
