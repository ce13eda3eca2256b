"""Lays out the page of a `Comparison`."""

from collections.abc import Sequence
from functools import partial

from greenprof.analysis.differences import UNPAIRED_ALLOWANCE
from greenprof.results.benchmark import Benchmark
from greenprof.results.comparison import Comparison
from greenprof.results.metrics import METRICS, label_of
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import notes_of, plain_rows
from greenprof.results.run import Run
from greenprof.results.units import quantity, shown, signed, speed_factor, speed_in_words
from greenprof.views.charts import scatter, series
from greenprof.views.charts.bars import Bar, bars
from greenprof.views.page import (
    BLUE,
    GREEN,
    GREY,
    MOST_BARS,
    RED,
    Block,
    Chart,
    Code,
    Explorer,
    Figure,
    Page,
    Paragraph,
    Rank,
    Ranking,
    Tab,
    Table,
    known_columns,
    layer_label,
    metric_figure,
    paragraphs_of,
)
from greenprof.views.sections import changes, machine

_COLOURS = {"faster": GREEN, "less": GREEN, "slower": RED, "more": RED, "baseline": BLUE}
_CHOICES = """speedup median_s p95_s items_per_s energy_per_call_j flops macs peak_tensor_bytes peak_rss_delta_bytes
peak_allocated_bytes peak_activation_bytes model_bytes params accuracy relative_error"""
_LABELS = {
    "name": "Candidate",
    "interval": "95% interval",
    "words": "Verdict",
    "peak_rss_delta_bytes": "Memory",
    "peak_tensor_bytes": "Peak of tensors",
    "wall_s": "Whole run",
    "peak_allocated_bytes": "GPU memory",
    "model_bytes": "Size",
    "relative_error": "Output error",
    "energy_per_call_j": "Energy",
    "energy_words": "Energy verdict",
}


def comparison_page(comparison: Comparison, metric: str | None = None, axes: tuple[str, str] | None = None) -> Page:
    """Lays out a comparison. The picker chooses the `metric` of the bars, and the `axes` of the trade-offs."""
    rows, metrics = _rows_of(comparison), metrics_of(comparison)
    measured = [row for row in rows if row["status"] == "ok"]
    measured.sort(key=lambda row: (-(row["speedup"] or 0), row["flops"] or 0))  # every part expects this order
    first = next(iter(comparison.results.values()), None)
    hardware = machine.subtitle(getattr(first, "system", {}), comparison.created)
    rounds = f"{comparison.rounds:,} interleaved rounds" if comparison.rounds else ""
    x, y = axes or default_axes(metrics)
    notes = paragraphs_of(notes_of(comparison))
    notes += [Paragraph(f"{row['name']} ({_state(row)}): {row['reason']}") for row in rows if row["reason"]]
    table, code = _candidate_table(comparison, measured), _code(comparison, rows)
    tabs = [Tab("Result", lambda: [table, *code])]
    if comparison.records.changes:
        tabs.append(Tab("Changes", partial(changes.changes_tab, comparison)))
    if any(plain_rows(result, "samples") for result in comparison.results.values()):
        tabs.append(Tab("Distributions", lambda: _distributions(comparison)))
    if comparison.records.layers:
        tabs.append(Tab("Layers", lambda: _layer_changes(comparison)))
    charted = metric or metrics[0]
    tabs.append(
        Tab(
            "Trade-offs", lambda: [*_bars(comparison, measured, charted), *_trade_offs(measured, x, y, comparison.best)]
        )
    )
    # Between runs, the user wants to know what their change did.
    opens = (
        "Trade-offs"
        if charted != metrics[0]
        else "Changes" * (isinstance(first, Run) and bool(comparison.records.changes))
    )
    answer, *reasons = _sentences(comparison, measured) + changes.sentences(comparison)
    return Page(
        title=comparison.name,
        subtitle=" · ".join(filter(None, [rounds, hardware])),
        answer=answer,
        reasons=reasons,
        figures=_figures(comparison, measured),
        picture=_ranking(comparison, measured),
        next_step="Paste the code in the Result tab to build it." if code else "",
        notes=notes,
        tabs=tabs,
        opens=opens,
        tables=[table],
    )


