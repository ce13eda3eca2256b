"""The page of a `Run`."""

from greenprof.results.metrics import label_of
from greenprof.results.result import plain_rows
from greenprof.results.run import Run
from greenprof.results.units import quantity, shown
from greenprof.views import advice_blocks, depth_blocks, energy_blocks, layer_blocks, machine_blocks, timeline_blocks
from greenprof.views.page import Figure, Note, Page, Tab


def run_page(run: Run) -> Page:
    layers = layer_blocks.labelled(plain_rows(run, "layers"), run.wall_s)
    notes = [Note(text, is_warning=True) for text in run.notes]
    if run.status != "ok":
        ending = "Interrupted" if run.status == "interrupted" else f"Stopped by {run.error}"
        notes.insert(0, Note(f"{ending}. These figures cover the run up to that point.", is_warning=True))
    is_from_0_1 = all(row["time_source"] is None for row in layers)  # that version scaled a few calls up
    if is_from_0_1 and run.traced_share is not None and run.traced_share < 1:
        share = quantity(run.traced_share, "share")
        notes.append(
            Note(f"Layers' times and calls were scaled up from {share} of the calls. Profile again to count them all.")
        )
    outside_s = None if plain_rows(run, "ranks") else run.outside_s
    top = [layer_blocks.top_layers(layers, outside_s, run.wall_s)] if layers else []
    has_several_models = len({row["model"] for row in layers}) > 1
    lines, ops, deeper = plain_rows(run, "lines"), plain_rows(run, "ops"), []
    if lines:
        deeper.append(Tab("Lines", lambda: depth_blocks.line_blocks(lines)))
    if ops:
        deeper.append(Tab("Operators", lambda: depth_blocks.operator_blocks(ops, has_several_models)))
    return Page(
        title=run.name,
        subtitle=machine_blocks.subtitle(run.system, run.created),
        figures=_figures(run),
        notes=notes + advice_blocks.notes(run) + energy_blocks.notes(run),
        lead=[*depth_blocks.ranks(run), *depth_blocks.phases(run), *top],
        tabs=[
            Tab("Timeline", lambda: timeline_blocks.blocks(plain_rows(run, "timeline"))),
            Tab("Layers", lambda: layer_blocks.blocks(layers, run.outside_s)),
            *deeper,
            Tab("Energy", lambda: energy_blocks.blocks(run, layers)),
            Tab("System", lambda: machine_blocks.system_blocks(run)),
        ],
    )


def _figures(run: Run) -> list[Figure]:
    def figure(tag: str, detail: str = "") -> Figure:
        value = getattr(run, tag)
        return Figure(label_of(tag), shown(tag, value), "unknown" if value is None else "measured", detail)

    cores = f"{run.cpu_s / run.wall_s:.1f} cores busy" if run.wall_s >= 1e-3 else ""
    figures = [
        figure("wall_s", f"{shown('items_per_s', run.items_per_s)}" if run.items_per_s else ""),
        figure("cpu_s", cores),
        machine_blocks.memory_figure(run),
    ]
    if run.children_peak_rss_bytes:
        size = quantity(run.children_peak_rss_bytes, "B")
        figures.append(Figure("Child processes", size, "sampled", f"{quantity(run.children_cpu_s, 's')} of CPU"))
    figures += machine_blocks.gpu_figures(plain_rows(run, "gpus"))
    per_item = f"{quantity(run.energy_per_item_j, 'J')} per item" if run.energy_per_item_j else "whole device"
    return figures + energy_blocks.figures(run, per_item)
