"""Runs TinyEdgeBench's YAML suites, which time single operators in several precisions and on several backends."""