def _ranking(comparison: Comparison, rows: list[Row]) -> Ranking:
    """Gives a bar for the best, the baseline and the next few: their time, or for graphs their FLOPs."""
    tag = "median_s" if any(row["median_s"] for row in rows) else "flops"
    known = [row for row in rows if row[tag]]
    kept = sorted(known, key=lambda row: row["name"] not in (comparison.best, comparison.baseline))[:MOST_BARS]

    def bar(row: Row) -> Rank:
        colour = GREEN if row["name"] == comparison.best else BLUE if row["acceptable"] else GREY
        marks = ["baseline"] * (row["name"] == comparison.baseline) + ["not acceptable"] * (not row["acceptable"])
        return Rank(row["name"], row[tag], ", ".join([shown(tag, row[tag]), *marks]), colour)

    title = _labels(comparison).get(tag) or ("Median time per call" if tag == "median_s" else label_of(tag))
    return Ranking(title, [bar(row) for row in known if row in kept])


def _rows_of(comparison: Comparison) -> list[Row]:
    """Gives the candidates' rows. A run has its whole time, and not its rise of RSS, which depends on earlier cells."""
    rows = plain_rows(comparison, "table")
    for row in rows:
        if isinstance(run := comparison.results.get(row["name"]), Run):
            row |= {
                "peak_rss_delta_bytes": None,
                "wall_s": None if comparison.basis == "run" and row["median_s"] else run.wall_s,
            }
    return rows


def metrics_of(comparison: Comparison) -> list[str]:
    """Gives the metrics of a comparison that can be plotted, the most useful first."""
    return known_columns(_CHOICES.split(), _rows_of(comparison)) or ["median_s"]


def default_axes(metrics: list[str]) -> tuple[str, str]:
    """Picks a cost in time, and another metric to trade against it."""
    x = next(tag for tag in ("median_s", "flops", *metrics) if tag in metrics)
    wanted = ("accuracy", "energy_per_call_j", "model_bytes", "peak_tensor_bytes", "peak_rss_delta_bytes", *metrics)
    return x, next(tag for tag in wanted if tag in metrics)


def _state(row: Row) -> str:
    return str(row["status"] if row["status"] != "ok" else "ran" if row["acceptable"] else "not acceptable")


def _bars(comparison: Comparison, rows: list[Row], tag: str) -> list[Block]:
    """Charts one metric, with a bar for each candidate that is coloured by its verdict."""

    def bar(row: Row) -> Bar:
        low, high, verdict = row.get(f"{tag}_low"), row.get(f"{tag}_high"), row["verdict"]
        label = shown(tag, row[tag])
        if tag == "speedup":
            label = "baseline" if verdict == "baseline" else speed_in_words(row[tag])
        elif tag == "median_s":
            result = comparison.results.get(row["name"])
            if isinstance(result, Benchmark) and comparison.basis == "call":
                low, high = result.median_low_s, result.median_high_s
        elif tag == "energy_per_call_j":
            verdict = row["energy_verdict"]
            if row["energy_ratio_low"]:
                low, high = (row[tag] * row[f"energy_ratio_{end}"] / row["energy_ratio"] for end in ("low", "high"))
        else:
            verdict = "baseline"
        if not row["acceptable"]:
            return Bar(row["name"], row[tag], f"{label} (not acceptable)", low, high, GREY)
        return Bar(row["name"], row[tag], label, low, high, _COLOURS.get(verdict, GREY))

    if not (items := [bar(row) for row in rows if row[tag] is not None]):
        return [Paragraph("No candidate ran to its end.")]
    caption = f"{str(METRICS[tag].better).capitalize()} is better."
    caption += " Lines are 95% intervals." if any(item.low for item in items) else ""
    return [
        Chart(
            _labels(comparison).get(tag) or label_of(tag),
            partial(bars, items, tag, reference=1 if tag == "speedup" else None),
            caption,
        )
    ]


def _code(comparison: Comparison, rows: list[Row]) -> list[Block]:
    code = next((row["code"] for row in rows if row["name"] == comparison.best), None)
    return (
        [Code(f"Code that builds {comparison.best}, without greenprof", code)]
        if code and comparison.best != comparison.baseline
        else []
    )


def _distributions(comparison: Comparison) -> list[Block]:
    samples: dict[str, Sequence[float]] = {
        name: times
        for name, result in comparison.results.items()
        if (times := [row["latency_s"] for row in plain_rows(result, "samples")])
    }
    caption = series.outliers_caption(list(samples.values()))
    return [Chart("Time per call", partial(series.distributions, samples), caption)]


