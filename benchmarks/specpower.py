"""Makes greenprof/energy/cpu_power.csv from the SPECpower results that Cloud Carbon Footprint publishes.

python benchmarks/specpower.py SPECpower-2026-03-09.csv > greenprof/energy/cpu_power.csv
"""

import re
import sys
from pathlib import Path

import pandas as pd

from greenprof.energy.estimate import UNKNOWN_KIND, kind_of
from greenprof.system.machine import Processor

LOADS = {"idle": "avg. watts @ active idle", "full": "avg. watts @ 100%"}
PERCENTILES = {"low": 0.025, "high": 0.925}  # a CPU can draw far more than its kind, but not far less
FEW_MODELS = 3  # a kind with fewer gets the range of an unknown CPU
HEADER = """\
# Watts per hardware thread, at rest and at full load, by generation and class of CPU. Made by benchmarks/specpower.py.
# Source: results of SPECpower_ssj2008, as collected in {file} of Cloud Carbon Footprint's
# ccf-coefficients (https://github.com/cloud-carbon-footprint/ccf-coefficients), under the Apache License 2.0.
# Changed: divided by threads, and reduced to the median of each kind and a range for 90% of its models."""


def model_of(name):
    """One CPU has several spellings."""
    return re.search(r"\d{3,4}[A-Z]?(?:\+| ?V\d)?|$", name.upper())[0].replace(" ", "") or name


def read(path):
    """A row per result, with its watts per thread."""
    raw = pd.read_csv(path, na_values=["NC"]).dropna(subset=list(LOADS.values()))
    names = raw["CPU Description"]
    results = pd.DataFrame({load: raw[column] / raw["Total Threads"] for load, column in LOADS.items()})
    results["kind"] = [kind_of(Processor(name)) for name in names]
    results["model"] = names.map(model_of)
    results["year"] = raw["Published"].str[-4:].astype(int)
    return results[results.year >= results.kind.map(lambda kind: 2017 if kind == UNKNOWN_KIND else 2011)]


def fit(results):
    """Each model of CPU has one vote, however many results it has."""
    loads = list(LOADS)
    models = results.groupby(["kind", "model"], as_index=False)[[*loads, "year"]].median()
    known, recent = models[models.kind != UNKNOWN_KIND], models[models.year >= 2017][loads]
    table = known.groupby("kind")[loads].median()
    table.loc[UNKNOWN_KIND] = recent.median()
    table["models"] = known.groupby("kind").size()
    table.loc[UNKNOWN_KIND, "models"] = len(recent)
    within_kinds = pd.DataFrame([_against_the_others(row, known) for row in known.itertuples()]).dropna()
    is_vague = (table.models < FEW_MODELS) | (table.index == UNKNOWN_KIND)
    for load in loads:
        for end, percentile in PERCENTILES.items():
            usual, vague = (
                within_kinds[load].quantile(percentile),
                (recent / recent.median())[load].quantile(percentile),
            )
            widest = max(usual, vague) if end == "high" else min(usual, vague)
            table[f"{load}_{end}"] = table[load] * is_vague.map({True: widest, False: usual})
    return table.astype({"models": int}).round(2)


def _against_the_others(row, models):
    others = models[(models.kind == row.kind) & (models.model != row.model)]
    return {load: getattr(row, load) / others[load].median() for load in LOADS}


if __name__ == "__main__":
    print(HEADER.format(file=Path(sys.argv[1]).name))
    print(fit(read(sys.argv[1])).to_csv(), end="")
