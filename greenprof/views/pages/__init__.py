"""Lays out a page for each kind of result."""
