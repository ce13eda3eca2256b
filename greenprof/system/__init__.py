"""Readings of the process and the machine other than energy: memory, CPU load and GPUs."""
