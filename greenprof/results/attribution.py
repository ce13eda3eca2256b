"""A measured total, shared out among layers by time."""

from greenprof.results.schema import Row


def share_out(layers: list[Row], energy_j: float | None, wall_s: float | None) -> None:
    """Time in no layer keeps its share. Layers in parallel threads never get more than the whole."""
    if not energy_j:
        return
    times_s = [row["self_s"] + (row.get("backward_s") or 0.0) for row in layers]
    whole_s = max(wall_s or 0.0, sum(times_s)) or 1.0
    for row, time_s in zip(layers, times_s, strict=True):
        row["attributed_energy_j"] = energy_j * time_s / whole_s
