"""Lays out the sections that pages are made of."""
