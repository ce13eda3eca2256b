"""Applies the changes that `optimize()` and `transform()` make to a copy of a model."""