def _layer_changes(comparison: Comparison) -> list[Block]:
    rows = [
        row
        | {"candidate": row["name"], "name": layer_label(row["layer"], row["type"]) or "(the model)"}
        | {"before": row["baseline_value"], "after": row["value"]}
        for row in plain_rows(comparison, "layers")
    ]
    metric = rows[0]["metric"] if rows[0]["metric"] in METRICS else "time_s"
    unit = METRICS[metric].unit

    def bar(row: Row) -> Bar:
        return Bar(row["name"], row["change"], signed(row["change"], unit), colour=RED if row["change"] > 0 else GREEN)

    measure = "Forward and backward time" if metric == "time_s" else label_of(metric)
    mark = " (sampled)" if any(row["source"] == "sampled" for row in rows) else ""
    caption = f"{measure}{mark}{changes.per(comparison)} against {comparison.baseline}."
    blocks: list[Block] = []
    for name in list(dict.fromkeys(row["candidate"] for row in rows))[:4]:
        if changed := [row for row in rows if row["candidate"] == name and row["change"]][:6]:
            blocks.append(Chart(f"Largest changes in {name}", partial(bars, list(map(bar, changed)), metric), caption))
    formats = dict.fromkeys(["before", "after"], lambda value: quantity(value, unit)) | {
        "change": partial(signed, unit=unit)
    }
    columns = ["name", "type", "candidate", *formats]
    return [*blocks, Explorer(Table(f"All layers{mark}", columns, rows, {"name": "Layer"}, caption, formats=formats))]


def _trade_offs(rows: list[Row], x: str, y: str, best: str) -> list[Block]:
    rows = [row | {"flaw": "" if row["acceptable"] else "not acceptable", "wins": row["name"] == best} for row in rows]
    if not (points := scatter.points_of(rows, x, y)):
        return [Paragraph(f"No candidate has both {label_of(x)} and {label_of(y)}.")]
    title = f"{label_of(y)} against {label_of(x).lower()}"
    return [Chart(title, partial(scatter.trade_offs, points, x, y), "The best is ringed.")]


def _sentences(comparison: Comparison, rows: list[Row]) -> list[str]:
    """Says which candidate is best, by how much, and whether its output can be trusted."""
    best, baseline = _best_and_baseline(comparison, rows)
    fastest = _fastest_if_not_best(comparison, rows)
    if not best["acceptable"]:
        return ["None of these is acceptable, so none is best.", "The notes say why."]
    if fastest and not fastest["acceptable"]:
        speed = f", {speed_in_words(fastest['speedup'])} than {baseline['name']}" * (fastest["verdict"] == "faster")
        lead = f", {speed_in_words(best['speedup'])} than {baseline['name']}" * (best["verdict"] == "faster")
        sentences = [
            f"{best['name']} is best{lead}." if best is not baseline else f"Nothing acceptable beats {best['name']}.",
            f"{fastest['name']} is the fastest{speed}, but {_objection(fastest, baseline)}.",
        ]
    else:
        sentences = [_on_speed(best, baseline, rows, changes.per(comparison))]
        sentences += [f"{fastest['name']} is the fastest."] if fastest and best is not baseline else []
    for row in [row for row in rows if row["break_even_calls"] and row["acceptable"]][:1]:
        sentences.append(
            f"{row['name']} has a slow first call, and pays for it after {row['break_even_calls']:,} calls."
        )
    return [sentences[0], *filter(None, [_on_output(best, baseline), *sentences[1:]])]


def _fastest_if_not_best(comparison: Comparison, rows: list[Row]) -> Row | None:
    fastest = comparison.fastest
    return next((row for row in rows if row["name"] == fastest != comparison.best), None)


def _objection(row: Row, baseline: Row) -> str:
    if row["accuracy"] is not None and baseline["accuracy"] is not None and row["accuracy"] < baseline["accuracy"]:
        return f"its accuracy is {row['accuracy']:.3g}, against {baseline['accuracy']:.3g}"
    if row["output_check"] == "different":
        return f"it gives different answers ({_evidence(row)})"
    if row["output_check"] == "unchecked":
        return "its output is unchecked, because it could not be compared with the baseline's"
    return "it is not acceptable, and its note says why"


