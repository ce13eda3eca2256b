"""Helpers for torch's tensors, modules, devices and private names. Importing them does not import torch."""
