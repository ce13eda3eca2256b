"""Lays out the parts of a page about energy: by sensor, by layer, above idle, and as carbon."""

from greenprof.results.benchmark import Benchmark
from greenprof.results.metered import Metered, footprint_of, measured_energy_j
from greenprof.results.records.energy import energy_caveat, is_shared_by_time, relative_uncertainty
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import plain_rows
from greenprof.results.run import Run
from greenprof.results.total import Total
from greenprof.results.units import UNKNOWN, quantity, rough
from greenprof.views.page import Block, Explorer, Figure, Paragraph, Table, known_columns, metric_figure
from greenprof.views.sections.layers import layer_rows


def energy_figures(result: Run | Benchmark, detail: str, estimate_per_token_j: float | None) -> list[Figure]:
    """Gives the measured energy, the CPU estimate and the carbon. The energy per token replaces `detail`."""
    found = []
    is_attributed = result.energy_status == "measured" and is_shared_by_time(result.records.energy)
    source = "attributed" if is_attributed else result.energy_status
    if (energy_j := measured_energy_j(result)) is not None:
        error = relative_uncertainty(result.records.energy)
        margin = f"± {quantity(error * energy_j, 'J')} · " if error > 0.02 else ""
        per_token = result.energy_per_token_j and f"{quantity(result.energy_per_token_j, 'J')} per token"
        found.append(metric_figure("energy_j", energy_j, margin + (per_token or detail), source))
    if result.above_idle_j is not None:
        idle = f"idle is {quantity(result.idle_w, 'W')}"
        found.append(metric_figure("above_idle_j", result.above_idle_j, idle, source, "Above idle"))
    if result.energy_estimate_j is not None:
        per = " a call" if isinstance(result, Benchmark) else ""
        per += f" · ≈ {rough(estimate_per_token_j, 'J')} per token" if estimate_per_token_j else ""
        found.append(estimate_figure(result, per))
    if (grid := result.records.grid) and found:
        if result.carbon_g is not None:
            found.append(carbon_figure(result, grid.place))
        elif not grid.is_world_average:
            found.append(metric_figure("carbon_g", result.carbon_estimate_g, grid.place, "estimated"))
    if result.energy_status == "off":
        return found or [Figure("Energy", UNKNOWN, "off")]
    return found or [metric_figure("energy_j", None, "not measured")]


def estimate_figure(result: Metered | Total, more: str = "") -> Figure:
    """Gives the CPU energy estimate, with its range and then `more` as its detail."""
    detail = _estimate_range(result) + more
    return metric_figure("energy_estimate_j", result.energy_estimate_j, detail, "estimated", "CPU energy")


def carbon_figure(result: Metered | Total, place: str) -> Figure:
    """Gives the carbon that follows from the measured energy."""
    badge = "partial" if result.energy_status == "partial" else "attributed"
    return metric_figure("carbon_g", result.carbon_g, place, badge)


def _estimate_range(result: Metered | Total) -> str:
    return f"{rough(result.energy_estimate_low_j, 'J')} to {rough(result.energy_estimate_high_j, 'J')}"


def partial_note(result: Run | Benchmark) -> list[Note]:
    """Warns that the energy is incomplete, if it is. How to mend a sensor is left to the Energy tab."""
    if result.energy_status != "partial":
        return []
    caveat = energy_caveat("partial", result.records.energy, with_fix=False)
    return [warning("energy_partial", f"Energy is incomplete. {caveat}")]


def why_unmeasured(result: Run | Benchmark) -> str:
    """Says why no energy was measured, for a terminal or a kernel's first panel."""
    if result.energy_status != "unavailable":
        return ""
    caveat = energy_caveat("unavailable", result.records.energy, with_fix=False)
    has_fix = any(row.fix for row in result.records.energy)
    return f"Energy was not measured. {caveat}" + " The result's `energy` table says how to get a sensor." * has_fix


