"""Benchmarks on test hosts."""
