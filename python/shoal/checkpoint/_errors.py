"""How saving and loading fail."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, loaded or exported. Every rank raises it."""


class Fault(Exception):
    """A cause found on one rank. `CheckpointRanks.each` makes it a CheckpointError on all."""