def _on_output(best: Row, baseline: Row) -> str:
    """Says how the best candidate's output differs from the baseline's, if it does."""
    name, check = best["name"], best["output_check"]
    if best is baseline or check in (None, "same"):
        return ""
    if best["accuracy"] is not None and baseline["accuracy"] is not None:
        return f"The accuracy of {name} is {best['accuracy']:.3g}, against {baseline['accuracy']:.3g}."
    if check == "unchecked":
        return f"The output of {name} is unchecked, because it could not be compared with that of {baseline['name']}."
    if check == "close" or (best["acceptable"] and best["code"]):  # `optimize` accepted it
        return f"The answers of {name} are close to those of {baseline['name']} ({_evidence(best)})."
    return f"But {name} gives different answers from {baseline['name']} ({_evidence(best)})."


def _evidence(row: Row) -> str:
    measures = [f"output error {_percent(row['relative_error'])}"] if row["relative_error"] is not None else []
    measures += [f"cosine {row['cosine']:.3f}"] if row["cosine"] is not None else []
    measures += [f"top-1 agreement {row['top1_agreement']:.1%}"] if row["top1_agreement"] is not None else []
    return ", ".join(measures) or "NaN or infinity"


def _on_speed(best: Row, baseline: Row, rows: list[Row], per: str) -> str:
    """Says how the best candidate, or else its nearest rival, stands to the baseline in time."""
    rival = _rival(best, baseline, rows)
    if rival is None:
        return f"Only {best['name']} could be measured."
    if best["median_s"] and not rival["median_s"]:
        return f"Only {best['name']} ran to its end, so there is nothing to compare it with."
    if not best["median_s"] and None in (best["flops"], rival["flops"], baseline["flops"]):
        return "Their FLOPs could not all be counted. To compare times, benchmark them."
    if not best["median_s"]:
        other = rival if best is baseline else baseline
        flops = f"{shown('flops', best['flops'])} against {shown('flops', other['flops'])} for {other['name']}"
        return f"{best['name']} needs the fewest FLOPs: {flops}. To compare times, benchmark them."
    if not rival["speedup"]:
        return ""
    claim = f"{speed_in_words(rival['speedup'])}{per} than {baseline['name']}"
    if not rival["speedup_low"]:
        is_small = 1 / UNPAIRED_ALLOWANCE < rival["speedup"] < UNPAIRED_ALLOWANCE
        return f"{rival['name']} was {claim} this once{', which may be noise' * is_small}."
    if best is not baseline and best["energy_verdict"] == "less" and best["verdict"] != "faster":
        return f"{best['name']} uses {quantity(1 - best['energy_ratio'], 'share')} less energy than {baseline['name']}."
    if best is not baseline:
        return f"{best['name']} is {claim}."
    outcomes = {
        "same": "takes the same time, within 2%",
        "unclear": "cannot be told apart from it in these measurements",
    }
    if len(rows) == 2 and rival["acceptable"] and rival["verdict"] == "slower":
        return f"{rival['name']} is {claim}."
    outcome = outcomes.get(rival["verdict"], f"is {speed_in_words(rival['speedup'])}") + per * (
        rival["verdict"] == "slower"
    )
    outcome += "" if rival["acceptable"] else ", and is not acceptable"
    return f"Nothing was shown to beat {baseline['name']}: {rival['name']} {outcome}."


def _figures(comparison: Comparison, rows: list[Row]) -> list[Figure]:
    """Names the best, and gives its speed against the baseline, or that of its nearest rival, and its other costs."""
    best, baseline = _best_and_baseline(comparison, rows)
    is_timed, is_proven = bool(best["median_s"]), any(row["speedup_low"] for row in rows)
    detail = "nothing was shown to beat it" if best is baseline and is_proven else ""
    label = "Best" if is_proven else "Fastest, this once" if is_timed else "Fewest FLOPs"
    fastest = _fastest_if_not_best(comparison, rows)
    if not best["acceptable"]:
        label, detail = "Baseline", "not acceptable"
    elif fastest and not fastest["acceptable"]:
        label, detail = "Best", "of those that are acceptable"
    elif not comparison.goal and best["output_check"] == "different" and best["accuracy"] is None:
        label, detail = "Fastest", "its output is different"
    found = [Figure(label, comparison.best, "measured" if is_timed else "counted", detail)]
    if fastest:
        doubt = "but within the noise" if fastest["verdict"] in ("same", "unclear") else ""
        found.append(
            Figure("Fastest", fastest["name"], "measured", doubt if fastest["acceptable"] else "not acceptable")
        )
    rival = _rival(best, baseline, rows)
    if rival and rival["speedup"] and (rival is best or not fastest):
        label = f"{rival['name']} against {baseline['name']}"
        interval = _speed_interval(rival) or "no interval"
        found.append(Figure(label, speed_in_words(rival["speedup"]), "measured", interval))
    for tag in ("energy_per_call_j", "model_bytes", "peak_activation_bytes"):
        if best[tag]:
            other = rival if rival and best is baseline else baseline
            detail = f"{other['name']}: {shown(tag, other[tag])}" if other is not best and other[tag] else ""
            found.append(metric_figure(tag, best[tag], detail, METRICS[tag].source, _labels(comparison).get(tag, "")))
    return found


