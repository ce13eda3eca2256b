"""Sweeps: what wins, what resumes, and what survives."""

import functools
import threading
import time

import pytest
import threadpoolctl
import torch
from torch import nn

import greenprof as gp
from greenprof._util import clocks
from greenprof.views.pages.registry import page_of
from tests.support.basics import HOSTILE
from tests.support.onnx_models import onnx_model, saved, weight

sweep = functools.partial(gp.sweep, iterations=6, warmup=1)


def sleeper(ms, tag=None):
    return lambda: clocks.current.sleep(ms / 1e3)


def server(batch_size):
    """20 ms for a call, and 5 ms for each item."""
    return sleeper(20 + 5 * batch_size)


def test_the_grid_runs_in_order_and_the_best_feasible_wins(clock):
    built = []
    result = sweep(
        lambda batch_size: built.append(batch_size) or server(batch_size),
        {"batch_size": [4, 1, 32]},
        constraints=["median_s < 0.15"],
    )
    assert built[:3] == list(result.table.batch_size) == [4, 1, 32]
    assert (result.best, result.ties) == ({"batch_size": 4}, [])
    assert list(result.table.feasible) == list(result.table.remeasured) == [True, True, False]
    assert result.table.items_per_s[2] == pytest.approx(32 / 0.18)


def test_with_nothing_feasible_it_names_the_closest(clock):
    result = sweep(sleeper, {"ms": [40, 10]}, constraints=["median_s < 1 ms"])
    assert (result.best, "closest is ms=10" in result.notes[0]) == (None, True)


def test_a_constraint_on_what_was_not_measured_never_passes():
    result = sweep(sleeper, {"ms": [1, 2]}, constraints=["energy_per_call_j < 1 kJ"])
    assert (result.best, result.table.feasible.any(), "not measured" in result.table.reason[0]) == (None, False, True)


def test_equals_are_called_a_tie_and_the_earliest_stands_for_them(clock):
    result = sweep(sleeper, {"ms": [20], "tag": ["a", "b"]}, objective="median_s")
    assert (result.best["tag"], [tie["tag"] for tie in result.ties]) == ("a", ["b"])


def test_a_lucky_first_measurement_does_not_win(clock):
    times = {"lucky": iter([1, 30]), "steady": iter([10, 10])}
    result = sweep(lambda kind: sleeper(next(times[kind])), {"kind": list(times)})
    assert (result.best, len(result.table), result.table.median_s[0]) == ({"kind": "steady"}, 2, pytest.approx(0.03))


@pytest.mark.parametrize(("weights", "best"), [((1, 1), 5), ((1, 20), 25)])
def test_weights_trade_time_against_accuracy(weights, best, clock):
    def build(ms):
        return functools.partial(clock.sleep, ms / 1e3)

    objective = dict(zip(("median_s", "accuracy"), weights, strict=True))  # 5× the time for 1.5× the accuracy
    result = sweep(build, {"ms": [5, 25]}, objective=objective, accuracy=lambda f: 0.9 if f.args[0] > 0.01 else 0.6)
    assert result.best == {"ms": best}


def test_energy_can_be_the_objective(nvml, clock):
    card = nvml.add(10)
    result = gp.sweep(
        lambda load: lambda: nvml.work(card, *load), {"load": [(200, 0.005), (40, 0.01)]}, objective="energy_per_call_j"
    )
    assert result.best == {"load": (40, 0.01)}
    assert page_of(result).figures[1].badge == "partial"  # the CPU has no sensor


def test_a_constrained_metric_is_shown_however_the_constraint_is_written():
    assert "p99" in repr(sweep(sleeper, {"ms": [1]}, constraints=["p99_s≤1 s"])).partition("The best three")[2]


def test_batch_size_and_threads_need_no_code():
    seen, before = set(), torch.get_num_threads()

    class Model(nn.Linear):
        def forward(self, x):
            seen.add((len(x), torch.get_num_threads(), max(p["num_threads"] for p in threadpoolctl.threadpool_info())))
            return super().forward(x)

    table = sweep((Model(4, 4), torch.ones(2, 4)), {"batch_size": [1, 5], "threads": [1]}).table
    assert (seen, list(table["items"]), torch.get_num_threads()) == ({(1, 1, 1), (5, 1, 1)}, [1, 5], before)


