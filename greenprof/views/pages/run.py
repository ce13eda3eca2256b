"""Lays out the page of a `Run`."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

from greenprof.analysis.breakdown import seconds_by_part
from greenprof.analysis.forecast import energy_per_token_j
from greenprof.analysis.time_split import (
    Hotspot,
    awaited_work,
    has_queue_times,
    hotspots,
    layers_whole_s,
    slowest_rank_layers,
)
from greenprof.results.records.memory import quoted
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import notes_of
from greenprof.results.run import Run
from greenprof.results.units import quantity, shown
from greenprof.views.page import Block, Figure, Page, Tab, first_of_each, metric_figure, paragraphs_of
from greenprof.views.sections import code, energy, headline, layers, machine, memory, steps


def run_page(run: Run) -> Page:
    """Lays out a run. Its answer is about time, unless the run followed its tensors or ran out of memory."""
    is_unsplit = has_queue_times(run) and run.forward_s is None
    records, outside = run.records, [] if is_unsplit else hotspots(run, "other_s")
    account = headline.time_of_run(run)
    advice = headline.advice_on(run, account.split, _usual_next_step(run, outside))
    causes = [code.worker_sentence(run) or code.hotspot_sentence(run, outside) * (not records.ranks)]
    causes += [
        headline.compile_sentence(run),
        headline.server_sentence(run),
        advice.reason * (account.tab == "Functions"),
    ]
    in_model = [account.deeper, layers.bound_sentence(records.layers)]
    if (generation := records.generation) and generation.wall_s >= run.wall_s / 4:
        in_model.append(steps.prefill_against_decode(generation.prefill_s, generation.decode_s))
    tables, whole_s = code.rank_table(run), layers_whole_s(run)
    if records.layers and not has_queue_times(run):
        blocks = layers.top_blocks(slowest_rank_layers(run), whole_s)
        tables.append(blocks or layers.top_layers(slowest_rank_layers(run), whole_s))
    page = Page(
        title=run.name,
        subtitle=machine.subtitle(run.system, run.created),
        answer=account.sentence,
        reasons=in_model + causes if account.tab == "Layers" else causes + in_model,
        figures=_figures(run),
        picture=account.split,
        next_step=advice.next_step,
        notes=paragraphs_of(_notes(run)) + layers.session_hint(records.layers) + advice.notes,
        tabs=_tabs(run),
        opens=account.tab,
        tables=tables + code.hotspot_table(run, outside) + code.worker_table(run),
        quotes_code=True,
        missing_sensor=energy.why_unmeasured(run),
    )
    page = _with_other_answer(page, run)
    return page if any(tab.title == page.opens for tab in page.tabs) else dataclasses.replace(page, opens="")


def _with_other_answer(page: Page, run: Run) -> Page:
    """Answers what matters more than the split of time, if anything does: memory, a sudden end, or a slow rank."""
    if found := memory.memory_headline(run):
        next_step = page.next_step if run.records.out_of_memory else "To learn what would fit, try `gp.plan_memory`."
        page = dataclasses.replace(page, picture=found.split, tables=found.tables, next_step=next_step)
        return dataclasses.replace(page, answer=found.sentence, reasons=[found.reason], opens="Memory")
    if place := next((note.text for note in notes_of(run) if note.code == "last_place"), None):
        notes = [note for note in page.notes if note.text != place]
        return dataclasses.replace(page, answer=place, reasons=[page.answer], notes=notes, opens="Timeline")
    if straggler := headline.straggler_sentences(run):
        return dataclasses.replace(page, answer=straggler[0], reasons=[*straggler[1:], *page.reasons], opens="Ranks")
    return page


def _tabs(run: Run) -> list[Tab]:
    """Gives the tabs that have something to show."""
    records, flops_per_s, bytes_per_s = run.records, run.peak_flops_per_s, run.peak_bytes_per_s
    tabs: list[tuple[object, str, Callable[[], Sequence[Block]]]] = [
        (records.ranks, "Ranks", partial(code.rank_table, run)),
        (len(records.steps) > 1, "Steps", partial(steps.steps_tab, run)),
        (records.layers, "Layers", partial(layers.layers_tab, records.layers, layers_whole_s(run))),
        (records.call_paths, "Functions", partial(code.functions_tab, run)),
        (records.lines, "Lines", partial(code.lines_tab, run)),
        (records.compilations, "Compilations", partial(code.compilations_tab, run)),
        (records.ops, "Operators", partial(code.operators_tab, run)),
        (
            records.layers and flops_per_s and bytes_per_s,
            "Roofline",
            partial(layers.roofline_tab, records.layers, flops_per_s or 0.0, bytes_per_s or 0.0),
        ),
        (
            records.memory or (records.out_of_memory and records.out_of_memory.alive),
            "Memory",
            partial(memory.memory_tab, run),
        ),
        (records.timeline, "Timeline", partial(machine.timeline_tab, run)),
        (run.energy_status != "off", "Energy", partial(energy.energy_tab, run)),
        (True, "System", partial(machine.system_tab, run)),
    ]
    return [Tab(title, build) for has_content, title, build in tabs if has_content]


def _usual_next_step(run: Run, outside: list[Hotspot]) -> str:
    """Suggests what to try, for a run in which no rule found anything."""
    parts_s = seconds_by_part(run)
    if max(parts_s, key=parts_s.__getitem__) == "evaluation":
        return "Evaluate less often, or on fewer samples."
    if run.tokens:
        return "To learn which speed-ups pay on this machine, try `gp.optimize(model.generate, inputs)`."
    if sum(row.time_s for row in run.records.layers) > run.wall_s / 2:
        if run.backward_s:
            return "Try a change, such as mixed precision or another batch size, and `gp.compare` the two runs."
        return "To learn which speed-ups pay on this machine, try `gp.optimize(model, inputs)`."
    if (awaited := awaited_work(run)) and awaited.time_s >= 0.15 * run.wall_s:
        return f"The block waits for {quoted(awaited.name)}. Speed that up, or run it less often."
    if outside and code.hotspot_sentence(run, outside):
        # After a sentence about a worker, "that code" would seem to mean the worker's function.
        subject = quoted(outside[0].name) if code.worker_sentence(run) else "that code"
        return f"Speed {subject} up, or run it less often. The Functions tab shows what calls it, and what it calls."
    return ""


def _notes(run: Run) -> list[Note]:
    notes = [*notes_of(run), *energy.partial_note(run)]
    if run.status != "ok":
        endings = {"interrupted": "Interrupted", "running": "Saved before the block ended"}
        ending = "Out of memory" if run.records.out_of_memory else endings.get(run.status, f"Stopped by {run.error}")
        notes.insert(0, warning("unfinished", f"{ending}. These figures cover the run up to that point."))
    return notes


def _figures(run: Run) -> list[Figure]:
    """Gives the time, the rate of the work, the memory and the energy, and then the rest as details."""
    cores = f"{run.cpu_s / run.wall_s:.1f} cores busy" if run.wall_s >= 1e-3 else ""
    wall = metric_figure("wall_s", run.wall_s, shown("items_per_s", run.items_per_s) if run.items_per_s else "")
    work = [*layers.flops_figures(run), *steps.step_figures(run)]
    if run.server_cpu_s is not None:
        share = f"{quantity(run.server_energy_j, 'J')} of the energy" if run.server_energy_j else ""
        work.append(metric_figure("server_cpu_s", run.server_cpu_s, share, label="Server's CPU time"))
    work.append(metric_figure("cpu_s", run.cpu_s, cores))
    tensors, held = memory.tensor_figures(run), [*machine.gpu_figures(run), machine.memory_figure(run)]
    if run.children_peak_rss_bytes:
        detail = f"{quantity(run.children_cpu_s, 's')} of CPU"
        held.append(metric_figure("children_rss_bytes", run.children_peak_rss_bytes, detail, "sampled"))
    per_item = f"{quantity(run.energy_per_item_j, 'J')} per item" if run.energy_per_item_j else "whole device"
    used = energy.energy_figures(run, per_item, energy_per_token_j(run)[1])
    if run.records.peak or run.records.out_of_memory:
        return first_of_each([tensors[:1], tensors[1:] + held, [wall, *work], used])
    if run.tokens and run.records.generation:
        return first_of_each([[wall], work[:1], work[1:] + held + tensors, used])
    return first_of_each([[wall], work, held + tensors, used])
