"""`sweep()`: the search for the best configuration under constraints."""
