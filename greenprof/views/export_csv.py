"""A frame as CSV that a spreadsheet opens without running any of it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def as_csv(frame: "pd.DataFrame") -> str:
    return frame.map(_as_text).rename(columns=_as_text).to_csv(index=False, lineterminator="\r\n")


def _as_text(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))
    return f"'{value}" if is_formula else value
