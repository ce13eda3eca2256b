"""What the machine draws while this process does nothing."""

import time
from typing import Any

from greenprof.energy import meter as energy_meter
from greenprof.energy.domain_meter import shortest_window_s
from greenprof.profiling.monitor import Monitor

_IDLE_S = 1.0


def powers_w() -> dict[str, float]:
    """By domain. With no sensor to read, it does not wait."""
    if (period_s := energy_meter.slowest_period_s()) is None:
        return {}
    monitor = Monitor(energy=True, estimate=False, aligned=True)
    try:
        time.sleep(max(_IDLE_S, shortest_window_s(period_s)))
    finally:
        monitor.stop()
    return {row["domain"]: row["power_w"] for row in monitor.figures()["energy"] if row["status"] == "measured"}


def subtract(figures: dict[str, Any], idle_w: dict[str, float]) -> None:
    """Add energy above idle to a window's figures. It may come out below zero, and is left so."""
    for row in figures["energy"]:
        row["idle_w"] = idle_w.get(row["domain"])
        if row["idle_w"] is not None and row["status"] == "measured":
            row["above_idle_j"] = row["energy_j"] - row["idle_w"] * figures["wall_s"]
    counted = [row for row in figures["energy"] if row["counted"]]
    if counted and all("above_idle_j" in row for row in counted):
        figures |= {tag: sum(row[tag] for row in counted) for tag in ("idle_w", "above_idle_j")}
    else:
        figures["notes"].append("Energy above idle is unknown: it needs a whole reading, both at rest and at work.")
