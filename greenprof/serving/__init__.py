"""Puts a served model under load, through the user's own client."""
