"""Turns a page into HTML, Markdown or text, and a result into a file."""
