"""Merges the runs of several processes into one, in which a device that they share counts once."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from greenprof._util.arguments import check_name
from greenprof._util.files import PathLike, as_path
from greenprof.errors import ArgumentError
from greenprof.results.history import remember
from greenprof.results.loading import load_saved
from greenprof.results.metrics import METRICS
from greenprof.results.publishing import on_named_hosts
from greenprof.results.records.energy import (
    OVERLAP_CAVEAT,
    SHARED_BY_TIME,
    CpuEstimate,
    EnergyRow,
    EnergyUse,
    is_shared_by_time,
)
from greenprof.results.records.layers import (
    Exactness,
    FunctionTables,
    LayerRow,
    OperatorRow,
    joined_tables,
    with_attributed_energy,
)
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.records.spending import Spending
from greenprof.results.records.usage import GpuRow
from greenprof.results.result import add_notes, notes_of
from greenprof.results.run import RankRow, Run, critical_rank
from greenprof.totals.spending import spendings_of
from greenprof.totals.summing import contributions_of, is_split, known_sum, status_of, sum_of_ranges

# What a block takes over from the ranks that it started.
_FIGURES_OF_RANKS = """forward_s backward_s optimizer_s data_s compile_s step_s round_s flops traced_share first_token_s
inter_token_s prefill_s decode_s tokens tokens_per_s kv_cache_bytes""".split()  # noqa: SIM905
_RECORDS_OF_RANKS = """ranks steps_per_epoch waits_s recompile_limit recurring_overhead_s symptoms generation memory
out_of_memory flops_exactness""".split()  # noqa: SIM905

Device = tuple[str | None, str]  # its machine, and its UUID or else its label


def merge(runs: Iterable[Run | PathLike], *, name: str | None = None) -> Run:
    """Joins the runs of several ranks, such as those that you saved under torchrun, into one `Run`.

    Times are those of the rank that sets the pace, memory is the largest, CPU time is summed, and each sensor counts
    once.

    runs: the ranks' runs, or the paths of saved ones.
    name: the result's name.

    >>> merged = gp.merge(sorted(pathlib.Path().glob("rank-*.json")))  # doctest: +SKIP
    """
    check_name(name)
    merged = _merged(_by_rank(runs), name)
    remember(merged)
    return merged


def with_ranks(parent: Run, children: Sequence[Run]) -> Run:
    """Adds the runs of a block's child processes to its own, which already has their CPU time and their energy.

    If the block itself made no steps, the account of its time becomes that of the rank which set the pace.
    """
    ranks = _by_rank([dataclasses.replace(run, records=dataclasses.replace(run.records, ranks=())) for run in children])
    merged, notes = _merged(ranks, None), []
    for rank, run in ranks.items():
        if run.status != "ok":
            ending = f"stopped with {run.error}" if run.error else "was killed, so its figures end at its last report"
            notes.append(warning("rank_failed", f"Rank {rank} {ending}."))
    tables = joined_tables(FunctionTables(run.records.functions, run.records.call_paths) for run in (parent, merged))
    records = dataclasses.replace(parent.records, functions=tables.functions, call_paths=tables.paths)
    if parent.records.steps and parent.forward_s and parent.forward_s > (merged.forward_s or 0.0) / 2:
        run = dataclasses.replace(parent, records=records)
        add_notes(run, notes)
        return run
    late_s = max(0.0, (merged.started_at or 0.0) - (parent.started_at or 0.0))
    shifted: dict[str, Any] = {
        table: [dataclasses.replace(row, start_s=row.start_s + late_s) for row in getattr(merged.records, table)]
        for table in ("steps", "pauses", "compilations")
    }
    layers = with_attributed_energy(merged.records.layers, parent.energy_j, parent.wall_s)
    taken = {table: getattr(merged.records, table) for table in _RECORDS_OF_RANKS}
    records = dataclasses.replace(records, layers=layers, spans=(), **shifted, **taken)
    figures = {tag: getattr(merged, tag) for tag in _FIGURES_OF_RANKS}
    before_and_after_s = max(0.0, parent.wall_s - ranks[critical_rank(merged.records.ranks).rank].wall_s)
    figures |= {
        tag: None if (time_s := getattr(merged, tag)) is None else time_s + before_and_after_s
        for tag in ("other_s", "outside_s")
    }
    run = dataclasses.replace(parent, records=records, **figures)
    add_notes(run, [*notes, *(note for note in notes_of(merged) if note.code not in ("last_place", "cpu_starved"))])
    return run


def _merged(ranks: Mapping[int, Run], name: str | None) -> Run:
    given, rank_rows = list(ranks.values()), [_rank_row(rank, run) for rank, run in ranks.items()]
    slowest = ranks[critical_rank(rank_rows).rank]
    wall_s = max(run.wall_s for run in given)
    tables = joined_tables(
        FunctionTables(run.records.functions, run.records.call_paths).of_worker(f"rank {rank}")
        for rank, run in ranks.items()
    )
    fullest = max(given, key=lambda run: run.peak_tensor_bytes or 0)
    failed = next((run for run in given if run.status != "ok"), None)
    energy = _merged_energy(given)
    estimate, attributed_j = energy.estimate, [run.process_energy_j for run in given]
    items = known_sum(run.items for run in given)
    handled = None if failed else items
    tokens = known_sum(run.tokens for run in given)
    generating_s = max((run.records.generation.wall_s for run in given if run.records.generation), default=None)
    records = dataclasses.replace(
        slowest.records,
        layers=_layers(ranks, energy.energy_j),
        ops=_operators(ranks),
        spans=(),
        memory=fullest.records.memory,
        peak=fullest.records.peak,
        out_of_memory=next(filter(None, (run.records.out_of_memory for run in given)), None),
        ranks=rank_rows,
        functions=tables.functions,
        call_paths=tables.paths,
        energy=energy.domains,
        spent=[spending for run in given for spending in spendings_of(run)],
        estimate_idle_w=estimate.idle_w if estimate else None,
        process_energy_note=min(given, key=lambda run: run.process_energy_j is not None).records.process_energy_note,
        gpus=_merged_gpus(given),
        flops_exactness=_weakest(run.records.flops_exactness for run in given),
        note_details=_notes(ranks, slowest.system.get("world_size"), energy),
    )
    return dataclasses.replace(
        slowest,
        wall_s=wall_s,
        other_s=None if slowest.other_s is None else slowest.other_s + wall_s - slowest.wall_s,
        name=name or slowest.name,
        notes=[],
        system={fact: value for fact, value in slowest.system.items() if fact != "rank"},
        status=failed.status if failed else "ok",
        error=failed.error if failed else None,
        cpu_s=sum(run.cpu_s for run in given),
        children_cpu_s=known_sum(run.children_cpu_s for run in given),
        cpu_share=None,
        overhead_s=sum(run.overhead_s for run in given),
        flops=known_sum(run.flops for run in given),
        tokens=tokens,
        tokens_per_s=tokens / generating_s if tokens and generating_s else None,
        energy_per_token_j=None,  # each rank's holds the whole of a sensor that they share
        items=items,
        items_per_s=handled / wall_s if handled else None,
        peak_rss_bytes=_largest(run.peak_rss_bytes for run in given),
        peak_tensor_bytes=fullest.peak_tensor_bytes,
        peak_rss_delta_bytes=_largest(run.peak_rss_delta_bytes for run in given),
        rss_growth_bytes=known_sum(run.rss_growth_bytes for run in given),
        energy_j=energy.energy_j,
        energy_status=energy.status,
        energy_per_item_j=energy.energy_j / handled if handled and energy.energy_j else None,
        idle_w=energy.idle_w,
        above_idle_j=energy.above_idle_j,
        process_energy_j=None if None in attributed_j else known_sum(attributed_j),
        energy_estimate_j=estimate.energy_j.value if estimate else None,
        energy_estimate_low_j=estimate.energy_j.low if estimate else None,
        energy_estimate_high_j=estimate.energy_j.high if estimate else None,
        energy_estimate_method=estimate.method if estimate else None,
        records=records,
    )


def _by_rank(runs: object) -> dict[int, Run]:
    """Gives the runs by their ranks. If they do not each have their own, they are numbered in the order given."""
    given = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else []
    given = [load_saved(as_path(run)) if isinstance(run, str | os.PathLike) else run for run in given]
    if not given or not all(isinstance(run, Run) and not run.records.ranks for run in given):
        raise ArgumentError("merge takes a list of runs, one from each process, or the paths of saved ones.")
    given = on_named_hosts(given)
    numbers = [run.system.get("rank") for run in given]
    are_ranks = all(isinstance(number, int) for number in numbers) and len(set(numbers)) == len(given)
    return dict(sorted(zip(numbers if are_ranks else range(len(given)), given, strict=True)))


def _largest(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _weakest(marks: Iterable[Exactness | None]) -> Exactness | None:
    """Gives the exactness of a sum of FLOPs. A rank that counted none makes it a lower bound."""
    given = set(marks)
    if len(given) == 1:
        return given.pop()
    return "estimated" if "estimated" in given else "lower bound"


def _layers(ranks: Mapping[int, Run], energy_j: float | None) -> list[LayerRow]:
    """Gives every rank's layers, with their attributed energy scaled to the merged total."""
    # Each rank shared out the whole of a sensor that they have in common.
    scale = (energy_j or 0.0) / (known_sum(run.energy_j for run in ranks.values()) or 1.0)
    return [
        dataclasses.replace(
            row,
            rank=rank,
            model=f"{row.model} (rank {rank})",
            attributed_energy_j=row.attributed_energy_j and row.attributed_energy_j * scale,
        )
        for rank, run in ranks.items()
        for row in run.records.layers
    ]


