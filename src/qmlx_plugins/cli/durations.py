"""Formats durations for `status` and `why`."""


def format_duration(seconds: float, decimals: int = 2) -> str:
    """Format `seconds` in s, min or h. `decimals` applies below 10 s."""
    if seconds < 120:
        return f"{seconds:.{decimals if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
