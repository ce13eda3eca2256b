"""Draws bar charts: named values with their intervals, and the time of each step by phase."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from greenprof.analysis.steps import count_of, main_kind, mean_s
from greenprof.results.records.steps import StepRow
from greenprof.results.units import quantity
from greenprof.views.charts.base import WIDTH, altair, axis_unit, colours, data, shortened, tips
from greenprof.views.page import BLUE, GREY, INK, PHASE_COLOURS, PINK, RED, TEAL

_ROW_PX = 34
_LINE_LENGTH = 60
_MOST_BARS = 40  # each part of each adds some 200 bytes to a saved notebook
_MOST_SET_APART = 8
_TALLEST = 4  # times the slowest steady bar; a taller one is cut, or it would flatten the rest
_PHASE_STYLES = {tag: (tag.removesuffix("_s"), colour) for tag, colour in PHASE_COLOURS.items()}
_PHASE_STYLES |= {"other_s": ("everything else", GREY), "compile_s": ("compile", RED)}
_OTHER_KINDS = {
    "rollout": ("rollout", PINK),
    "eval": ("evaluation", TEAL),
    "prefill": ("prefill", PINK),
    "decode": ("decode", RED),
}
_MARKS = {"warm-up": "triangle-up", "outlier": "diamond", "counted": "square", "compile": "cross", "sampled": "circle"}


class Bar(NamedTuple):
    """Describes one bar, whose interval is from `low` to `high`."""

    name: str
    value: float
    label: str  # the value in words
    low: float | None = None
    high: float | None = None
    colour: str = BLUE
    kind: str = ""


def bars(items: Sequence[Bar], metric: str, *, reference: float | None = None, title: str | None = None) -> Any:
    """Draws bars from zero, each under its name and with its interval. Bars that have a `kind` are coloured by it."""
    alt = altair()
    divisor, axis_title = axis_unit(metric, max(abs(bar.value) for bar in items))
    rows = [
        {
            "row": row,
            "text": f"{shortened(bar.name, max(20, _LINE_LENGTH - len(bar.label)))}: {bar.label}",
            "value": bar.value / divisor,
            "low": (bar.low or bar.value) / divisor,
            "high": (bar.high or bar.value) / divisor,
            "colour": bar.colour,
            "kind": bar.kind,
            "tip": f"{bar.name}: {bar.label}",
        }
        for row, bar in enumerate(items)
    ]
    kinds = list(dict.fromkeys(bar.kind for bar in items))
    colour = colours(kinds, kinds) if any(kinds) else alt.Color("colour:N", scale=None)
    base = alt.Chart(data(rows)).encode(y=alt.Y("row:O", axis=None))
    x = alt.X("value:Q", title=title or axis_title, axis=alt.Axis(grid=False))
    layers = [
        base.mark_bar(cornerRadius=2, height=12, yOffset=7).encode(x=x, color=colour, **tips()),
        base.mark_rule(color=INK, strokeWidth=2.5, yOffset=7, aria=False).encode(x=alt.X("low:Q"), x2=alt.X2("high:Q")),
        base.mark_text(align="left", dy=-7, aria=False).encode(x=alt.XValue(0), text=alt.Text("text:N")),
    ]
    if reference is not None:
        rule = alt.Chart(data([{"value": reference / divisor}])).mark_rule(color=GREY, strokeDash=[3, 3], aria=False)
        layers.insert(0, rule.encode(x=x))
    return alt.layer(*layers).properties(width=WIDTH + 30, height=_ROW_PX * len(rows))


def by_phase(steps: Sequence[StepRow]) -> Any:
    """Draws a bar per step. The main kind is split by phase, others have a colour, and unsteady ones a mark."""
    alt, main, groups = altair(), main_kind(steps), _groups(steps)
    heights_s = [mean_s(group) or 0.0 for group in groups]
    usual_s = max((height for height, group in zip(heights_s, groups, strict=True) if group[0].steady), default=0.0)
    top_s = min(max(heights_s), _TALLEST * usual_s or max(heights_s)) or 1e-9
    divisor, title = axis_unit("time_s", top_s)
    parts, marks, strips, cuts, palette = [], [], [], list[dict[str, Any]](), {}
    for place, (group, height_s) in enumerate(zip(groups, heights_s, strict=True)):
        scale, bottom = min(1.0, top_s / (height_s or top_s)) / divisor, 0.0
        for (name, colour), time_s in _parts(group, is_main=group[0].kind == main):
            if time_s * scale * divisor > top_s / 300:
                palette[name] = colour
                sides = {"from": place + 0.08, "to": place + 0.92}
                parts.append(sides | {"bottom": bottom, "top": bottom + time_s * scale, "part": name})
            bottom += time_s * scale
        if height_s > top_s:
            cuts.append({"from": place + 0.5, "top": bottom, "text": f"← {quantity(height_s, 's')}, cut"})
        if group[0].reason:
            marks.append({"from": place + 0.5, "top": bottom, "reason": group[0].reason})
        strips.append({"from": place, "to": place + 1, "tip": _tip(group, is_cut=height_s > top_s)})

    order = [name for name, _ in [*_PHASE_STYLES.values(), *_OTHER_KINDS.values(), ("step", "")] if name in palette]
    legend = alt.Legend(title=None, orient="top", columns=3)
    x = alt.X(
        "from:Q",
        axis=_step_numbers(steps, groups),
        scale=alt.Scale(domain=[0, max(6, len(groups))], nice=False),
        title=f"Step, of {count_of(steps):,}",
    )
    y = alt.Y("top:Q", title=title, scale=alt.Scale(domain=[0, 1.1 * top_s / divisor], nice=False))
    layers = []
    if parts:
        colour = alt.Color(
            "part:N", scale=alt.Scale(domain=order, range=[palette[name] for name in order]), legend=legend
        )
        bars = alt.Chart(data(parts)).mark_rect(aria=False)
        layers.append(bars.encode(x=x, x2=alt.X2("to:Q"), y=y, y2=alt.Y2("bottom:Q"), color=colour))
    if marks:
        reasons = [reason for reason in _MARKS if any(mark["reason"] == reason for mark in marks)]
        shapes = alt.Scale(domain=reasons, range=[_MARKS[reason] for reason in reasons])
        shape = alt.Shape("reason:N", scale=shapes, legend=alt.Legend(title=None, orient="bottom"))
        points = alt.Chart(data(marks)).mark_point(filled=True, color=INK, opacity=1, size=45, yOffset=-7, aria=False)
        layers.append(points.encode(x=x, y=y, shape=shape))
    if cuts:  # each label is a line below the one before, since neighbours would overlap
        cuts = [cut | {"top": cut["top"] * (1 - 0.09 * (number % 6))} for number, cut in enumerate(cuts)]
        words = alt.Chart(data(cuts)).mark_text(align="left", baseline="top", dx=9, aria=False)
        layers.append(words.encode(x=x, y=y, text=alt.Text("text:N")))
    hover = alt.Chart(data(strips)).mark_rect(fill=INK, fillOpacity=0).encode(x=x, x2=alt.X2("to:Q"), **tips())
    return alt.layer(*layers, hover).properties(width=WIDTH + 30, height=170)


def _step_numbers(steps: Sequence[StepRow], groups: list[list[StepRow]]) -> Any:
    """Gives an axis that labels some of the bars with the number of their first step."""
    numbers = dict(zip(map(id, steps), itertools.accumulate((row.count for row in steps), initial=1), strict=False))
    labels = [numbers[id(group[0])] for group in groups]
    places = [place + 0.5 for place in range(0, len(groups), -(-len(groups) // 8))]
    return altair().Axis(values=places, labelExpr=f"{labels}[floor(datum.value)]", grid=False)


def _groups(steps: Sequence[StepRow]) -> list[list[StepRow]]:
    """Groups steps into bars. Where there are too many, the slowest unsteady ones stay alone, and the rest join up."""
    if len(steps) <= _MOST_BARS:
        return [[row] for row in steps]
    unsteady = sorted((row for row in steps if row.reason), key=lambda row: -row.wall_s / row.count)
    alone = set(map(id, unsteady[:_MOST_SET_APART]))
    groups = [[row] for row in steps if id(row) in alone]
    width = count_of(steps) / (_MOST_BARS - _MOST_SET_APART)
    bins: dict[tuple[object, ...], list[StepRow]] = {}
    for row, before in zip(steps, itertools.accumulate((row.count for row in steps), initial=0), strict=False):
        if id(row) not in alone:
            bins.setdefault((int(before / width), row.kind) if row.steady else (row.kind, row.reason), []).append(row)
    return sorted([*groups, *bins.values()], key=lambda group: group[0].start_s)


def _parts(group: list[StepRow], *, is_main: bool) -> list[tuple[tuple[str, str], float]]:
    if not is_main or group[0].forward_s is None:
        return [(_OTHER_KINDS.get(group[0].kind, ("step", GREY)), mean_s(group) or 0.0)]
    count = count_of(group)
    return [(style, sum(getattr(row, tag) or 0.0 for row in group) / count) for tag, style in _PHASE_STYLES.items()]


def _tip(group: list[StepRow], *, is_cut: bool) -> str:
    first, count = group[0], count_of(group)
    kind = {"eval": "no-grad", "train": "training"}.get(first.kind, first.kind)
    subject = f"One {kind} step at" if count == 1 else f"{count:,} {kind} steps from"
    text = f"{subject} {quantity(first.start_s, 's')}: {quantity(mean_s(group), 's')}"
    text += f" each, at most {quantity(max(row.max_s for row in group), 's')}" if count > 1 else ""
    return text + (f" ({first.reason})" if first.reason else "") + ". The bar is cut short." * is_cut
