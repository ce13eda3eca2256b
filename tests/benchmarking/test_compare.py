"""`compare`."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof._util import clocks
from tests.fakes.layers import Sleep


def sleeping(seconds):
    return lambda *_: clocks.current.sleep(seconds)


def test_verdicts_and_a_failure_that_sinks_nothing(clock):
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
    assert list(table.loc["fast", ["speedup_low", "speedup", "speedup_high"]]) == pytest.approx([6] * 3)
    assert list(table.status[3:]) == ["failed", "failed"]
    assert "ZeroDivisionError" in table.reason["late"]


def test_rounds_are_interleaved_in_random_order():
    order = []
    gp.compare({name: lambda name=name: order.append(name) for name in "ab"}, warmup=1, iterations=40, layers=False)
    assert {"".join(order[n : n + 2]) for n in range(2, 82, 2)} == {"ab", "ba"}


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


def test_energy_has_its_own_verdict(powercap, clock):
    zone = powercap.zone("intel-rapl:0", "package-0")
    candidates = {f"{j} J": lambda j=j: (clock.sleep(0.002), zone.add(j)) for j in (2, 1, 3)}
    table = gp.compare(candidates, iterations=6).table
    assert list(table.energy_verdict) == ["baseline", "less", "more"]
    assert list(table.energy_ratio) == pytest.approx([1, 0.5, 1.5])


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
