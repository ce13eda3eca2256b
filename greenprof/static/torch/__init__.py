"""Reads a torch module as a graph."""
