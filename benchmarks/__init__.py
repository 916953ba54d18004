"""Shoal against its peers. `make bench` runs it."""
