"""Finds room for the labels of a scatter plot's points."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from greenprof.views.charts.base import WIDTH, altair, data, shortened, text_px
from greenprof.views.colours import INK

HEIGHT = 230
_LINE_PX = 12
_RADIUS_PX = 6
_DISTANCES_PX = (9, 26, 48, 76)  # a label that is not at the first has a line to its point


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def meets(self, other: "Box") -> bool:
        is_beside = self.right <= other.left or other.right <= self.left
        return not is_beside and self.top < other.bottom and other.top < self.bottom


class Label(NamedTuple):
    text: str
    box: Box
    point: tuple[float, float]


def placed(points: Sequence[tuple[float, float]], texts: Sequence[str]) -> list[Label]:
    """Points are pixels from the top left. Earlier labels choose first, and one that finds no room is left out."""
    taken = [Box(x - _RADIUS_PX, y - _RADIUS_PX, x + _RADIUS_PX, y + _RADIUS_PX) for x, y in points]
    found = []
    for point, whole_text in zip(points, texts, strict=False):
        text = shortened(whole_text, 32)
        for box in _places_round(*point, text_px(text)):
            is_inside = box.left >= 0 and box.right <= WIDTH and box.top >= 0 and box.bottom <= HEIGHT
            if text and is_inside and not any(map(box.meets, taken)):
                taken.append(box)
                found.append(Label(text, box, point))
                break
    return found


def over(chart: Any, points: Sequence[tuple[float, float]], texts: Sequence[str]) -> Any:
    """The chart with its labels. They have scales of their own, so they follow their points when it is resized."""
    alt = altair()
    words, lines = [], []
    for text, box, (x, y) in placed(points, texts):
        words.append({"across": (box.left + box.right) / 2, "down": (box.top + box.bottom) / 2, "text": text})
        end = min(max(x, box.left), box.right), min(max(y, box.top), box.bottom)
        if math.dist((x, y), end) > 1.5 * _DISTANCES_PX[0]:
            lines.append({"across": x, "down": y, "end_across": end[0], "end_down": end[1]})
    pixels = {
        "x": alt.X("across:Q", scale=alt.Scale(domain=[0, WIDTH], nice=False), axis=None),
        "y": alt.Y("down:Q", scale=alt.Scale(domain=[HEIGHT, 0], nice=False), axis=None),
    }
    found = []
    if lines:
        rules = alt.Chart(data(lines)).mark_rule(color=INK, opacity=0.8, aria=False)
        found.append(rules.encode(x2=alt.X2("end_across:Q"), y2=alt.Y2("end_down:Q"), **pixels))
    if words:
        names = alt.Chart(data(words)).mark_text(baseline="middle", aria=False)
        found.append(names.encode(text=alt.Text("text:N"), **pixels))
    if found:
        chart = alt.layer(chart, alt.layer(*found)).resolve_scale(x="independent", y="independent")
    return chart.properties(width=WIDTH, height=HEIGHT)


def _places_round(x: float, y: float, width: float) -> Iterator[Box]:
    for gap in _DISTANCES_PX:
        beside, above, below = y - _LINE_PX / 2, y - gap - _LINE_PX, y + gap
        corners = [(x + gap, beside), (x - gap - width, beside)]
        corners += [(left, top) for left in (x - width / 2, x, x - width) for top in (above, below)]
        yield from (Box(left, top, left + width, top + _LINE_PX) for left, top in corners)
