"""Lays out the page of a `Run`."""

import dataclasses
from functools import partial

from greenprof.analysis.forecast import energy_per_token_j
from greenprof.analysis.time_split import Hotspot, has_queue_times, hotspots, layers_whole_s, slowest_rank_layers
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import notes_of
from greenprof.results.run import Run
from greenprof.results.units import quantity, shown
from greenprof.views.page import Figure, Page, Tab, metric_figure, place_notes
from greenprof.views.sections import code, energy, headline, layers, machine, memory, steps


def run_page(run: Run) -> Page:
    """Lays out a run. Its answer is about time, unless the run followed its tensors or ran out of memory."""
    is_unsplit = has_queue_times(run) and run.forward_s is None
    records, outside = run.records, [] if is_unsplit else hotspots(run, "other_s")
    figures, notes = place_notes(_figures(run), _notes(run))
    split, dominant = headline.time_of_run(run)
    next_step, advice = headline.next_step_and_notes(run, split, _usual_next_step(run, outside))
    sentences = [headline.straggler_sentence(run) or dominant, headline.compile_sentence(run)]
    sentences.append(headline.server_sentence(run))
    if (generation := records.generation) and generation.wall_s >= run.wall_s / 4:
        sentences.append(steps.prefill_against_decode(generation.prefill_s, generation.decode_s))
    sentences += [code.worker_sentence(run) or code.hotspot_sentence(run, outside) * (not records.ranks)]
    sentences.append(layers.bound_sentence(records.layers))
    lead, whole_s = code.rank_table(run), layers_whole_s(run)
    if records.layers and not has_queue_times(run):
        blocks = layers.top_blocks(slowest_rank_layers(run), whole_s)
        lead.append(blocks or layers.top_layers(slowest_rank_layers(run), whole_s))
    lead += code.hotspot_table(run, outside) + code.worker_table(run)
    if on_memory := memory.memory_headline(run):
        sentences, split, lead = [on_memory.sentence], on_memory.split, on_memory.lead
        next_step = next_step if records.out_of_memory else "To learn what would fit, try `gp.plan_memory`."
    return Page(
        title=run.name,
        subtitle=machine.subtitle(run.system, run.created),
        answer=" ".join(filter(None, [*sentences, next_step])),
        answer_quotes_code=True,
        without_tabs=energy.why_unmeasured(run),
        figures=figures,
        split=split,
        lead=lead,
        notes=notes + layers.session_hint(records.layers) + advice,
        tabs=_tabs(run, is_about_memory=on_memory is not None),
    )


def _tabs(run: Run, *, is_about_memory: bool) -> list[Tab]:
    records = run.records
    tabs = [Tab("Timeline", partial(machine.timeline_tab, run))]
    if len(records.steps) > 1:
        tabs.append(Tab("Steps", partial(steps.steps_tab, run)))
    tabs.append(Tab("Layers", partial(layers.layers_tab, run, layers_whole_s(run))))
    if records.memory or (records.out_of_memory and records.out_of_memory.alive):
        tabs.insert(0 if is_about_memory else len(tabs), Tab("Memory", partial(memory.memory_tab, run)))
    if records.layers and (flops_per_s := run.peak_flops_per_s) and (bytes_per_s := run.peak_bytes_per_s):
        tabs.append(Tab("Roofline", partial(layers.roofline_tab, records.layers, flops_per_s, bytes_per_s)))
    if records.stack_samples is not None:
        tabs.append(Tab("Functions", partial(code.functions_tab, run)))
    if records.lines:
        tabs.append(Tab("Lines", partial(code.lines_tab, run)))
    if records.compilations:
        tabs.append(Tab("Compilations", partial(code.compilations_tab, run)))
    if records.ops:
        tabs.append(Tab("Operators", partial(code.operators_tab, run)))
    return [*tabs, Tab("Energy", partial(energy.energy_tab, run)), Tab("System", partial(machine.system_tab, run))]


def _usual_next_step(run: Run, outside: list[Hotspot]) -> str:
    """Suggests where to look next, for a run in which no rule found anything."""
    if run.tokens:
        return "The time of each token is in the Steps tab and in `.steps`."
    if run.backward_s and run.records.layers:
        return "Each module's forward and backward time is in the Layers tab and in `.layers`."
    if sum(row.time_s for row in run.records.layers) > run.wall_s / 2:
        return "To learn which speed-ups pay on this machine, try `gp.optimize(model, inputs)`."
    if outside:
        return (
            "The Functions tab shows what calls it, and what it calls." if code.hotspot_sentence(run, outside) else ""
        )
    return "The time of each line is in the Lines tab and in `.lines`." if len(run.records.lines) > 1 else ""


def _notes(run: Run) -> list[Note]:
    notes = [*notes_of(run), *energy.partial_note(run)]
    if run.status != "ok":
        endings = {"interrupted": "Interrupted", "running": "Saved before the block ended"}
        ending = "Out of memory" if run.records.out_of_memory else endings.get(run.status, f"Stopped by {run.error}")
        notes.insert(0, warning("unfinished", f"{ending}. These figures cover the run up to that point."))
    return notes


def _figures(run: Run) -> list[Figure]:
    cores = f"{run.cpu_s / run.wall_s:.1f} cores busy" if run.wall_s >= 1e-3 else ""
    figures = [
        metric_figure("wall_s", run.wall_s, shown("items_per_s", run.items_per_s) if run.items_per_s else ""),
        *(dataclasses.replace(one, is_detail=True) for one in steps.step_figures(run)),
        *layers.flops_figures(run),
        metric_figure("cpu_s", run.cpu_s, cores),
        machine.memory_figure(run),
    ]
    tensors = memory.tensor_figures(run)
    figures = tensors + figures if run.records.peak or run.records.out_of_memory else figures + tensors
    if run.server_cpu_s is not None:
        share = f"{quantity(run.server_energy_j, 'J')} of the energy" if run.server_energy_j else ""
        figures.append(metric_figure("server_cpu_s", run.server_cpu_s, share))
    if run.children_peak_rss_bytes:
        detail = f"{quantity(run.children_cpu_s, 's')} of CPU"
        figures.append(metric_figure("children_rss_bytes", run.children_peak_rss_bytes, detail, "sampled"))
    per_item = f"{quantity(run.energy_per_item_j, 'J')} per item" if run.energy_per_item_j else "whole device"
    return figures + machine.gpu_figures(run) + energy.energy_figures(run, per_item, energy_per_token_j(run)[1])
