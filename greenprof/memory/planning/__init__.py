"""Predicts the memory of a step by running the model on tensors without data."""
