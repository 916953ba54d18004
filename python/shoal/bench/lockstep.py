"""Keeps ranks in step without any of the libraries under test."""

import mmap
import os

_WORDS_PER_RANK = 16  # Two cache lines, which some CPUs fetch as a pair.
_SPINS = 200


class Lockstep:
    """Make one before the ranks are forked, or one on each rank over the same new `file`."""

    def __init__(self, ranks: int, file: int = -1) -> None:
        size = ranks * _WORDS_PER_RANK * 8
        if file >= 0:
            os.ftruncate(file, size)
        self._words = memoryview(mmap.mmap(file, size)).cast("Q")
        self._spins = _SPINS if ranks <= len(os.sched_getaffinity(0)) else 0
        self._turn = 0

    def maximum(self, rank: int, value: int = 0) -> int:
        """Waits for all ranks, and returns the largest of their values."""
        # The turn and the value share a word, so that no order between stores is needed. Turns
        # alternate between two words, since a rank can be at most one turn ahead of another.
        self._turn = turn = (self._turn + 1) % 256
        words = self._words
        words[rank * _WORDS_PER_RANK + turn % 2] = value << 8 | turn
        spins = largest = 0
        for index in range(turn % 2, len(words), _WORDS_PER_RANK):
            while (word := words[index]) & 255 != turn:
                spins += 1
                if spins > self._spins:
                    os.sched_yield()
            largest = max(largest, word)
        return largest >> 8

    def start_together(self, rank: int) -> None:
        # A rank that waited long has yielded its core and wakes late. The second wait is short.
        self.maximum(rank)
        self.maximum(rank)