@pytest.mark.slow
def test_concurrent_callers_raise_throughput_until_they_queue():
    slots = threading.Semaphore(2)

    def serve():
        with slots:
            time.sleep(0.02)

    table = sweep(lambda: serve, {"concurrency": [1, 2, 8]}).table
    assert list(table.items_per_s) == pytest.approx([50, 100, 100], rel=0.25)
    assert table.mean_s[2] > 1.5 * table.mean_s[1]


@pytest.mark.slow
def test_precision_and_backend_need_no_code_and_give_their_error(tmp_path):
    space = {"backend": ["torch", "onnx"], "precision": ["fp32", "int8"]}
    table = sweep((nn.Sequential(nn.Linear(64, 64)), (8, 64)), space, objective="model_bytes").table
    assert list(table.relative_error > 1e-4) == list(table.model_bytes < 2 * 64 * 64) == [False, True] * 2
    path = saved(
        onnx_model("float[n,8] x", "y = MatMul(x, w)", outputs="float[n,3] y", w=weight(8, 3)), tmp_path / "m.onnx"
    )
    assert list(sweep((path, None), {"batch_size": [1, 4], "threads": [1]}).table.macs) == [24, 96]


def test_doubling_stops_at_a_plateau_or_when_memory_runs_out(clock):
    def build(kind, batch_size):
        if kind == "full" and batch_size > 2:
            raise MemoryError
        return sleeper(10 * max(1, batch_size / 2) * (1 + batch_size / 16))  # best at 2

    table = sweep(build, {"kind": ["flat", "full"], "batch_size": range(1, 129)}, strategy="doubling").table
    assert table.groupby("kind").batch_size.agg(list).to_dict() == {"flat": [1, 2, 4, 8], "full": [1, 2, 4]}
    assert list(table.status[table.out_of_memory]) == ["failed"]


def test_optuna_nears_the_peak_of_a_large_space_without_repeats():
    def accuracy(call):
        return 1 - ((call.args[0] - 700) ** 2 + (call.args[1] - 200) ** 2) / 2e6

    space = {"a": range(1000), "b": range(1000), "c": ["x", "y"]}
    options = {"objective": "accuracy", "accuracy": accuracy, "strategy": "optuna", "trials": 40}
    result = sweep(lambda a, b, c: functools.partial(max, a, b), space, **options)
    assert len(result.table.drop_duplicates(list(space))) == 40
    assert abs(result.best["a"] - 700) + abs(result.best["b"] - 200) < 150


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"space": {"ms": 3}}, "must be a list"),
        ({"space": {"ms": []}}, "no values"),
        ({"space": {"mss": [1]}}, "Did you mean 'ms'"),
        ({"space": {"ms": [1], "precision": ["fp61"]}}, "Did you mean 'fp16'"),
        ({"space": {"ms": range(1000), "tag": range(1000)}}, "optuna"),
        ({"objective": "item_per_s"}, "Did you mean 'items_per_s'"),
        ({"objective": "energy_estimate_j"}, "estimate"),
        ({"constraints": ["p95_s < 2 GB"]}, "not a unit"),
        ({"strategy": "gird"}, "Did you mean 'grid'"),
        ({"timeout_s": 3}, "isolate"),
        ({"cluster": "tcp://scheduler"}, "Client"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_trial(arguments, words):
    with pytest.raises(gp.GreenprofError, match=words):
        gp.sweep(sleeper, **{"space": {"ms": [1]}} | arguments)


def test_a_sweep_is_saved_and_reported_with_its_values_as_text(tmp_path):
    result = sweep(sleeper, {"ms": [1, 9], "tag": [HOSTILE, torch.float16]})
    result.save(tmp_path / "sweep.json")
    loaded = gp.load(tmp_path / "sweep.json")
    assert loaded.table.equals(result.table) and list(loaded.table.tag[:2]) == [HOSTILE, "torch.float16"]
    assert "<b>x</b>" not in gp.report([loaded], tmp_path / "report.html").read_text()
    assert loaded.to_csv().startswith("ms,tag,status")


def test_a_resumed_sweep_retries_what_raised_and_says_what_it_reused(tmp_path):
    broken, built = {2}, []

    def build(n):
        built.append(n)
        assert n not in broken
        return int

    def resumed():
        return gp.sweep(build, {"n": [1, 2]}, iterations=2, energy=False, checkpoint=tmp_path / "sweep.json")

    assert list(resumed().table.status) == ["ok", "failed"]
    broken.clear()
    assert list((second := resumed()).table.status) == ["ok", "ok"] and "tried again: 1" in " ".join(second.notes)
    built.clear()
    assert "Nothing ran" in " ".join(resumed().notes) and built == []
