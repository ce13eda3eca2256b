"""The page of a `Comparison`."""

import functools
from collections.abc import Sequence

from greenprof.benchmarking.pareto import pareto_front
from greenprof.benchmarking.verdicts import conclusion
from greenprof.results.comparison import CandidateRow, Comparison
from greenprof.results.frames import PlainRow as Row
from greenprof.results.metrics import METRICS, label_of
from greenprof.results.result import plain_rows
from greenprof.results.units import quantity, shown
from greenprof.views import machine_blocks, sample_charts
from greenprof.views.charts import GREY, PALETTE
from greenprof.views.page import Block, Chart, Code, Explorer, Figure, Grid, Note, Page, Tab, known_columns
from greenprof.views.sample_charts import Bar, Point

_GOOD, _NEUTRAL, _BAD = PALETTE[0], PALETTE[1], PALETTE[4]
_COLOURS = {"faster": _GOOD, "less": _GOOD, "slower": _BAD, "more": _BAD, "baseline": _NEUTRAL}
_CHOICES = """speedup median_s p95_s items_per_s energy_per_call_j flops macs peak_rss_delta_bytes peak_allocated_bytes
peak_activation_bytes model_bytes params accuracy relative_error"""
_LABELS = {
    "name": "Candidate",
    "interval": "95% interval",
    "words": "Verdict",
    "peak_rss_delta_bytes": "Memory",
    "peak_allocated_bytes": "GPU memory",
    "model_bytes": "Size",
    "relative_error": "Error",
    "energy_per_call_j": "Energy",
    "energy_words": "Verdict",
}


def metrics_of(comparison: Comparison) -> list[str]:
    return known_columns(_CHOICES.split(), plain_rows(comparison, "table"))


def default_axes(metrics: list[str]) -> tuple[str, str]:
    x = next(tag for tag in ("median_s", "flops", *metrics) if tag in metrics)
    wanted = ("accuracy", "energy_per_call_j", "model_bytes", "peak_rss_delta_bytes", *metrics)
    return x, next(tag for tag in wanted if tag in metrics)


def comparison_page(comparison: Comparison, metric: str | None = None, axes: tuple[str, str] | None = None) -> Page:
    rows, metrics = plain_rows(comparison, "table"), metrics_of(comparison)
    measured = [row for row in rows if row["status"] == "ok"]
    first = next(iter(comparison.results.values()), None)
    machine = machine_blocks.subtitle(getattr(first, "system", {}), comparison.created)
    x, y = axes or default_axes(metrics)
    tabs = [
        Tab("Result", lambda: [*_bars(comparison, measured, metric or metrics[0]), *_code(comparison, rows)]),
        Tab("Distributions", lambda: _distributions(comparison)),
        Tab("Layers", lambda: _layer_changes(comparison)),
        Tab("Trade-offs", lambda: trade_offs(measured, x, y)),
    ]
    return Page(
        title=comparison.name,
        subtitle=" · ".join(
            filter(None, [f"{comparison.rounds:,} interleaved rounds" if comparison.rounds else "", machine])
        ),
        figures=_figures(comparison, measured),
        notes=[
            *(Note(text, is_warning=True) for text in comparison.notes),
            *(Note(f"{r['name']} ({_state(r)}): {r['reason']}", r["status"] == "failed") for r in rows if r["reason"]),
        ],
        lead=[_table(measured)],
        tabs=tabs[:1] + tabs[2:] if "median_s" not in metrics else tabs,
    )


def _state(row: Row) -> str:
    return str(row["status"] if row["status"] != "ok" else "ran" if row["acceptable"] else "not acceptable")


def _interval(row: Row, tag: str) -> str:
    return f"{row[f'{tag}_low']:.2f} to {row[f'{tag}_high']:.2f}" if row[f"{tag}_low"] else ""


def _figures(comparison: Comparison, rows: list[Row]) -> list[Figure]:
    by_name = {row["name"]: row for row in rows}
    best, baseline = by_name.get(comparison.best, rows[0]), by_name.get(comparison.baseline, rows[0])
    is_timed, is_proven = bool(best["median_s"]), any(row["speedup_low"] for row in rows)
    detail = comparison.goal or ("nothing was shown to beat it" if best is baseline and is_proven else "")
    label = "Best" if is_proven else "Fastest, this once" if is_timed else "Fewest FLOPs"
    figures = [Figure(label, comparison.best, "measured" if is_timed else "counted", detail)]
    if best is baseline and len(rows) == 2:
        best = next(row for row in rows if row is not baseline)
    if best is baseline:
        return figures
    if best["speedup"]:
        detail = f"{best['verdict']} · {_interval(best, 'speedup')}" if best["speedup_low"] else "no interval"
        figures.append(Figure("Speed-up", shown("speedup", best["speedup"]), "measured", detail))
    for tag in ("median_s" if is_timed else "flops", "energy_per_call_j", "model_bytes", "peak_activation_bytes"):
        if best[tag] and baseline[tag]:
            change = f"{best[tag] / baseline[tag] - 1:+.1%} from {shown(tag, baseline[tag])}"
            figures.append(
                Figure(_LABELS.get(tag) or label_of(tag), shown(tag, best[tag]), METRICS[tag].source, change)
            )
    return figures