def energy_tab(result: Run | Benchmark) -> list[Block]:
    return [*_by_layer(result), *_by_sensor(result), *_footprint(result)]


def _by_layer(result: Run | Benchmark) -> list[Block]:
    layers, is_measured = layer_rows(result.records.layers), getattr(result, "layers_energy_j", None) is not None
    tag = "energy_per_call_j" if is_measured else "attributed_energy_j"
    if not (ranked := sorted((row for row in layers if row[tag]), key=lambda row: -row[tag])):
        return []
    layers_j = sum(row[tag] for row in ranked)
    ranked = [row | {"share": row[tag] / layers_j} for row in ranked]
    labels = {"name": "Layer", "energy_per_call_j": "Energy", "share": "Share of the layers'", "uncertainty_j": "±"}
    if not is_measured or not isinstance(result, Benchmark):
        footer = "Attributed: the total, shared out by time. A benchmark with layer_energy=True measures it."
        return [Table("Energy by layer", ["name", "type", tag, "share"], ranked[:8], labels, footer)]
    whole_j, rest_j = result.energy_per_call_j, result.unexplained_energy_j
    parts = [("The layers' sum", result.layers_energy_j), ("Unexplained", rest_j), ("The whole model", whole_j)]
    rows = [{"part": part, "energy_j": j, "of_whole": f"{(j or 0) / (whole_j or 1):.1%}"} for part, j in parts]
    footer = "Unexplained is work between layers, and what repeating a layer alone changes. It may be negative."
    columns = ["name", "type", "energy_per_call_j", "uncertainty_j", "share", "power_w", "attributed_energy_j"]
    method = "Measured by repeating each layer, per call of the model."
    return [
        Explorer(Table("Energy by layer", columns, ranked, labels, method), order=tag),
        Table("Layers against the whole", ["part", "energy_j", "of_whole"], rows, footer=footer),
    ]


def _by_sensor(result: Run | Benchmark) -> list[Block]:
    rows = plain_rows(result, "energy")
    total_j = sum(row["energy_j"] or 0.0 for row in rows if row["counted"])
    if sum(bool(row["counted"] and row["energy_j"]) for row in rows) > 1:
        rows = [
            row | {"share": row["energy_j"] / total_j} if row["counted"] and row["energy_j"] else row for row in rows
        ]
    columns = "domain sensor status energy_j uncertainty_j share energy_per_call_j power_w idle_w counted method scope"
    labels = {"counted": "In total", "scope": "Covers", "uncertainty_j": "±", "energy_per_call_j": "Per call"}
    share = f"This process had {quantity(result.cpu_share, 'share')} of the CPU's busy time."
    footer = share if result.cpu_share is not None else ""
    found: list[Block] = [Table("Sensors", known_columns(columns.split(), rows), rows, labels, footer)]
    if isinstance(result, Run) and (note := result.records.process_energy_note):
        part = "unknown" if result.process_energy_j is None else quantity(result.process_energy_j, "J")
        found.append(Paragraph(f"This process's part of the energy is {part}. {note}"))
    for row in rows:
        if row["reason"]:
            text = f"{row['domain']}: {row['reason']} {row['fix'] or ''}".strip()
            found.append(Paragraph(text, is_warning=row["status"] != "measured"))
    if result.energy_estimate_j is not None:
        estimate = f"CPU energy ≈ {rough(result.energy_estimate_j, 'J')} ({_estimate_range(result)})."
        found.append(Paragraph(f"{estimate} {result.energy_estimate_method}"))
    return found


def _footprint(result: Run | Benchmark) -> list[Block]:
    if not (grid := result.records.grid) or not (rows := list(map(vars, footprint_of(result, grid)))):
        return []
    columns = known_columns(["per", "source", "energy_j", "carbon_g", "cost"], rows)
    return [Table("Carbon and cost", columns, rows, {"source": "Energy is"}), Paragraph(grid.describe())]
