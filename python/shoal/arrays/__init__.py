"""Collectives on NumPy, Paddle and other DLPack arrays. Imports no torch."""

from shoal.arrays._communicator import Communicator
from shoal.arrays._native import ArgumentError, Error, Work

__all__ = ["ArgumentError", "Communicator", "Error", "Work"]
