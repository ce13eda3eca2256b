"""Defines results as plain data: their classes, records, metrics and units, and how they are saved and loaded."""
