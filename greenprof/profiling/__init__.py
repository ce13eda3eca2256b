"""Measures one pass over a block of code, for `profile()`."""
