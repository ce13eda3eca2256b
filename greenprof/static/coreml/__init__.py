"""Reads a Core ML model as a graph."""
