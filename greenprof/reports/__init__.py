"""Writes a notebook, or several results, as one HTML file."""
