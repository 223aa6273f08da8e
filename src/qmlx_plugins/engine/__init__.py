"""What every host shares: turns, lookups, checkpoints and idle work. It knows no server."""
