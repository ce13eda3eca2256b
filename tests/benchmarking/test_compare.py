"""`compare`, `optimize` and `transform`."""

import copy
import itertools
import random
import time

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import greenprof as gp
from greenprof.benchmarking import statistics
from greenprof.benchmarking.pareto import pareto_front
from greenprof.runtimes.recipes import syntax as recipes
from tests.support.onnx_models import onnx_model, saved, weight


def sleeping(seconds):
    return lambda *_: time.sleep(seconds)


def test_verdicts_and_a_failure_that_sinks_nothing():
    calls = itertools.count()
    candidates = {
        "base": sleeping(0.006),
        "fast": sleeping(0.001),
        "slow": sleeping(0.02),
        "broken": lambda: 1 / 0,
        "late": lambda: 1 / (next(calls) < 5),
    }
    result = gp.compare(candidates, warmup=1, iterations=15)
    table = result.table
    assert (result.best, list(table.verdict[:3])) == ("fast", ["baseline", "faster", "slower"])
    assert 1 < table.speedup_low["fast"] <= table.speedup["fast"] <= table.speedup_high["fast"]
    assert list(table.status[3:]) == ["failed", "failed"]
    assert "ZeroDivisionError" in table.reason["late"]


def test_rounds_are_interleaved_in_random_order():
    order = []
    gp.compare({name: lambda name=name: order.append(name) for name in "ab"}, warmup=1, iterations=40, layers=False)
    assert {"".join(order[n : n + 2]) for n in range(2, 82, 2)} == {"ab", "ba"}


@pytest.mark.parametrize("count", [6, 17, 100, 201, 1000])
def test_the_interval_of_a_median_is_scipys(count):
    expected = stats.quantile_test(np.arange(count)).confidence_interval(0.95)
    assert statistics.median_interval(range(count)) == pytest.approx(tuple(expected), abs=count > 200)


def test_the_interval_of_a_mean_is_scipys():
    values = [1.0, 1.4, 0.7, 1.1]
    assert statistics.mean_interval(values) == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval()), rel=1e-3
    )


def test_pairing_sees_through_a_load_that_comes_and_goes():
    generator = random.Random(0)

    def verdict(factor):
        loads = [generator.choice([1, 1, 3]) for _ in range(200)]
        first, second = ([load * f * generator.lognormvariate(0, 0.03) for load in loads] for f in (factor, 1))
        return statistics.verdict(*statistics.paired_ratio(first, second), above="faster", below="slower")

    assert sum(verdict(1) in ("faster", "slower") for _ in range(100)) <= 5
    assert sum(verdict(1.03) == "faster" for _ in range(100)) >= 90


def test_errors_accuracy_and_clean_inputs():
    batch = np.array([1.0, 2.0, 4.0])
    candidates = {
        "base": lambda x: x * 2,
        "in place": lambda x: np.multiply(x, 2, out=x),
        "off": lambda x: x * 2 + 0.5,
        "nan": lambda x: x * np.nan,
    }
    table = gp.compare(candidates, batch, iterations=6, accuracy=lambda f: f(np.ones(1))[0]).table
    assert list(table.max_abs_error[:3]) == [0, 0, 0.5]
    assert (table.relative_error["off"], table.accuracy["off"]) == (0.5 / 8, 2.5)
    assert list(table.acceptable) == [True, True, True, False]
    assert list(batch) == [1, 2, 4]


def test_energy_has_its_own_verdict(powercap):
    zone = powercap.zone("intel-rapl:0", "package-0")
    candidates = {f"{j} J": lambda j=j: (time.sleep(0.002), zone.add(j)) for j in (2, 1, 3)}
    table = gp.compare(candidates, iterations=6).table
    assert list(table.energy_verdict) == ["baseline", "less", "more"]
    assert list(table.energy_ratio) == pytest.approx([1, 0.5, 1.5])


