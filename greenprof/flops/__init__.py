"""Formulas for the multiply-accumulates of operators and layers."""
