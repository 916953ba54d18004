"""A shoal.Communicator on the ranks of a test."""

import itertools

import pytest
from ranks import exchange

import shoal


def join(rank, size, folder, **options):
    return shoal.Communicator.from_folder(folder, rank, size, **{"timeout": 60, **options})


def refused(words):
    return pytest.raises(shoal.ArgumentError, match=words)


def all_gather_by_notes(rank):
    """An all-gather that uses no group."""
    turns = itertools.count()
    return lambda mine: exchange(f"gather-{next(turns)}", rank, mine)
