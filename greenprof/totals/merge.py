"""`merge()`: the runs of several processes as one."""

import dataclasses
import os
from collections.abc import Iterable, Mapping

from greenprof._util.arguments import check_name
from greenprof._util.files import PathLike, as_path
from greenprof.errors import ArgumentError
from greenprof.results.history import remember
from greenprof.results.loading import load_saved
from greenprof.results.publishing import on_named_hosts
from greenprof.results.records.energy import OVERLAP_CAVEAT, EnergyUse, is_shared_by_time
from greenprof.results.records.layers import Exactness, LayerRow, OperatorRow
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.result import notes_of
from greenprof.results.run import RankRow, Run
from greenprof.totals import merge_shared_devices
from greenprof.totals.spending import spendings_of
from greenprof.totals.summing import known_sum


def merge(runs: Iterable[Run | PathLike], *, name: str | None = None) -> Run:
    """One run from those of several ranks, or their saved files. A sensor that they share counts once per host."""
    check_name(name)
    ranks = _by_rank(runs)
    given = list(ranks.values())
    slowest = max(given, key=lambda run: run.wall_s)
    fullest = max(given, key=lambda run: run.peak_tensor_bytes or 0)
    failed = next((run for run in given if run.status != "ok"), None)
    energy = merge_shared_devices.energy_of(given)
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
        ranks=[_rank_row(rank, run) for rank, run in ranks.items()],
        energy=energy.domains,
        spent=[spending for run in given for spending in spendings_of(run)],
        estimate_idle_w=estimate.idle_w if estimate else None,
        process_energy_note=min(given, key=lambda run: run.process_energy_j is not None).records.process_energy_note,
        gpus=merge_shared_devices.gpus_of(given),
        flops_exactness=_weakest(run.records.flops_exactness for run in given),
        note_details=_notes(ranks, slowest.system.get("world_size"), energy),
    )
    merged = dataclasses.replace(
        slowest,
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
        items_per_s=handled / slowest.wall_s if handled else None,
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
    remember(merged)
    return merged


def _by_rank(runs: object) -> dict[int, Run]:
    """Runs that do not each have a rank of their own are numbered in the order given."""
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
    """A rank that counted no FLOPs makes the sum a lower bound."""
    given = set(marks)
    if len(given) == 1:
        return given.pop()
    return "estimated" if "estimated" in given else "lower bound"


def _layers(ranks: Mapping[int, Run], energy_j: float | None) -> list[LayerRow]:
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
    return RankRow(
        rank=rank,
        host=None if host is None else str(host),
        wall_s=run.wall_s,
        cpu_s=run.cpu_s,
        forward_s=run.forward_s,
        backward_s=run.backward_s,
        optimizer_s=run.optimizer_s,
        data_s=run.data_s,
        other_s=run.other_s,
        peak_rss_bytes=run.peak_rss_bytes,
    )


def _notes(ranks: Mapping[int, Run], world_size: object, energy: EnergyUse) -> list[Note]:
    notes = [note.about(f"Rank {rank}") for rank, run in ranks.items() for note in notes_of(run)]
    if isinstance(world_size, int) and world_size > len(ranks):
        notes.append(warning("ranks_missing", f"Only {len(ranks)} of the {world_size} ranks were merged."))
    if is_shared_by_time(energy.domains):
        notes.append(info("merge_split", OVERLAP_CAVEAT))
    return notes
