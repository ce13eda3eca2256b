"""The parts of a page about energy: by sensor, by layer, above idle, and as carbon."""

from typing import Any

from greenprof.results.metered import footprint_of, measured_energy_j
from greenprof.results.records.energy import energy_caveat, is_shared_by_time
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import plain_rows
from greenprof.results.units import UNKNOWN, quantity, rough
from greenprof.views.page import Block, Explorer, Figure, Paragraph, Table, known_columns


def estimate_range(result: Any) -> str:
    return f"{rough(result.energy_estimate_low_j, 'J')} to {rough(result.energy_estimate_high_j, 'J')}"


def figures(result: Any, detail: str, estimate_detail: str = "") -> list[Figure]:
    found, per = [], " a call" * (result.kind == "benchmark")
    is_attributed = result.energy_status == "measured" and is_shared_by_time(result.records.energy)
    source = "attributed" if is_attributed else result.energy_status
    if (energy_j := measured_energy_j(result)) is not None:
        counted = [row for row in plain_rows(result, "energy") if row["counted"] and row["energy_j"]]
        doubt = sum(row["uncertainty_j"] or 0 for row in counted) / (sum(row["energy_j"] for row in counted) or 1)
        margin = f"± {quantity(doubt * energy_j, 'J')} · " if doubt > 0.02 else ""
        found.append(Figure("Energy", quantity(energy_j, "J"), source, margin + detail))
    if result.above_idle_j is not None:
        idle = f"idle is {quantity(result.idle_w, 'W')}"
        found.append(Figure("Above idle", quantity(result.above_idle_j, "J"), source, idle))
    if result.energy_estimate_j is not None:
        value = f"≈ {rough(result.energy_estimate_j, 'J')}"
        found.append(Figure("CPU energy", value, "estimated", estimate_range(result) + per + estimate_detail))
    if result.grid and found:
        is_default = result.records.grid.is_world_average
        place = result.records.grid.place
        if result.carbon_g is not None:
            badge = "partial" if result.energy_status == "partial" else "attributed"
            found.append(Figure("CO2e", quantity(result.carbon_g, "g"), badge, place))
        elif not is_default:
            found.append(Figure("CO2e", f"≈ {rough(result.carbon_estimate_g, 'g')}", "estimated", place))
    if result.energy_status == "off":
        return found or [Figure("Energy", UNKNOWN, "off")]
    return found or [Figure("Energy", UNKNOWN, "unknown", "The Energy tab says why.")]


def warnings(result: Any) -> list[Note]:
    """How to mend a sensor is left to the Energy tab."""
    if result.energy_status != "partial":
        return []
    caveat = energy_caveat("partial", result.records.energy, with_fix=False)
    return [warning("energy_partial", f"Energy is incomplete. {caveat}")]


def why_unmeasured(result: Any) -> str:
    if result.energy_status != "unavailable":
        return ""
    caveat = energy_caveat("unavailable", result.records.energy, with_fix=False)
    has_fix = any(row.fix for row in result.records.energy)
    return f"Energy was not measured. {caveat}" + " The result's `energy` table says how to get a sensor." * has_fix


def blocks(result: Any, layers: list[Row]) -> list[Block]:
    if result.energy_status == "off":
        return [Paragraph("Energy was switched off.")]
    return [*_by_layer(result, layers), *_by_sensor(result), *_footprint(result)]


def _by_layer(result: Any, layers: list[Row]) -> list[Block]:
    is_measured = getattr(result, "layers_energy_j", None) is not None
    tag = "energy_per_call_j" if is_measured else "attributed_energy_j"
    if not (ranked := sorted((row for row in layers if row[tag]), key=lambda row: -row[tag])):
        return []
    layers_j = sum(row[tag] for row in ranked)
    ranked = [row | {"share": row[tag] / layers_j} for row in ranked]
    labels = {"name": "Layer", "energy_per_call_j": "Energy", "share": "Share of the layers'", "uncertainty_j": "±"}
    if not is_measured:
        footer = "Attributed: the total, shared out by time. A benchmark with layer_energy=True measures it."
        return [Table("Energy by layer", ["name", "type", tag, "share"], ranked[:8], labels, footer)]
    whole_j, rest_j = result.energy_per_call_j, result.unexplained_energy_j
    parts = [("The layers' sum", result.layers_energy_j), ("Unexplained", rest_j), ("The whole model", whole_j)]
    rows = [{"part": part, "energy_j": value, "of_whole": f"{value / (whole_j or 1):.1%}"} for part, value in parts]
    footer = "Unexplained is work between layers, and what repeating a layer alone changes. It may be negative."
    columns = ["name", "type", "energy_per_call_j", "uncertainty_j", "share", "power_w", "attributed_energy_j"]
    method = "Measured by repeating each layer, per call of the model."
    return [
        Explorer(Table("Energy by layer", columns, ranked, labels, method), order=tag),
        Table("Layers against the whole", ["part", "energy_j", "of_whole"], rows, footer=footer),
    ]


def _by_sensor(result: Any) -> list[Block]:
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
    if result.kind == "run" and (note := result.records.process_energy_note):
        part = "unknown" if result.process_energy_j is None else quantity(result.process_energy_j, "J")
        found.append(Paragraph(f"This process's part of the energy is {part}. {note}"))
    for row in rows:
        if row["reason"]:
            text = f"{row['domain']}: {row['reason']} {row['fix'] or ''}".strip()
            found.append(Paragraph(text, is_warning=row["status"] != "measured"))
    if result.energy_estimate_j is not None:
        estimate = f"CPU energy ≈ {rough(result.energy_estimate_j, 'J')} ({estimate_range(result)})."
        found.append(Paragraph(f"{estimate} {result.energy_estimate_method}"))
    return found


def _footprint(result: Any) -> list[Block]:
    if not result.grid or not (rows := list(map(vars, footprint_of(result, result.records.grid)))):
        return []
    columns = known_columns(["per", "source", "energy_j", "carbon_g", "cost"], rows)
    return [Table("Carbon and cost", columns, rows, {"source": "Energy is"}), Paragraph(result.records.grid.describe())]