def _labels(comparison: Comparison) -> dict[str, str]:
    """Gives the headings of the columns, which say what a time is per."""
    if per := changes.per(comparison):
        return _LABELS | {"median_s": f"Time{per}", "energy_per_call_j": f"Energy{per}"}
    return _LABELS | {"median_s": "Wall time"} if comparison.basis == "run" else _LABELS


def _candidate_table(comparison: Comparison, rows: list[Row]) -> Table:
    rows = [
        row | {"interval": _speed_interval(row), "energy_words": _energy_words(row), "words": _verdict(row)}
        for row in rows
    ]
    columns = ["name", "median_s", "words", "interval", "wall_s", "peak_tensor_bytes", "peak_rss_delta_bytes"]
    columns.append("peak_allocated_bytes")
    if comparison.basis is None:
        columns = ["name", "macs", "flops", "params", "peak_activation_bytes"]
    columns += ["model_bytes", "energy_per_call_j", "energy_words", "relative_error"]
    columns += ["cosine", "top1_agreement"] * any((row["relative_error"] or 0) > 1e-3 for row in rows) + ["accuracy"]
    columns = known_columns(columns, rows)
    explanations = [f"The best has the {comparison.goal}."] if comparison.goal else []
    if comparison.rounds:
        explanations.append("A verdict compares times round by round, so it can differ from the ratio of the medians.")
    if isinstance(comparison.results.get(comparison.baseline), Run) and not any("bytes" in tag for tag in columns):
        explanations.append("To compare their memory too, profile both with memory=True.")
    if "relative_error" in columns:
        explanations.append("Output error is the largest difference from the baseline, over its largest value.")
    formats = {"relative_error": _percent, "cosine": "{:.3f}".format}
    return Table("Candidates", columns, rows, _labels(comparison), " ".join(explanations), formats=formats)


def _best_and_baseline(comparison: Comparison, rows: list[Row]) -> tuple[Row, Row]:
    by_name = {row["name"]: row for row in rows}
    return by_name.get(comparison.best, rows[0]), by_name.get(comparison.baseline, rows[0])


def _rival(best: Row, baseline: Row, rows: list[Row]) -> Row | None:
    """Picks the candidate to set against the baseline: the best, or else the one that came nearest."""
    others = sorted((row for row in rows if row is not baseline), key=lambda row: not row["acceptable"])
    return best if best is not baseline else next(iter(others), None)


def _speed_interval(row: Row) -> str | None:
    if not row["speedup_low"]:
        return None
    low, high = row["speedup_low"], row["speedup_high"]
    if low < 1 <= high:
        return f"{speed_in_words(low)} to {speed_in_words(high)}"
    near, far = (low, high) if low >= 1 else (high, low)
    return f"{speed_factor(near)} to {speed_in_words(far)}"


def _verdict(row: Row) -> str | None:
    words = "the same, within 2%" if row["verdict"] == "same" else row["verdict"] or ""
    if row["verdict"] in ("faster", "slower") and row["speedup"]:
        words = speed_in_words(row["speedup"])
    elif row["verdict"] == "unclear" and row["speedup"] and not row["speedup_low"]:
        words = f"{speed_in_words(row['speedup'])} this once"
    return ", ".join(filter(None, [words, "" if row["acceptable"] else "not acceptable"])) or None


def _energy_words(row: Row) -> str | None:
    if row["energy_ratio_low"] is None:
        return str(row["energy_verdict"]) if row["energy_verdict"] else None
    return f"{row['energy_verdict']}, {row['energy_ratio_low']:.2f}× to {row['energy_ratio_high']:.2f}×"


def _percent(error: float) -> str:
    return "none" if error == 0 else "<0.001%" if error < 1e-5 else f"{100 * error:.3g}%" if error < 10 else ">1,000%"
