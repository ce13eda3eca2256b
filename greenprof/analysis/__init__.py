"""Computes what follows from results: the breakdown, forecasts, differences, rankings, budgets and advice."""
