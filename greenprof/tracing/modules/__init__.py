"""Counts and times every call of a torch module, forward and backward."""
