"""Holds the IPython magics, and the widget that compares results."""
