"""Draws plots with axes. Each is a function from plain values to an Altair chart, which `drawing` runs in a worker."""