def _operators(ranks: Mapping[int, Run]) -> list[OperatorRow]:
    return [
        dataclasses.replace(row, model=row.model and f"{row.model} (rank {rank})")
        for rank, run in ranks.items()
        for row in run.records.ops
    ]


def _rank_row(rank: int, run: Run) -> RankRow:
    host = run.system.get("host")
    figures = {tag: getattr(run, tag) for tag in Run.ranks.fields if tag in METRICS and tag != "wait_s"}
    if waits_s := run.records.waits_s:
        phases = {f"{phase}_s": wait_s for phase, wait_s in waits_s.items() if figures.get(f"{phase}_s")}
        figures |= {tag: max(0.0, figures[tag] - wait_s) for tag, wait_s in phases.items()}
        figures["wait_s"] = sum(waits_s.values())
    return RankRow(rank=rank, host=None if host is None else str(host), **figures)


def _notes(ranks: Mapping[int, Run], world_size: object, energy: EnergyUse) -> list[Note]:
    notes = [note.about(f"Rank {rank}") for rank, run in ranks.items() for note in notes_of(run)]
    if isinstance(world_size, int) and world_size > len(ranks):
        notes.append(warning("ranks_missing", f"Only {len(ranks)} of the {world_size} ranks were merged."))
    if is_shared_by_time(energy.domains):
        notes.append(info("merge_split", OVERLAP_CAVEAT))
    return notes


