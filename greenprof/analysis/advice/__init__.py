"""The rules that turn a result into findings, each with an action."""
