"""What stands where a report leaves something out."""

from html import escape
from typing import Any

from nbformat import v4

MIME = "application/vnd.greenprof.placeholder"
CLASS = "nb-missing"


def placeholder(text: str) -> str:
    return f'<span class="{CLASS}">{escape(text)}</span>'


def as_output(text: str) -> Any:
    return v4.new_output("display_data", {MIME: text})
