"""Samples Python's stack, for the time of functions and lines."""
