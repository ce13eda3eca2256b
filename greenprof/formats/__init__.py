"""Reads and writes other tools' files."""