class Sleep(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return x


def test_earlier_runs_give_layer_changes_warnings_and_no_interval(tmp_path, powercap):
    zone, results = powercap.zone("intel-rapl:0", "package-0"), []
    for delay, rows in [(0.01, 1), (0.2, 2)]:
        with gp.profile("same name") as run:
            nn.Sequential(nn.ReLU(), Sleep(delay))(torch.ones(rows, 3))
            zone.add(1)
        results.append(run)
        zone = powercap.zone(f"intel-rapl:{rows}", f"package-{rows}")
    results[1].system["cpu"] = "another"
    results[1].save(tmp_path / "b.json")
    result = gp.compare([results[0], tmp_path / "b.json"])
    row = result.table.loc["same name #2"]
    assert (row.verdict, np.isnan(row.speedup_low), row.energy_verdict) == ("unclear", True, None)
    assert result.layers.layer[0] == "1"
    assert result.layers.change[0] > 0.1
    for warning in ("no interval", "different machines", "different inputs", "no energy verdict"):
        assert warning in " ".join(result.notes)


def test_two_analyses():
    small, large = (gp.analyze(nn.Sequential(nn.Linear(8, n, bias=False)), torch.ones(1, 8)) for n in (2, 5))
    result = gp.compare({"large": large, "small": small})
    assert (result.best, list(result.table.macs), list(result.layers.change)) == ("small", [40, 16], [-48])
    assert "Fewest FLOPs" in result.to_html()
    with pytest.raises(gp.GreenprofError, match="or analyses"):
        gp.compare([small, gp.benchmark(int, iterations=1)])


def test_the_pareto_front():
    rows = [{"median_s": s, "accuracy": a} for s, a in [(1, 0.5), (2, 0.9), (3, 0.8), (1, 0.4)]]
    assert pareto_front(rows, ["median_s", "accuracy"]) == rows[:2]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 64))


IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def test_optimize_tries_copies_keeps_to_its_tolerance_and_says_what_it_skipped():
    model = network()
    before = copy.deepcopy(model.state_dict())
    result = gp.optimize(model, IMAGES, seconds=5, tolerance=1e-4, iterations=8)
    table = result.table
    assert table.acceptable[result.best]
    assert (table.acceptable["channels_last"], table.acceptable["int8"]) == (True, False)
    assert "budget" in table.reason["compile"]
    assert table.reason[table.status != "ok"].notna().all()
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_accuracy_replaces_the_output_error():
    def accuracy(candidate):
        return 1 - (candidate[0].weight == 0).float().mean()

    options = {"recipes": ["prune=0.1", "prune=0.5"], "accuracy": accuracy, "accuracy_tolerance": 0.2, "iterations": 6}
    assert list(gp.optimize(network(), IMAGES, **options).table.acceptable) == [True, True, False]


@pytest.mark.parametrize(
    "recipe",
    ["original", "bf16", "fp16", "channels_last+threads=1", "int8", "prune", "onnx", "onnx+int8", "onnx+static_int8"],
)
def test_a_transformed_model_is_called_like_the_original_and_its_code_does_the_same(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, threads = network().eval(), torch.get_num_threads()
    changed = gp.transform(model, recipe, IMAGES)
    with torch.no_grad():
        output = changed(IMAGES)
        assert changed(IMAGES[:3]).shape == (3, 64)
        torch.testing.assert_close(output, model(IMAGES), rtol=0, atol=0.2)
        names = {"torch": torch, "model": model, "args": [IMAGES], "kwargs": {}}
        exec(recipes.code(recipe, is_onnx=False), names)
        torch.set_num_threads(threads)
        if session := names.get("session"):
            plain = torch.from_numpy(session.run(None, {session.get_inputs()[0].name: IMAGES.numpy()})[0])
        else:
            plain = names["model"](*names["args"]).float()
    torch.testing.assert_close(plain, output, rtol=0, atol=1e-4)


def test_an_onnx_file_is_optimised(tmp_path):
    model = onnx_model("float[4,64] x", "y = MatMul(x, w)", outputs="float[4,64] y", w=weight(64, 64))
    path = saved(model, tmp_path / "m.onnx")
    table = gp.optimize(path, iterations=6).table
    assert table.model_bytes["int8"] < table.model_bytes["original"] / 3
    assert gp.transform(path, "int8").run(None, {"x": weight(4, 64)})[0].shape == (4, 64)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [("bf61", "Did you mean"), ("prune=2", "between 0 and 1"), ("onnx+bf16", "for ONNX"), ("onnx", "inputs")],
)
def test_bad_recipes(recipe, message):
    with pytest.raises(gp.GreenprofError, match=message):
        gp.transform(network(), recipe)


def test_energy_cannot_be_the_aim_without_a_sensor():
    with pytest.raises(gp.GreenprofError, match="No energy sensor"):
        gp.optimize(network(), IMAGES, objective="energy")
