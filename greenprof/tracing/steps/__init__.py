"""Finds the steps of training, evaluation and generation, and keeps them in a table of bounded size."""
