"""Trains a small GPT on two ranks: `python -m shoal.demo`."""
