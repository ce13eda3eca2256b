"""The page of a `Benchmark`."""

from functools import partial
from typing import Any

from greenprof.analysis import green_score
from greenprof.analysis.blocks import block_parts
from greenprof.results.benchmark import Benchmark
from greenprof.results.result import notes_of, plain_rows
from greenprof.results.units import quantity, rough, shown
from greenprof.views.charts import series
from greenprof.views.page import Block, Chart, Figure, Page, Paragraph, Tab, Table, known_columns, place_notes
from greenprof.views.sections import energy, headline, machine, steps
from greenprof.views.sections import layers as layer_blocks
from greenprof.views.sections import layers as layers_roofline_blocks

_TIMES = ["min_s", "median_s", "mean_s", "p90_s", "p95_s", "p99_s", "max_s", "std_s", "first_call_s"]


def benchmark_page(result: Benchmark) -> Page:
    rows = plain_rows(result, "layers")
    call_s = result.traced_call_s or sum(row["self_s"] for row in rows)
    layers = layer_blocks.labelled(rows, call_s)
    setting = [result.device, result.inputs and f"inputs {result.inputs}"]
    figures, notes = place_notes(_figures(result), [*notes_of(result), *energy.warnings(result)])
    records = result.records.layers
    blocks = block_parts(records)
    split, dominant = headline.of_model(layers, blocks, call_s)
    top = layer_blocks.top_blocks(records, layers, call_s) if blocks else layer_blocks.top_layers(layers)
    usual = "To learn which speed-ups pay on this machine, try `gp.optimize(model, inputs)`." if layers else ""
    next_step, advice = headline.next_step_and_notes(result, split, usual)
    sentences = [
        dominant or f"A call takes {quantity(result.median_s, 's')}.",
        _generation_sentence(result),
        layers_roofline_blocks.bound(layers),
        next_step,
    ]
    tabs = [Tab("Samples", lambda: _sample_blocks(result))]
    tabs.append(Tab("Layers", lambda: layer_blocks.blocks(records, layers, call_s, result.outside_s)))
    if (flops_per_s := result.peak_flops_per_s) and (bytes_per_s := result.peak_bytes_per_s):
        tabs.append(Tab("Roofline", partial(layers_roofline_blocks.roofline_blocks, layers, flops_per_s, bytes_per_s)))
    tabs.append(Tab("Energy", lambda: energy.blocks(result, layers)))
    tabs.append(Tab("Score", lambda: score_blocks(result)))
    tabs.append(Tab("System", lambda: machine.system_blocks(result)))
    return Page(
        title=result.name,
        subtitle=" · ".join(filter(None, [*setting, machine.subtitle(result.system, result.created)])),
        answer=" ".join(filter(None, sentences)),
        answer_quotes_code=True,
        without_tabs=energy.why_unmeasured(result),
        figures=figures,
        split=split,
        notes=notes + advice,
        lead=[_times(result), *([top] if layers else [])],
        tabs=tabs,
    )


def _figures(result: Benchmark) -> list[Figure]:
    interval = f"{shown('median_s', result.median_low_s)} to {shown('median_s', result.median_high_s)}"
    figures = [Figure("Median", quantity(result.median_s, "s"), "measured", interval if result.median_low_s else "")]
    if result.tokens_per_s:
        between = f"{quantity(result.inter_token_s, 's')} apart, p99 {quantity(result.inter_token_p99_s, 's')}"
        figures.append(Figure("First token", quantity(result.first_token_s, "s"), "measured"))
        figures.append(Figure("Tokens", f"{quantity(result.tokens_per_s, 'count')}/s", "measured", between))
        figures += steps.cache_figure(result.kv_cache_bytes)
    else:
        detail = "calls" if result.items == 1 else f"items, {result.items:g} a call"
        figures.append(Figure("Throughput", f"{quantity(result.items_per_s, 'count')}/s", "measured", detail))
    figures += [machine.memory_figure(result), *machine.gpu_figures(plain_rows(result, "gpus"))]
    if result.model_bytes and not result.tokens_per_s:
        detail = f"{quantity(result.macs, 'count')} MACs" if result.macs else f"{shown('params', result.params)} params"
        figures.append(Figure("Model size", quantity(result.model_bytes, "B"), "counted", detail))
    per_token = result.energy_per_token_j and f"{quantity(result.energy_per_token_j, 'J')} per token"
    detail = per_token or f"per call, at {quantity(result.power_w, 'W')}"
    estimated_per_token = ""
    if result.tokens and result.energy_estimate_j:
        estimated_per_token = f" · ≈ {rough(result.energy_estimate_j / result.tokens, 'J')} per token"
    return figures + energy.figures(result, detail, estimated_per_token)


def _generation_sentence(result: Benchmark) -> str:
    if result.kv_cache_bytes is None:  # a Python generator may yield anything
        return ""
    return steps.prefill_against_decode(result.prefill_s, result.decode_s)


def _times(result: Benchmark) -> Table:
    row = {tag: getattr(result, tag) for tag in _TIMES}
    batch = max((sample["calls"] for sample in plain_rows(result, "samples")), default=1)
    parts = [f"{result.calls:,} calls after {result.warmup_calls or 0:,} to warm up" if result.calls else ""]
    parts += [f"timed {batch:,} at a time, so the spread is that of their means" if batch > 1 else ""]
    footer = " · ".join(filter(None, [*parts, f"Green Score {result.green_score:.0f} of 100"]))
    return Table("Time per call", known_columns(_TIMES, [row]), [row], footer=footer)


def _sample_blocks(result: Benchmark) -> list[Block]:
    if not (samples := plain_rows(result, "samples")):
        return [Paragraph("This result holds no raw samples.")]
    times = [row["latency_s"] for row in samples]
    return [
        Chart("Distribution", partial(series.distributions, {"": times}), series.outliers_caption([times])),
        Chart("In the order taken", partial(series.in_order, times)),
    ]


def score_blocks(benchmark: Any) -> list[Block]:
    rows = [
        {
            "part": row["part"],
            "value": "not measured" if row["value"] is None else quantity(row["value"], row["unit"]),
            "scale": f"{quantity(row['best'], row['unit'])} to {quantity(row['worst'], row['unit'])}",
            "points": f"{row['points']:.1f} of {row['most']}",
        }
        for row in map(vars, green_score.score_parts(benchmark))
    ]
    footer = (
        "A heuristic, for comparing models that do the same job on one machine. What is not measured earns nothing."
    )
    title = f"Green Score: {benchmark.green_score:.0f} of 100"
    labels = {"scale": "From all points to none, on a log scale"}
    return [Table(title, list(rows[0]), rows, labels, footer, formats={"value": str, "points": str})]
