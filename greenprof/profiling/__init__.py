"""One pass over a block of code: `profile()` and `merge()`."""
