"""Finds out from each kind of result what work was done to make it."""

import dataclasses
import datetime
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from greenprof.results.benchmark import Benchmark
from greenprof.results.comparison import Comparison
from greenprof.results.metered import estimate_of
from greenprof.results.records import Facts
from greenprof.results.records.energy import NOTHING, EnergyStatus, EnergyUse, Range
from greenprof.results.records.spending import Spending
from greenprof.results.result import Result
from greenprof.results.run import Run
from greenprof.results.suite import Suite
from greenprof.results.sweep import UNCOUNTED, Sweep, Trial
from greenprof.totals.summing import folded


def spendings_of(result: Result) -> list[Spending]:
    """Gives the work that made a result. There is none for an analysis, or an import without a number of calls."""
    if result.records.spent:
        return [*result.records.spent, *_of_uncounted_trials(result)]
    if isinstance(result, Run):
        return [_of_run(result)]
    if isinstance(result, Comparison):
        return [one for member in result.records.results.values() for one in spendings_of(member)]
    # These hold no record of their whole job, so only their timed calls are known.
    if isinstance(result, Benchmark):
        return of_benchmarks_calls(result, _middle_of_second(result.created))
    if isinstance(result, Sweep):
        return of_trials(result.name, result.records.trials)
    if isinstance(result, Suite) and result.baseline is None:
        rows = [_timed_calls(result.name, "suite", vars(row), row.energy_status) for row in result.records.table]
        return _as_one(rows, **_machine(result.system, {}))
    return []


def of_window(
    name: str, kind: str, system: Facts, use: EnergyUse, uuids: Mapping[str, str | None], **figures: Any
) -> Spending:
    """Gives the work of a measured window. `figures` are further fields, `wall_s` among them.

    A GPU is known by its UUID, since each process may call its own card gpu0.
    """
    wall_s, estimate = figures["wall_s"], use.estimate
    counted = [row for row in use.domains if row.counted and row.energy_j is not None]
    devices_j = Counter[str]()
    for row in counted:
        devices_j.update({uuids.get(row.domain) or row.domain: row.energy_j})
    return Spending(
        name=name,
        kind=kind,
        span_s=wall_s,
        energy_status=use.status,
        devices_j=dict(devices_j),
        sensors=sorted({row.sensor for row in counted}),
        estimate_idle_j=estimate.idle_w.times(wall_s) if estimate else None,
        estimate_busy_j=estimate.busy_j(wall_s) if estimate else None,
        estimate_method=estimate.method if estimate else None,
        grid=use.grid,
        **_machine(system, uuids),
        **figures,
    )


def of_benchmarks_calls(result: Benchmark, moment: float | None) -> list[Spending]:
    """Gives the work of a benchmark's timed calls alone. `moment` is a time at which it was being made."""
    calls = _timed_calls(result.name, "benchmark", vars(result), result.energy_status)
    counted = [row for row in result.records.energy if row.counted]
    if calls is None:
        return []
    uuids = {gpu.gpu: gpu.uuid for gpu in result.records.gpus}
    whole_j = sum(row.energy_j or 0.0 for row in counted)
    shares = {uuids.get(row.domain) or row.domain: (row.energy_j or 0.0) / whole_j for row in counted if whole_j}
    return [
        dataclasses.replace(
            calls,
            process_ids=_process_ids(result.system),
            started_at=moment,
            devices_j={device: share * (calls.energy_j or 0.0) for device, share in shares.items()} or calls.devices_j,
            sensors=sorted({row.sensor for row in counted}),
            estimate_method=result.energy_estimate_method,
            grid=result.records.grid,
            **_machine(result.system, uuids),
        )
    ]


def of_trials(name: str, trials: Sequence[Trial]) -> list[Spending]:
    """Gives the work of a sweep's timed calls, as one entry for each machine."""
    spendings = []
    for machine, hardware in dict.fromkeys((trial.machine, trial.hardware) for trial in trials):
        own = [trial for trial in trials if (trial.machine, trial.hardware) == (machine, hardware)]
        rows = [_timed_calls(name, "sweep", trial.metrics, trial.energy_status) for trial in own]
        spendings += _as_one(rows, host=machine, hardware=hardware)
    return spendings