class _DeviceReading(NamedTuple):
    """Holds one run's reading of a device."""

    row: EnergyRow
    share: float  # of it that no longer run already holds
    wall_s: float


def _merged_energy(runs: Sequence[Run]) -> EnergyUse:
    """Adds up the runs' energy with the sum that `total` uses, and does the same for each row of their sensors."""
    spendings = [_spending(run) for run in runs]
    added = [part.added for part in contributions_of(spendings)]
    domains = _domains(runs, spendings)
    counted = [row for row in domains if row.counted]
    has_idle = all(row.above_idle_j is not None for row in counted)
    return EnergyUse(
        status=status_of(added),
        domains=domains,
        estimate=_estimate(added, max(run.wall_s for run in runs)),
        energy_j=known_sum(one.energy_j for one in added),
        idle_w=known_sum(row.idle_w for row in counted) if has_idle else None,
        above_idle_j=known_sum(row.above_idle_j for row in counted) if has_idle else None,
    )


def _merged_gpus(runs: Sequence[Run]) -> list[GpuRow]:
    """Gives a row for each GPU. torch's peaks add up over the ranks that share it."""
    rows: dict[Device, GpuRow] = {}
    labels = _labels(runs)
    for run in runs:
        for gpu in run.records.gpus:
            device = _device(run, gpu.gpu)
            sharers = [gpu, rows[device]] if device in rows else [gpu]
            rows[device] = dataclasses.replace(
                gpu,
                gpu=labels[device],
                peak_allocated_bytes=known_sum(one.peak_allocated_bytes for one in sharers),
                peak_reserved_bytes=known_sum(one.peak_reserved_bytes for one in sharers),
                is_peak_sampled=any(one.is_peak_sampled for one in sharers) or gpu.is_peak_sampled,
            )
    return list(rows.values())


