"""Defines the DataFrame that a forecast is. Importing this file imports pandas."""

import html

import pandas as pd

from greenprof.results.metrics import label_of
from greenprof.results.records.steps import Forecast, ForecastRow
from greenprof.results.result import Frame
from greenprof.results.units import shown

_ENDS = ("value", "low", "high")


class ForecastFrame(pd.DataFrame):
    """A DataFrame that shows as the forecast's sentence, and then what it assumed. Any part of it is a plain frame."""

    def __repr__(self) -> str:
        return "\n  ".join([self.attrs["sentence"], *self._details()])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{html.escape(line)}</li>" for line in self._details())
        return f"<p><b>{html.escape(self.attrs['sentence'])}</b></p><ul>{items}</ul>"

    def _details(self) -> list[str]:
        lines = list(self.attrs["assumptions"])
        for tag, row in zip(map(str, self.index), self.to_dict("records"), strict=True):
            value, low, high = (shown(tag, row[end], "estimated") if pd.notna(row[end]) else "" for end in _ENDS)
            if value and tag != "wall_s":
                lines.append(f"{label_of(tag)} will be about {value}" + (f" ({low} to {high})." if low else "."))
        return lines


def frame_of(forecast: Forecast) -> pd.DataFrame:
    frame = ForecastFrame(Frame(ForecastRow, index="metric").of(forecast.rows))
    frame.attrs |= {"sentence": forecast.sentence, "assumptions": [*forecast.doubts, *forecast.assumptions]}
    return frame
