"""Sees inside a block: which layers, functions and lines ran, and for how long."""