def _table(rows: list[Row]) -> Grid:
    def energy_words(row: Row) -> str | None:
        is_judged = row["energy_ratio_low"] is not None
        return f"{row['energy_verdict']}, {_interval(row, 'energy_ratio')}×" if is_judged else row["energy_verdict"]

    rows = [
        row
        | {"interval": _interval(row, "speedup") or None, "energy_words": energy_words(row)}
        | {"words": conclusion(CandidateRow(**row)) + ("" if row["acceptable"] else ", not acceptable") or None}
        for row in rows
    ]
    columns = ["name", "median_s", "speedup", "interval", "words", "peak_rss_delta_bytes", "peak_allocated_bytes"]
    if not rows[0]["median_s"]:
        columns = ["name", "macs", "flops", "params", "peak_activation_bytes"]
    columns += ["model_bytes", "energy_per_call_j", "energy_words", "relative_error", "accuracy"]
    return Grid(
        "Candidates", known_columns(columns, rows), rows, _LABELS, stacked={"energy_per_call_j": "energy_words"}
    )


def _bars(comparison: Comparison, rows: list[Row], tag: str) -> list[Block]:
    def bar(row: Row) -> Bar:
        low, high, verdict = row.get(f"{tag}_low"), row.get(f"{tag}_high"), row["verdict"]
        if tag == "median_s":
            low, high = (
                getattr(comparison.results.get(row["name"]), f"median_{end}_s", None) for end in ("low", "high")
            )
        elif tag == "energy_per_call_j" and row["energy_ratio_low"]:
            low, high = (row[tag] * row[f"energy_ratio_{end}"] / row["energy_ratio"] for end in ("low", "high"))
        if tag not in ("speedup", "median_s"):
            verdict = row["energy_verdict"] if tag == "energy_per_call_j" else "baseline"
        label = shown(tag, row[tag]) + ("" if row["acceptable"] else " (not acceptable)")
        return Bar(row["name"], row[tag], low, high, label, _COLOURS.get(verdict, GREY) if row["acceptable"] else GREY)

    bars = [bar(row) for row in rows if row[tag] is not None]
    caption = f"{str(METRICS[tag].better).capitalize()} is better."
    caption += " Lines are 95% intervals." if any(bar.low for bar in bars) else ""
    draw = functools.partial(sample_charts.intervals, bars, reference=1 if tag == "speedup" else 0)
    return [Chart(label_of(tag), draw, caption)]


def _code(comparison: Comparison, rows: list[Row]) -> list[Block]:
    code = next((row["code"] for row in rows if row["name"] == comparison.best), None)
    call = f'gp.transform(model, "{comparison.best}", inputs)'
    return [Code(f"What {call} does, without greenprof", code)] if code else []


def _distributions(comparison: Comparison) -> list[Block]:
    samples: dict[str, Sequence[float]] = {
        name: times
        for name, result in comparison.results.items()
        if (times := [row["latency_s"] for row in plain_rows(result, "samples")])
    }
    if not samples:
        return [Note("Single runs have no distribution. Benchmarks do.")]
    return [Chart("", lambda: sample_charts.distributions(samples), sample_charts.caption(list(samples.values())))]


def _layer_changes(comparison: Comparison) -> list[Block]:
    rows = plain_rows(comparison, "layers")
    if not rows:
        return [Note("These results have no layers in common.")]
    unit = METRICS[rows[0]["metric"]].unit if rows[0]["metric"] in METRICS else ""

    def signed(change: float) -> str:
        return ("+" if change > 0 else "−" if change else "") + quantity(abs(change), unit)

    measure = "Forward and backward time" if rows[0]["metric"] == "time_s" else label_of(rows[0]["metric"])
    mark = " (sampled)" if any(row["source"] == "sampled" for row in rows) else ""
    blocks: list[Block] = []
    for name in list(dict.fromkeys(row["name"] for row in rows))[:4]:
        bars = [
            Bar(
                r["layer"] or "(the model)",
                r["change"],
                None,
                None,
                signed(r["change"]),
                _BAD if r["change"] > 0 else _GOOD,
            )
            for r in [row for row in rows if row["name"] == name and row["change"]][:10]
        ]
        caption = f"{measure}{mark} against {comparison.baseline}."
        blocks += [
            Chart(f"Largest changes in {name}", functools.partial(sample_charts.intervals, bars), caption)
        ] * bool(bars)
    table = [
        row
        | {"candidate": row["name"], "name": row["layer"] or "(the model)"}
        | {"before": row["baseline_value"], "after": row["value"]}
        for row in rows
    ]
    formats = dict.fromkeys(["before", "after"], lambda value: quantity(value, unit)) | {"change": signed}
    columns = ["name", "type", "candidate", *formats]
    grid = Grid(f"All layers{mark}", columns, table, {"name": "Layer"}, stacked={"name": "type"}, formats=formats)
    return [*blocks, Explorer(grid)]


def trade_offs(rows: list[Row], x: str, y: str) -> list[Block]:
    rows = [row for row in rows if row.get(x) is not None and row.get(y) is not None]
    if not rows:
        return [Note(f"No candidate has both {label_of(x)} and {label_of(y)}.")]
    front = pareto_front([row for row in rows if row["acceptable"]], [x, y])
    points = [Point(row["name"], row[x], row[y], row in front) for row in rows]
    return [Chart(f"{label_of(y)} against {label_of(x).lower()}", lambda: sample_charts.pareto(points, x, y))]
