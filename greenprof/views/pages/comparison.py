"""The page of a `Comparison`."""

from collections.abc import Sequence
from functools import partial

from greenprof.analysis.ranking_pareto import pareto_front
from greenprof.results.comparison import Comparison
from greenprof.results.frames import PlainRow as Row
from greenprof.results.metrics import METRICS, label_of
from greenprof.results.result import notes_of, plain_rows
from greenprof.results.units import quantity, shown, speed_in_words
from greenprof.views.charts import scatter, series
from greenprof.views.charts.bars import Bar, bars
from greenprof.views.colours import BLUE, GREEN, GREY, RED
from greenprof.views.page import Block, Chart, Code, Explorer, Page, Paragraph, Tab, Table, known_columns
from greenprof.views.pages import comparison_comparison_headline
from greenprof.views.sections import machine as machine_blocks
from greenprof.views.sections import notes as cautions

_COLOURS = {"faster": GREEN, "less": GREEN, "slower": RED, "more": RED, "baseline": BLUE}
_CHOICES = """speedup median_s p95_s items_per_s energy_per_call_j flops macs peak_rss_delta_bytes peak_allocated_bytes
peak_activation_bytes model_bytes params accuracy relative_error"""


def metrics_of(comparison: Comparison) -> list[str]:
    return known_columns(_CHOICES.split(), plain_rows(comparison, "table"))


def default_axes(metrics: list[str]) -> tuple[str, str]:
    x = next(tag for tag in ("median_s", "flops", *metrics) if tag in metrics)
    wanted = ("accuracy", "energy_per_call_j", "model_bytes", "peak_rss_delta_bytes", *metrics)
    return x, next(tag for tag in wanted if tag in metrics)


def comparison_page(comparison: Comparison, metric: str | None = None, axes: tuple[str, str] | None = None) -> Page:
    rows, metrics = plain_rows(comparison, "table"), metrics_of(comparison)
    measured = [row for row in rows if row["status"] == "ok"]
    measured.sort(key=lambda row: (-(row["speedup"] or 0), row["flops"] or 0))
    first = next(iter(comparison.results.values()), None)
    machine = machine_blocks.subtitle(getattr(first, "system", {}), comparison.created)
    rounds = f"{comparison.rounds:,} interleaved rounds" if comparison.rounds else ""
    x, y = axes or default_axes(metrics)
    figures, notes = cautions.placed(
        comparison_comparison_headline.headline_figures(comparison, measured), notes_of(comparison)
    )
    notes += [
        Paragraph(f"{r['name']} ({_state(r)}): {r['reason']}", r["status"] == "failed") for r in rows if r["reason"]
    ]
    tabs = [
        Tab("Result", lambda: [*_bars(comparison, measured, metric or metrics[0]), *_code(comparison, rows)]),
        Tab("Distributions", lambda: _distributions(comparison)),
        Tab("Layers", lambda: _layer_changes(comparison)),
        Tab("Trade-offs", lambda: _trade_offs(measured, x, y, comparison.best)),
    ]
    return Page(
        title=comparison.name,
        subtitle=" · ".join(filter(None, [rounds, machine])),
        answer=comparison_comparison_headline.answer(comparison, measured),
        figures=figures,
        notes=notes,
        lead=[comparison_comparison_headline.table(comparison, measured)],
        tabs=tabs[:1] + tabs[2:] if "median_s" not in metrics else tabs,
    )


def _state(row: Row) -> str:
    return str(row["status"] if row["status"] != "ok" else "ran" if row["acceptable"] else "not acceptable")


def _bars(comparison: Comparison, rows: list[Row], tag: str) -> list[Block]:
    def bar(row: Row) -> Bar:
        low, high, verdict = row.get(f"{tag}_low"), row.get(f"{tag}_high"), row["verdict"]
        label = shown(tag, row[tag])
        if tag == "speedup":
            label = "baseline" if verdict == "baseline" else speed_in_words(row[tag])
        elif tag == "median_s":
            result = comparison.results.get(row["name"])
            low, high = (getattr(result, f"median_{end}_s", None) for end in ("low", "high"))
        elif tag == "energy_per_call_j":
            verdict = row["energy_verdict"]
            if row["energy_ratio_low"]:
                low, high = (row[tag] * row[f"energy_ratio_{end}"] / row["energy_ratio"] for end in ("low", "high"))
        else:
            verdict = "baseline"
        if not row["acceptable"]:
            return Bar(row["name"], row[tag], f"{label} (not acceptable)", low, high, GREY)
        return Bar(row["name"], row[tag], label, low, high, _COLOURS.get(verdict, GREY))

    items = [bar(row) for row in rows if row[tag] is not None]
    caption = f"{str(METRICS[tag].better).capitalize()} is better."
    caption += " Lines are 95% intervals." if any(item.low for item in items) else ""
    return [Chart(label_of(tag), partial(bars, items, tag, reference=1 if tag == "speedup" else None), caption)]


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
        return [Paragraph("Single runs have no distribution. Benchmarks do.")]
    caption = series.outliers_caption(list(samples.values()))
    return [Chart("Time per call", partial(series.distributions, samples), caption)]


def _layer_changes(comparison: Comparison) -> list[Block]:
    rows = [
        row
        | {"candidate": row["name"], "name": row["layer"] or "(the model)"}
        | {"before": row["baseline_value"], "after": row["value"]}
        for row in plain_rows(comparison, "layers")
    ]
    if not rows:
        return [Paragraph("These results have no layers in common.")]
    metric = rows[0]["metric"] if rows[0]["metric"] in METRICS else "time_s"
    unit = METRICS[metric].unit

    def signed(change: float) -> str:
        return ("+" if change > 0 else "−" if change else "") + quantity(abs(change), unit)

    def bar(row: Row) -> Bar:
        name = f"{row['name']} {row['type']}" if row["name"].rpartition(".")[2].isdecimal() else row["name"]
        return Bar(name, row["change"], signed(row["change"]), colour=RED if row["change"] > 0 else GREEN)

    measure = "Forward and backward time" if metric == "time_s" else label_of(metric)
    mark = " (sampled)" if any(row["source"] == "sampled" for row in rows) else ""
    caption = f"{measure}{mark} against {comparison.baseline}."
    blocks: list[Block] = []
    for name in list(dict.fromkeys(row["candidate"] for row in rows))[:4]:
        if changed := [row for row in rows if row["candidate"] == name and row["change"]][:6]:
            blocks.append(Chart(f"Largest changes in {name}", partial(bars, list(map(bar, changed)), metric), caption))
    formats = dict.fromkeys(["before", "after"], lambda value: quantity(value, unit)) | {"change": signed}
    columns = ["name", "type", "candidate", *formats]
    return [*blocks, Explorer(Table(f"All layers{mark}", columns, rows, {"name": "Layer"}, caption, formats=formats))]


def _trade_offs(rows: list[Row], x: str, y: str, best: str) -> list[Block]:
    rows = [row for row in rows if row.get(x) is not None and row.get(y) is not None]
    if not rows:
        return [Paragraph(f"No candidate has both {label_of(x)} and {label_of(y)}.")]
    front = pareto_front([row for row in rows if row["acceptable"]], [x, y])
    points = [
        scatter.Point(
            row["name"],
            row[x],
            row[y],
            row in front,
            "" if row["acceptable"] else "not acceptable",
            row["name"] == best,
        )
        for row in rows
    ]
    title = f"{label_of(y)} against {label_of(x).lower()}"
    return [Chart(title, partial(scatter.trade_offs, points, x, y), "The best is ringed.")]
