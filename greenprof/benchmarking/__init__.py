"""Repeated measurement: `benchmark()`, interleaved comparisons and `optimize()`."""
