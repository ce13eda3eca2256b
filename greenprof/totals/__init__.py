"""Adds up the work of a kernel, a notebook or several ranks, so that nothing counts twice."""
