"""Callbacks that profile a training run, and log through its framework's own loggers."""