def _of_uncounted_trials(result: Result) -> list[Spending]:
    """Gives the work of the trials that a killed sweep finished after it last recorded what it had used."""
    if not isinstance(result, Sweep) or not isinstance(positions := result.progress.get(UNCOUNTED), list):
        return []
    return of_trials(result.name, [trial for trial in result.records.trials if trial.position in positions])


def _machine(system: Facts, uuids: Mapping[str, str | None]) -> dict[str, Any]:
    names = str(system["gpus"]).split(", ") if system.get("gpus") else []
    cpu, threads = system.get("cpu"), system.get("usable_cores")
    return {
        "host": None if system.get("host") is None else str(system["host"]),
        "host_key": None if system.get("host_key") is None else str(system["host_key"]),
        "cores": None if system.get("cpu_affinity") is None else str(system["cpu_affinity"]),
        "hardware": cpu and (f"{cpu} ({threads} hardware thread{'s' * (threads != 1)})" if threads else str(cpu)),
        "gpus": {uuids.get(f"gpu{number}") or f"gpu{number}": name for number, name in enumerate(names)},
    }


def _of_run(run: Run) -> Spending:
    records = run.records
    use = EnergyUse(status=run.energy_status, domains=records.energy, estimate=estimate_of(run), grid=records.grid)
    spending = of_window(
        run.name,
        "run",
        run.system,
        use,
        {gpu.gpu: gpu.uuid for gpu in records.gpus},
        process_ids=_process_ids(run.system, records.parent_ids),
        started_at=run.started_at,
        wall_s=run.wall_s,
        cpu_s=run.cpu_s,
        ranks_cpu_s=[rank.cpu_s for rank in records.ranks],
        is_lower_bound=run.status == "running",
    )
    if run.energy_j is not None and not spending.devices_j:  # an imported run has no table of sensors
        return dataclasses.replace(spending, devices_j={"all": run.energy_j})
    return spending


def _timed_calls(name: str, kind: str, figures: Mapping[str, Any], status: str | None) -> Spending | None:
    """Multiplies the figures of one call by the number of calls. That leaves out warm-up, so it is a lower bound."""
    calls, call_s = figures.get("calls"), figures.get("mean_s") or figures.get("median_s")
    if not calls or not call_s:
        return None
    cpu_s, energy_j, estimate_j = (figures.get(t) for t in ("cpu_per_call_s", "energy_per_call_j", "energy_estimate_j"))
    low_j, high_j = (figures.get(f"energy_estimate_{end}_j") or estimate_j or 0.0 for end in ("low", "high"))
    measured: EnergyStatus = "measured" if status == "measured" else "partial"
    return Spending(
        name=name,
        kind=kind,
        wall_s=float(calls * call_s),
        cpu_s=None if cpu_s is None else float(calls * cpu_s),
        energy_status=measured if energy_j else "off" if status == "off" else "unavailable",
        devices_j={"all": float(calls * energy_j)} if energy_j else {},
        estimate_idle_j=NOTHING if estimate_j else None,
        estimate_busy_j=Range(value=estimate_j, low=low_j, high=high_j).times(calls) if estimate_j else None,
        is_lower_bound=True,
    )


def _as_one(rows: Iterable[Spending | None], **machine: Any) -> list[Spending]:
    # Each gets a process of its own, so that two with equal figures are not taken for copies.
    known = [dataclasses.replace(row, process_ids=[number]) for number, row in enumerate(rows) if row]
    if not known:
        return []
    return [dataclasses.replace(folded(known), count=1, process_ids=(), **machine)]


def _process_ids(system: Facts, parent_ids: Sequence[int] = ()) -> list[int]:
    """Gives the ids of a process and of those above it. Where its own is not known, its rank serves."""
    own = system.get("process_id", system.get("rank"))
    return [own, *parent_ids] if isinstance(own, int) else []


def _middle_of_second(created: str) -> float | None:
    try:
        return datetime.datetime.fromisoformat(created).timestamp() + 0.5
    except ValueError:
        return None
