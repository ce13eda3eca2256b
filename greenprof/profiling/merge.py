"""`merge()`: the runs of several processes as one."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from greenprof.errors import ArgumentError
from greenprof.results.history import remember
from greenprof.results.loading import load
from greenprof.results.run import RANK_COLUMNS, Run
from greenprof.results.schema import Row

_SUMMED = """cpu_s children_cpu_s items overhead_s rss_growth_bytes energy_estimate_j energy_estimate_low_j
energy_estimate_high_j"""


def merge(runs: Iterable[Any], *, name: str | None = None) -> Run:
    """One run from those of several ranks, or their saved files. A sensor that they share counts once per host."""
    given = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else []
    given = [load(run) if isinstance(run, str | os.PathLike) else run for run in given]
    if not given or not all(isinstance(run, Run) and not run._rows("ranks") for run in given):
        raise ArgumentError("merge takes a list of runs, one from each process, or the paths of saved ones.")
    numbers = [run.system.get("rank") for run in given]
    are_ranks = all(isinstance(number, int) for number in numbers) and len(set(numbers)) == len(given)
    ranks: dict[Any, Run] = dict(sorted(zip(numbers if are_ranks else range(len(given)), given, strict=True)))
    slowest = max(given, key=lambda run: run.wall_s)
    data = slowest.to_dict() | {"name": name or slowest.name, "spans": []}
    data["system"].pop("rank", None)
    for tag in _SUMMED.split():
        data[tag] = _total(getattr(run, tag) for run in given)
    for tag in ("peak_rss_bytes", "peak_rss_delta_bytes"):
        data[tag] = max((getattr(run, tag) for run in given if getattr(run, tag) is not None), default=None)
    if failed := next((run for run in given if run.status != "ok"), None):
        data |= {"status": failed.status, "error": failed.error}
    data |= _energy(given) | {"gpus": _gpus(given)}
    has_rate = data["items"] and not failed
    data["items_per_s"] = data["items"] / data["wall_s"] if has_rate else None
    data["energy_per_item_j"] = data["energy_j"] / data["items"] if has_rate and data["energy_j"] else None
    for table in ("layers", "ops"):
        data[table] = [
            row | {"rank": rank, "model": row["model"] and f"{row['model']} (rank {rank})"}
            for rank, run in ranks.items()
            for row in run._rows(table)
        ]
    for row in data["layers"]:  # each rank shared out the whole of a sensor that they have in common
        if row["attributed_energy_j"]:
            row["attributed_energy_j"] *= data["energy_j"] / _total(run.energy_j for run in given)
    data["ranks"] = [
        {tag: getattr(run, tag, None) for tag in RANK_COLUMNS} | {"rank": rank, "host": run.system.get("host")}
        for rank, run in ranks.items()
    ]
    data["notes"] = [f"Rank {rank}: {note}" for rank, run in ranks.items() for note in run.notes]
    expected = slowest.system.get("world_size")
    data["notes"] += [f"Only {len(given)} of {expected} ranks are here."] * (
        isinstance(expected, int) and expected > len(given)
    )
    merged = Run._from(data)
    remember(merged)
    return merged


def _total(values: Iterable[Any]) -> Any:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _device(run: Run, label: str) -> tuple[Any, str]:
    """Each rank may call its own card gpu0."""
    uuid = next((gpu["uuid"] for gpu in run._rows("gpus") if gpu["gpu"] == label), None)
    return run.system.get("host"), uuid or label


def _labels(runs: list[Run]) -> dict[tuple[Any, str], str]:
    has_hosts = len({run.system.get("host") for run in runs}) > 1
    labels: dict[tuple[Any, str], str] = {}
    for run in runs:
        for label in [*(row["domain"] for row in run._rows("energy")), *(row["gpu"] for row in run._rows("gpus"))]:
            host, identity = key = _device(run, label)
            shown = f"{host}: {label}" if has_hosts else label
            labels.setdefault(key, f"{shown} ({identity[:12]})" if shown in labels.values() else shown)
    return labels


def _energy(runs: list[Run]) -> dict[str, Any]:
    """Of windows that overlap, the fullest reading stands for all. Windows that do not overlap add up."""
    readings: dict[tuple[Any, str], list[tuple[float, list[Row]]]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.started_at or 0):
        start = run.started_at or 0
        for row in run._rows("energy"):
            windows = readings[_device(run, row["domain"])]
            end, rows = windows.pop() if windows and start < windows[-1][0] else (0, [])
            windows.append((max(end, start + run.wall_s), [*rows, row]))
    merged, labels = [], _labels(runs)
    for key, windows in readings.items():
        fullest = [max(rows, key=lambda row: row["energy_j"] or 0) for _, rows in windows]
        sums = {tag: _total(row.get(tag) for row in fullest) for tag in ("energy_j", "uncertainty_j", "above_idle_j")}
        merged.append(fullest[0] | sums | {"domain": labels[key]})
    total_j = _total(row["energy_j"] for row in merged if row["counted"])
    statuses = {run.energy_status for run in runs}
    status = statuses.pop() if len(statuses) == 1 else "unavailable" if total_j is None else "partial"
    counted = [row for row in merged if row["counted"]]
    has_idle = all(row["above_idle_j"] is not None for row in counted)
    idle = {tag: _total(row[tag] for row in counted) if has_idle else None for tag in ("idle_w", "above_idle_j")}
    return idle | {"energy": merged, "energy_j": total_j, "energy_status": status, "cpu_share": None}


def _gpus(runs: list[Run]) -> list[Row]:
    rows: dict[tuple[Any, str], Row] = {}
    labels = _labels(runs)
    for run in runs:
        for gpu in run._rows("gpus"):
            earlier = rows.get(key := _device(run, gpu["gpu"]), {})
            peaks = {
                tag: _total([gpu[tag], earlier.get(tag)]) for tag in ("peak_allocated_bytes", "peak_reserved_bytes")
            }
            rows[key] = gpu | peaks | {"gpu": labels[key]}
    return list(rows.values())
