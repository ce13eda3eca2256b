"""Pure functions of results: steps, forecasts, differences, rankings, budgets and advice."""
