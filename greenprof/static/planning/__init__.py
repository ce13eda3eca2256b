"""Predicts the memory of a step by running it on tensors that have shapes and no data."""
