"""The parts of a page about energy: by sensor, by layer, above idle, and as carbon."""

import functools
from typing import Any

from greenprof.results.frames import PlainRow as Row
from greenprof.results.metered import footprint_of, measured_energy_j
from greenprof.results.records.energy import energy_caveat
from greenprof.results.result import plain_rows
from greenprof.results.units import UNKNOWN, quantity
from greenprof.views import charts
from greenprof.views.page import Block, Chart, Explorer, Figure, Grid, Note, known_columns


def _estimate_range(result: Any) -> str:
    return f"{quantity(result.energy_estimate_low_j, 'J')} to {quantity(result.energy_estimate_high_j, 'J')}"


def figures(result: Any, detail: str) -> list[Figure]:
    found, per = [], " a call" * (result.kind == "benchmark")
    if (energy_j := measured_energy_j(result)) is not None:
        counted = [row for row in plain_rows(result, "energy") if row["counted"] and row["energy_j"]]
        doubt = sum(row["uncertainty_j"] or 0 for row in counted) / (sum(row["energy_j"] for row in counted) or 1)
        margin = f"± {quantity(doubt * energy_j, 'J')} · " if doubt > 0.02 else ""
        found.append(Figure("Energy", quantity(energy_j, "J"), result.energy_status, margin + detail))
    if result.above_idle_j is not None:
        idle = f"idle is {quantity(result.idle_w, 'W')}"
        found.append(Figure("Above idle", quantity(result.above_idle_j, "J"), result.energy_status, idle))
    if result.energy_estimate_j is not None:
        value = f"≈ {quantity(result.energy_estimate_j, 'J')}"
        found.append(Figure("CPU energy", value, "estimated", _estimate_range(result) + per))
    if result.grid and found:
        is_default = result.records.grid.is_world_average
        place = "world average" if is_default else result.grid["country"] or "given intensity"
        if result.carbon_g is not None:
            badge = "partial" if result.energy_status == "partial" else "attributed"
            found.append(Figure("CO2e", quantity(result.carbon_g, "g"), badge, place))
        elif not is_default:
            found.append(Figure("CO2e", f"≈ {quantity(result.carbon_estimate_g, 'g')}", "estimated", place))
    return found or [Figure("Energy", UNKNOWN, "off" if result.energy_status == "off" else "unknown")]


def notes(result: Any) -> list[Note]:
    if (status := result.energy_status) in ("measured", "off"):
        return []
    lead = "Energy is incomplete" if status == "partial" else "Energy was not measured"
    return [Note(f"{lead}. {energy_caveat(status, result.records.energy)}", is_warning=status == "partial")]


def blocks(result: Any, layers: list[Row]) -> list[Block]:
    if result.energy_status == "off":
        return [Note("Energy was switched off.")]
    return [*_by_layer(result, layers), *_by_sensor(result), *_footprint(result)]


def _by_layer(result: Any, layers: list[Row]) -> list[Block]:
    is_measured = getattr(result, "layers_energy_j", None) is not None
    tag = "energy_per_call_j" if is_measured else "attributed_energy_j"
    if not (ranked := sorted((row for row in layers if row[tag]), key=lambda row: -row[tag])):
        return []
    bars = [(row["name"], row[tag], row["type"]) for row in ranked[:8]]
    draw = functools.partial(charts.bars, bars, tag, list(dict.fromkeys(row["type"] for row in ranked)))
    if not is_measured:
        caption = "Attributed: the total, shared out by time. A benchmark with layer_energy=True measures it."
        return [Chart("Energy by layer", draw, caption)]
    whole_j, rest_j = result.energy_per_call_j, result.unexplained_energy_j
    parts = [("The layers' sum", result.layers_energy_j), ("Unexplained", rest_j), ("The whole model", whole_j)]
    rows = [{"part": part, "energy_j": value, "of_whole": f"{value / (whole_j or 1):.1%}"} for part, value in parts]
    footer = "Unexplained is work between layers, and what repeating a layer alone changes. It may be negative."
    columns = ["name", "type", "energy_per_call_j", "uncertainty_j", "power_w", "attributed_energy_j"]
    labels = {"name": "Layer", "energy_per_call_j": "Energy", "uncertainty_j": "±", "attributed_energy_j": "By time"}
    return [
        Chart("Energy by layer", draw, "Measured by repeating each layer, per call of the model."),
        Grid("Layers against the whole", ["part", "energy_j", "of_whole"], rows, footer=footer),
        Explorer(Grid("Measured layers", columns, ranked, labels, stacked={"name": "type"})),
    ]


def _by_sensor(result: Any) -> list[Block]:
    rows = plain_rows(result, "energy")
    found: list[Block] = []
    if len(known := [row for row in rows if row["energy_j"] is not None]) > 1:
        bars = [(r["domain"], r["energy_j"], "in the total" if r["counted"] else "shown apart") for r in known]
        found.append(Chart("Energy by domain", functools.partial(charts.bars, bars, "energy_j", ["in the total"])))
    columns = "domain sensor status energy_j uncertainty_j energy_per_call_j power_w idle_w counted method scope"
    labels = {"counted": "In total", "scope": "Covers", "uncertainty_j": "±", "energy_per_call_j": "Per call"}
    stacked = {"domain": "sensor", "energy_j": "uncertainty_j", "power_w": "idle_w", "status": "method"}
    share = f"This process had {quantity(result.cpu_share, 'share')} of the CPU's busy time."
    footer = share if result.cpu_share is not None else ""
    found.append(Grid("Sensors", known_columns(columns.split(), rows), rows, labels, footer, stacked))
    for row in rows:
        if row["reason"]:
            text = f"{row['domain']}: {row['reason']} {row['fix'] or ''}".strip()
            found.append(Note(text, is_warning=row["status"] != "measured"))
    if result.energy_estimate_j is not None:
        estimate = f"CPU energy ≈ {quantity(result.energy_estimate_j, 'J')} ({_estimate_range(result)})."
        found.append(Note(f"{estimate} {result.energy_estimate_method}"))
    return found


def _footprint(result: Any) -> list[Block]:
    if not result.grid or not (rows := list(map(vars, footprint_of(result, result.records.grid)))):
        return []
    columns = known_columns(["per", "source", "energy_j", "carbon_g", "cost"], rows)
    return [Grid("Carbon and cost", columns, rows, {"source": "Energy is"}), Note(result.records.grid.describe())]
