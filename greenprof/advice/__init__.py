"""What to do about a result: findings, the Green Score, and budgets."""