def _spending(run: Run) -> Spending:
    """Gives what a run used. Ranks that were saved without their start are taken to have started together."""
    spending = spendings_of(run)[0]
    return dataclasses.replace(spending, started_at=spending.started_at or 0.0)


def _estimate(added: Sequence[Spending], wall_s: float) -> CpuEstimate | None:
    idle_j = sum_of_ranges(one.estimate_idle_j for one in added)
    energy_j = sum_of_ranges(one.estimate_j for one in added)
    if idle_j is None or energy_j is None:
        return None
    method = next(filter(None, (one.estimate_method for one in added)), "")
    return CpuEstimate(energy_j=energy_j, idle_w=idle_j.times(1 / (wall_s or 1)), method=method)


def _domains(runs: Sequence[Run], spendings: Sequence[Spending]) -> list[EnergyRow]:
    """Gives a row for each device. Summing readings of 1 J tells what share of its reading each run adds."""

    def key(run: Run, row: EnergyRow) -> str:
        return f"{_device(run, row.domain)[1]}, counted: {row.counted}"

    units = []
    for run, spending in zip(runs, spendings, strict=True):
        read = [key(run, row) for row in run.records.energy if row.energy_j is not None]
        units.append(dataclasses.replace(spending, devices_j=dict.fromkeys(read, 1.0)))
    shares = {id(part.whole): part.added.devices_j for part in contributions_of(units)}
    readings: dict[Device, list[_DeviceReading]] = defaultdict(list)
    for run, unit in zip(runs, units, strict=True):
        for row in run.records.energy:
            share = shares.get(id(unit), {}).get(key(run, row), 0.0)
            readings[_device(run, row.domain)].append(_DeviceReading(row, share, run.wall_s))
    labels = _labels(runs)
    return [dataclasses.replace(_summed(own), domain=labels[device]) for device, own in readings.items()]


def _summed(readings: Sequence[_DeviceReading]) -> EnergyRow:
    """Adds up several runs' readings of one device, each by its share."""
    adding = [one for one in readings if one.share]
    adding = [one for one in adding if one.row.counted] or adding
    if not adding:
        return readings[0].row

    def added(figure: str) -> float | None:
        values = [getattr(one.row, figure) for one in adding]
        return None if None in values else sum(one.share * value for one, value in zip(adding, values, strict=True))

    weakest = min(adding, key=lambda one: one.row.status == "measured").row
    energy_j, wall_s = added("energy_j"), sum(one.share * one.wall_s for one in adding)
    return dataclasses.replace(
        weakest,
        energy_j=energy_j,
        uncertainty_j=added("uncertainty_j"),
        above_idle_j=added("above_idle_j"),
        power_w=energy_j / wall_s if energy_j and wall_s and len(adding) > 1 else weakest.power_w,
        method=SHARED_BY_TIME if any(is_split(one.share) for one in adding) else weakest.method,
    )


def _machine(run: Run) -> str | None:
    return spendings_of(run)[0].host


def _device(run: Run, label: str) -> Device:
    """Identifies a device. Each rank may call its own card gpu0."""
    uuid = next((gpu.uuid for gpu in run.records.gpus if gpu.gpu == label), None)
    return _machine(run), uuid or label


def _labels(runs: Sequence[Run]) -> dict[Device, str]:
    """Gives each device a label of its own."""
    machines = list(dict.fromkeys(map(_machine, runs)))
    labels: dict[Device, str] = {}
    for run in runs:
        for label in [*(row.domain for row in run.records.energy), *(row.gpu for row in run.records.gpus)]:
            machine, identity = device = _device(run, label)
            shown = f"{machine}: {label}" if len(machines) > 1 else label
            labels.setdefault(device, f"{shown} ({identity[:12]})" if shown in labels.values() else shown)
    return labels
