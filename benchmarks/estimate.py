"""How wrong is the CPU estimate, and how often does its range hold the truth?

python benchmarks/estimate.py SPECpower.csv RAPL.csv

docs/performance.md says where the two files come from. The second has the columns cpu, threads, load_percent, rapl_w
and idle_w. Each CPU is left out of the table that estimates it.
"""

import sys

import pandas as pd
import specpower
from harness import Targets

from greenprof.energy import estimate
from greenprof.energy.estimate import UNKNOWN_KIND, kind_of
from greenprof.energy.settings import CpuWatts
from greenprof.system.machine import Processor


def power_without(results, kind, model):
    table = specpower.fit(results[results.model != model])
    return estimate.power_from_row(table.loc[kind if kind in table.index else UNKNOWN_KIND].to_dict())


def outcome(power, threads, load, true_w):
    watts = estimate.estimate_from(power, threads, cpu_s=threads * load, wall_s=1).energy_j
    return {"error": watts.value / true_w - 1, "is_held": watts.low <= true_w <= watts.high}


def summed_up(label, outcomes):
    table = pd.DataFrame(outcomes)
    error, held = table.error.abs().median(), table.is_held.mean()
    print(f"{label}: {len(table)} points, median error {error:.0%}, bias {table.error.median():+.0%}, held {held:.0%}")
    return error, held


def on_specpower(results, targets):
    recent = results[results.year >= 2017]
    powers = {key: power_without(results, *key) for key in set(zip(recent.kind, recent.model, strict=True))}
    for load, share in [("full", 1), ("idle", 0)]:
        outcomes = [outcome(powers[row.kind, row.model], 1, share, getattr(row, load)) for row in recent.itertuples()]
        targets.at_least(f"SPECpower, {load}: held", summed_up(f"SPECpower, {load}", outcomes)[1], 0.8)


def on_rapl(results, points, targets):
    by_kind, by_watts = [], []
    for name, own in points.groupby("cpu"):
        power = power_without(results, kind_of(Processor(name)), specpower.model_of(name.split("@")[0]))
        given = CpuWatts(own.idle_w.median(), own.rapl_w[own.load_percent > 95].median())
        known = estimate.power_from_watts(given, own.threads.iloc[0], power)
        loads = list(zip(own.threads, own.load_percent / 100, own.rapl_w, strict=True))
        outcomes = [outcome(power, *point) for point in loads]
        summed_up(f"  {name}", outcomes)
        by_kind += outcomes
        by_watts += [outcome(known, *point) for point in loads]
    error, held = summed_up("RAPL", by_kind)
    targets.at_most("RAPL: median error", error, 0.3)
    targets.at_least("RAPL: held", held, 0.8)
    summed_up("RAPL, with each machine's own watts given", by_watts)
    over_line = pd.Series([1 / (1 + one["error"]) for one in by_watts])
    print(
        f"  The truth over that estimate, 5th to 95th percentile: {over_line.quantile([0.05, 0.95]).round(2).tolist()}"
    )


if __name__ == "__main__":
    targets, results = Targets(), specpower.read(sys.argv[1])
    on_specpower(results, targets)
    on_rapl(results, pd.read_csv(sys.argv[2]), targets)
    targets.exit()
