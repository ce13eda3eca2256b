"""Plots with axes. Each is a function from plain values to an Altair chart, and `drawing` runs it in a worker."""
