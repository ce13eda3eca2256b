"""`metrics()` gives a tracker only plain, known numbers, under keys that it takes."""

import dataclasses
import math

import numpy as np
import pytest
import torch

import greenprof as gp
from greenprof.results.metrics import METRICS
from tests.support.basics import RELEASED, sleep_profiled, spin
from tests.support.trackers import MlflowStore

AWKWARD_NAMES = ["int8+threads=2", "int8 threads 2", "../up", "..", "/", "naïve (v1.2)", "x" * 300]


def released(kind):
    return gp.load(RELEASED / f"{kind}-format-1.json")


def awkward_comparison():
    """The candidate at position n takes n + 1 seconds."""
    run = released("run")
    return gp.compare({name: dataclasses.replace(run, wall_s=n + 1.0) for n, name in enumerate(AWKWARD_NAMES)})


SINGLE = {
    **{kind: lambda kind=kind: released(kind) for kind in ("run", "benchmark", "analysis")},
    "plan": lambda: gp.plan_memory(torch.nn.Linear(4, 4), torch.ones(2, 4), limit="1 MB"),
    "in use": gp.memory_in_use,
}


@pytest.mark.parametrize("kind", SINGLE)
def test_a_single_result_gives_each_of_its_known_metrics(kind):
    result = SINGLE[kind]()
    expected = {tag: value for tag in METRICS if isinstance(value := getattr(result, tag, None), int | float)}
    assert expected and result.metrics() == expected
    assert set(map(type, result.metrics().values())) <= {int, float}


def test_carbon_and_cost_follow_from_measured_energy(clock, powercap, monkeypatch):
    monkeypatch.setenv("GREENPROF_INTENSITY", "360")
    monkeypatch.setenv("GREENPROF_PRICE", "0.36")
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}):
        metrics = sleep_profiled(2).metrics()
    assert [metrics[tag] for tag in ("energy_j", "carbon_g", "cost")] == pytest.approx([100, 0.01, 1e-5])
    assert [key for key in metrics if "estimate" in key] == []


def test_an_estimate_appears_only_under_its_own_name():
    with gp.profile() as run:
        spin(0.01)
        with pytest.raises(gp.GreenprofError, match="still being measured"):
            run.metrics()
    assert {"energy_estimate_j", "carbon_estimate_g"} <= run.metrics().keys()
    assert run.metrics().keys().isdisjoint({"energy_j", "carbon_g", "cost"})


def test_only_finite_numbers_of_pythons_own_types_come_out():
    odd = {"wall_s": np.float32(0.5), "flops": np.int64(7), "cpu_s": math.nan, "step_s": math.inf, "items": True}
    metrics = dataclasses.replace(released("run"), **odd).metrics()
    assert {tag: repr(metrics[tag]) for tag in odd if tag in metrics} == {"wall_s": "0.5", "flops": "7"}


def test_a_comparison_gives_the_best_row_and_every_candidate():
    comparison = released("comparison")
    metrics, table = comparison.metrics(), comparison.table
    assert metrics["median_s"] == table.median_s[comparison.best]
    for name, result in comparison.results.items():
        assert metrics[f"{name}/speedup"] == table.speedup[name]
        assert metrics[f"{name}/carbon_estimate_g"] == result.carbon_estimate_g


def test_no_candidate_is_lost_to_its_name():
    metrics = awkward_comparison().metrics()
    names = ["int8_threads_2", "int8_threads_2_2", "up", "unnamed", "unnamed_2", "naïve_v1.2", "x" * 64]
    assert [metrics[f"{name}/wall_s"] for name in names] == [1, 2, 3, 4, 5, 6, 7]


def test_a_sweep_gives_its_best_configuration():
    sweep = released("sweep")
    (best,) = sweep.table[sweep.table.verdict == "best"].itertuples()
    assert sweep.metrics()["median_s"] == best.median_s


def test_a_suite_gives_every_row():
    suite = released("suite")
    medians_s = [value for key, value in suite.metrics().items() if key.endswith("/median_s")]
    assert medians_s == list(suite.table.median_s.dropna()) != []
    assert suite.metrics()["calls"] == suite.table.calls.sum()


@pytest.mark.slow
def test_mlflow_takes_every_key_and_gives_the_values_back(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    from mlflow.entities import Metric

    store = MlflowStore(f"sqlite:///{tmp_path}/store.db", "results")
    for result in [awkward_comparison(), *map(released, ("run", "benchmark", "analysis", "sweep", "suite"))]:
        run_id = store.client.create_run(store.experiment_id).info.run_id
        store.client.log_batch(run_id, [Metric(key, value, 0, 0) for key, value in result.metrics().items()])
        assert store.client.get_run(run_id).data.metrics == result.metrics()
