"""Lays out the page of a `Benchmark`."""

from functools import partial

from greenprof.analysis.green_score import score_parts
from greenprof.results.benchmark import Benchmark
from greenprof.results.result import notes_of
from greenprof.results.units import quantity, shown
from greenprof.views.charts import series
from greenprof.views.page import (
    Block,
    Chart,
    Figure,
    Page,
    Paragraph,
    Tab,
    Table,
    known_columns,
    metric_figure,
    place_notes,
)
from greenprof.views.sections import energy, headline, layers, machine, steps

_TIMES = ["min_s", "median_s", "mean_s", "p90_s", "p95_s", "p99_s", "max_s", "std_s", "first_call_s"]


def benchmark_page(result: Benchmark) -> Page:
    traced = result.records.layers
    call_s = result.traced_call_s or sum(row.self_s for row in traced)
    setting = [result.device, result.inputs and f"inputs {result.inputs}"]
    figures, notes = place_notes(_figures(result), [*notes_of(result), *energy.partial_note(result)])
    split, dominant = headline.time_of_model(traced, call_s)
    usual = "To learn which speed-ups pay on this machine, try `gp.optimize(model, inputs)`." if traced else ""
    next_step, advice = headline.next_step_and_notes(result, split, usual)
    sentences = [dominant or f"A call takes {quantity(result.median_s, 's')}."]
    if result.kv_cache_bytes is not None:  # a Python generator has no cache, and may yield anything
        sentences.append(steps.prefill_against_decode(result.prefill_s, result.decode_s))
    lead = [_times(result)]
    if traced:
        lead.append(layers.top_blocks(traced, call_s) or layers.top_layers(traced, call_s))
    tabs = [Tab("Samples", partial(_samples_tab, result)), Tab("Layers", partial(layers.layers_tab, result, call_s))]
    if (flops_per_s := result.peak_flops_per_s) and (bytes_per_s := result.peak_bytes_per_s):
        tabs.append(Tab("Roofline", partial(layers.roofline_tab, traced, flops_per_s, bytes_per_s)))
    tabs.append(Tab("Energy", partial(energy.energy_tab, result)))
    tabs.append(Tab("Score", partial(_score_tab, result)))
    tabs.append(Tab("System", partial(machine.system_tab, result)))
    return Page(
        title=result.name,
        subtitle=" · ".join(filter(None, [*setting, machine.subtitle(result.system, result.created)])),
        answer=" ".join(filter(None, [*sentences, layers.bound_sentence(traced), next_step])),
        answer_quotes_code=True,
        without_tabs=energy.why_unmeasured(result),
        figures=figures,
        split=split,
        notes=notes + advice,
        lead=lead,
        tabs=tabs,
    )


def _figures(result: Benchmark) -> list[Figure]:
    interval = f"{shown('median_s', result.median_low_s)} to {shown('median_s', result.median_high_s)}"
    figures = [metric_figure("median_s", result.median_s, interval if result.median_low_s else "")]
    if result.tokens_per_s:
        between = f"{quantity(result.inter_token_s, 's')} apart, p99 {quantity(result.inter_token_p99_s, 's')}"
        figures += steps.token_figures(result, "", between)
    else:
        detail = "calls" if result.items == 1 else f"items, {result.items:g} a call"
        figures.append(Figure("Throughput", f"{quantity(result.items_per_s, 'count')}/s", "measured", detail))
    figures += [machine.memory_figure(result), *machine.gpu_figures(result)]
    if result.model_bytes and not result.tokens_per_s:
        detail = f"{quantity(result.macs, 'count')} MACs" if result.macs else f"{shown('params', result.params)} params"
        figures.append(metric_figure("model_bytes", result.model_bytes, detail, "counted"))
    per_token_j = result.energy_estimate_j / result.tokens if result.tokens and result.energy_estimate_j else None
    return figures + energy.energy_figures(result, f"per call, at {quantity(result.power_w, 'W')}", per_token_j)


def _times(result: Benchmark) -> Table:
    row = {tag: getattr(result, tag) for tag in _TIMES}
    batch = max((sample.calls for sample in result.records.samples), default=1)
    parts = [f"{result.calls:,} calls after {result.warmup_calls or 0:,} to warm up" if result.calls else ""]
    parts += [f"timed {batch:,} at a time, so the spread is that of their means" if batch > 1 else ""]
    footer = " · ".join(filter(None, [*parts, f"Green Score {result.green_score:.0f} of 100"]))
    return Table("Time per call", known_columns(_TIMES, [row]), [row], footer=footer)


def _samples_tab(result: Benchmark) -> list[Block]:
    if not (times := [sample.latency_s for sample in result.records.samples]):
        return [Paragraph("This result holds no raw samples.")]
    return [
        Chart("Distribution", partial(series.distributions, {"": times}), series.outliers_caption([times])),
        Chart("In the order taken", partial(series.in_order, times)),
    ]


def _score_tab(benchmark: Benchmark) -> list[Block]:
    rows = [
        {
            "part": row.part,
            "value": "not measured" if row.value is None else quantity(row.value, row.unit),
            "scale": f"{quantity(row.best, row.unit)} to {quantity(row.worst, row.unit)}",
            "points": f"{row.points:.1f} of {row.most}",
        }
        for row in score_parts(benchmark)
    ]
    footer = (
        "A heuristic, for comparing models that do the same job on one machine. What is not measured earns nothing."
    )
    title = f"Green Score: {benchmark.green_score:.0f} of 100"
    labels = {"scale": "From all points to none, on a log scale"}
    return [Table(title, list(rows[0]), rows, labels, footer, formats={"value": str, "points": str})]
