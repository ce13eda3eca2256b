"""The page of a `Run`."""

import dataclasses
from functools import partial

from greenprof.analysis.blocks import block_parts
from greenprof.analysis.breakdown import Hotspot, spots_outside_models
from greenprof.analysis.forecast import energy_per_token_j
from greenprof.results.metrics import label_of
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import notes_of, plain_rows
from greenprof.results.run import Run
from greenprof.results.units import quantity, rough, shown
from greenprof.views.page import Figure, Page, Tab, place_notes
from greenprof.views.sections import code, energy, headline, machine, steps
from greenprof.views.sections import layers as layer_blocks
from greenprof.views.sections import layers as layers_roofline_blocks
from greenprof.views.sections import memory as memory_run_memory


def run_page(run: Run) -> Page:
    layers = layer_blocks.labelled(plain_rows(run, "layers"), run.wall_s)
    lines, ops = plain_rows(run, "lines"), plain_rows(run, "ops")
    figures, notes = place_notes(_figures(run), _notes(run, layers))
    records = _of_slowest_rank(run)
    own_layers = [row for row in layers if not records or row["rank"] == records[0].rank]
    blocks, spots = block_parts(records), spots_outside_models(run)
    split, dominant = headline.of_run(run, own_layers, blocks, lines)
    next_step, advice = headline.next_step_and_notes(run, split, _usual_next_step(run, layers, lines, spots))
    sentences = [
        dominant,
        _generation_sentence(run),
        code.sentence(run, spots),
        layers_roofline_blocks.bound(layers),
    ]
    lead = code.ranks(run)
    if layers:
        lead.append(
            layer_blocks.top_blocks(records, own_layers, run.wall_s) if blocks else layer_blocks.top_layers(layers)
        )
    lead += code.outside_models(run, spots, "Outside the model, by function" if layers else "Top functions")
    if memory := memory_run_memory.headline(run):
        sentences = [memory.sentence]
        split, lead = memory.split, memory.lead
        next_step = next_step if run.records.out_of_memory else "To learn what would fit, try `gp.plan_memory`."
    tabs = [Tab("Timeline", lambda: machine.blocks(plain_rows(run, "timeline")))]
    if len(run.records.steps) > 1:
        tabs.append(Tab("Steps", lambda: steps.blocks(run)))
    tabs.append(Tab("Layers", lambda: layer_blocks.blocks(run.records.layers, layers, run.wall_s, run.outside_s)))
    if memory_run_memory.has_tab(run):
        tabs.insert(0 if memory else len(tabs), Tab("Memory", lambda: memory_run_memory.blocks(run)))
    if layers and (flops_per_s := run.peak_flops_per_s) and (bytes_per_s := run.peak_bytes_per_s):
        tabs.append(Tab("Roofline", partial(layers_roofline_blocks.roofline_blocks, layers, flops_per_s, bytes_per_s)))
    if run.records.stack_samples is not None:
        tabs.append(Tab("Functions", lambda: code.blocks(run)))
    if lines:
        tabs.append(Tab("Lines", lambda: code.line_blocks(lines)))
    if ops:
        has_several_models = len({row["model"] for row in layers}) > 1
        tabs.append(Tab("Operators", lambda: code.operator_blocks(ops, has_several_models)))
    tabs.append(Tab("Energy", lambda: energy.blocks(run, layers)))
    tabs.append(Tab("System", lambda: machine.system_blocks(run)))
    return Page(
        title=run.name,
        subtitle=machine.subtitle(run.system, run.created),
        answer=" ".join(filter(None, [*sentences, next_step])),
        answer_quotes_code=True,
        without_tabs=energy.why_unmeasured(run),
        figures=figures,
        split=split,
        lead=lead,
        notes=notes + layer_blocks.sessions(layers) + advice,
        tabs=tabs,
    )


def _of_slowest_rank(run: Run) -> list[LayerRow]:
    """A merged run's times are that rank's."""
    slowest = max(run.records.ranks, key=lambda rank: rank.wall_s, default=None)
    return [row for row in run.records.layers if slowest is None or row.rank == slowest.rank]


def _generation_sentence(run: Run) -> str:
    generation = run.records.generation
    if generation is None or generation.wall_s < run.wall_s / 4:
        return ""
    return steps.prefill_against_decode(generation.prefill_s, generation.decode_s)


def _usual_next_step(run: Run, layers: list[Row], lines: list[Row], spots: list[Hotspot]) -> str:
    """For a run in which no rule found anything."""
    if run.tokens:
        return "The time of each token is in the Steps tab and in `.steps`."
    if run.backward_s and layers:
        return "Each module's forward and backward time is in the Layers tab and in `.layers`."
    if sum(row["time_s"] for row in layers) > run.wall_s / 2:
        return "To learn which speed-ups pay on this machine, try `gp.optimize(model, inputs)`."
    if spots:
        return "The Functions tab shows what calls it, and what it calls." if code.sentence(run, spots) else ""
    return "The time of each line is in the Lines tab and in `.lines`." if len(lines) > 1 else ""


def _notes(run: Run, layers: list[Row]) -> list[Note]:
    notes = [*notes_of(run), *energy.warnings(run)]
    if run.status != "ok":
        endings = {"interrupted": "Interrupted", "running": "Saved before the block ended"}
        ending = "Out of memory" if run.records.out_of_memory else endings.get(run.status, f"Stopped by {run.error}")
        notes.insert(0, warning("unfinished", f"{ending}. These figures cover the run up to that point."))
    return notes


def _figures(run: Run) -> list[Figure]:
    def figure(tag: str, detail: str = "") -> Figure:
        value = getattr(run, tag)
        return Figure(label_of(tag), shown(tag, value), "unknown" if value is None else "measured", detail)

    cores = f"{run.cpu_s / run.wall_s:.1f} cores busy" if run.wall_s >= 1e-3 else ""
    figures = [
        figure("wall_s", f"{shown('items_per_s', run.items_per_s)}" if run.items_per_s else ""),
        *(dataclasses.replace(one, is_detail=True) for one in steps.figures(run)),
        *layers_roofline_blocks.figures(run),
        figure("cpu_s", cores),
        machine.memory_figure(run),
    ]
    is_about_memory = run.records.peak or run.records.out_of_memory
    place = 0 if is_about_memory else len(figures)
    figures[place:place] = memory_run_memory.figures(run)
    if run.children_peak_rss_bytes:
        size = quantity(run.children_peak_rss_bytes, "B")
        figures.append(Figure("Child processes", size, "sampled", f"{quantity(run.children_cpu_s, 's')} of CPU"))
    figures += machine.gpu_figures(plain_rows(run, "gpus"))
    per_item = f"{quantity(run.energy_per_item_j, 'J')} per item" if run.energy_per_item_j else "whole device"
    per_token = f"{quantity(run.energy_per_token_j, 'J')} per token" if run.energy_per_token_j else ""
    estimated = energy_per_token_j(run)[1]
    estimated_per_token = f" · ≈ {rough(estimated, 'J')} per token" if estimated else ""
    return figures + energy.figures(run, per_token or per_item, estimated_per_token)
