"""Sweeps: what wins, what resumes, and what survives."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import threadpoolctl
import torch
from torch import nn

import greenprof as gp
from greenprof.sweeps import runners
from tests.support.onnx_models import onnx_model, saved, weight
from tests.support.basics import HOSTILE, linux_only
from tests.support.kernels import Kernel

sweep = functools.partial(gp.sweep, iterations=6, warmup=1)


def sleeper(ms, tag=None):
    return lambda: time.sleep(ms / 1e3)


def server(batch_size):
    """20 ms for a call, and 5 ms for each item."""
    return sleeper(20 + 5 * batch_size)


def test_the_grid_runs_in_order_and_the_best_feasible_wins():
    built = []
    result = sweep(
        lambda batch_size: built.append(batch_size) or server(batch_size),
        {"batch_size": [4, 1, 32]},
        constraints=["median_s < 0.15"],
    )
    assert built[:3] == list(result.table.batch_size) == [4, 1, 32]
    assert (result.best, result.ties) == ({"batch_size": 4}, [])
    assert list(result.table.feasible) == list(result.table.remeasured) == [True, True, False]
    assert result.table.items_per_s[2] == pytest.approx(32 / 0.18, rel=0.2)


def test_with_nothing_feasible_it_names_the_closest():
    result = sweep(sleeper, {"ms": [40, 10]}, constraints=["median_s < 1 ms"])
    assert (result.best, "closest is ms=10" in result.notes[0]) == (None, True)


def test_a_constraint_on_what_was_not_measured_never_passes():
    result = sweep(sleeper, {"ms": [1, 2]}, constraints=["energy_per_call_j < 1 kJ"])
    assert (result.best, result.table.feasible.any(), "not measured" in result.table.reason[0]) == (None, False, True)


def test_equals_are_called_a_tie_and_the_earliest_stands_for_them():
    result = sweep(sleeper, {"ms": [20], "tag": ["a", "b"]}, objective="median_s")
    assert (result.best["tag"], [tie["tag"] for tie in result.ties]) == ("a", ["b"])


def test_a_lucky_first_measurement_does_not_win():
    times = {"lucky": iter([1, 30]), "steady": iter([10, 10])}
    result = sweep(lambda kind: sleeper(next(times[kind])), {"kind": list(times)})
    assert (result.best, len(result.table), result.table.median_s[0] >= 0.03) == ({"kind": "steady"}, 2, True)


@pytest.mark.parametrize(("weights", "best"), [((1, 1), 5), ((1, 20), 25)])
def test_weights_trade_time_against_accuracy(weights, best):
    def build(ms):
        return functools.partial(time.sleep, ms / 1e3)

    objective = dict(zip(("median_s", "accuracy"), weights, strict=True))  # 5× the time for 1.5× the accuracy
    result = sweep(build, {"ms": [5, 25]}, objective=objective, accuracy=lambda f: 0.9 if f.args[0] > 0.01 else 0.6)
    assert result.best == {"ms": best}


def test_energy_can_be_the_objective(nvml):
    card = nvml.add(10)
    result = gp.sweep(
        lambda load: lambda: nvml.work(card, *load), {"load": [(200, 0.005), (40, 0.01)]}, objective="energy_per_call_j"
    )
    assert result.best == {"load": (40, 0.01)}
    assert result._page().figures[1].badge == "partial"  # the CPU has no sensor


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


def test_concurrent_callers_raise_throughput_until_they_queue():
    slots = threading.Semaphore(2)

    def serve():
        with slots:
            time.sleep(0.02)

    table = sweep(lambda: serve, {"concurrency": [1, 2, 8]}).table
    assert list(table.items_per_s) == pytest.approx([50, 100, 100], rel=0.25)
    assert table.mean_s[2] > 1.5 * table.mean_s[1]


def test_precision_and_backend_need_no_code_and_give_their_error(tmp_path):
    space = {"backend": ["torch", "onnx"], "precision": ["fp32", "int8"]}
    table = sweep((nn.Sequential(nn.Linear(64, 64)), (8, 64)), space, objective="model_bytes").table
    assert list(table.relative_error > 1e-4) == list(table.model_bytes < 2 * 64 * 64) == [False, True] * 2
    path = saved(
        onnx_model("float[n,8] x", "y = MatMul(x, w)", outputs="float[n,3] y", w=weight(8, 3)), tmp_path / "m.onnx"
    )
    assert list(sweep((path, None), {"batch_size": [1, 4], "threads": [1]}).table.macs) == [24, 96]


def test_doubling_stops_at_a_plateau_or_when_memory_runs_out():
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


SCRIPT = """
import os, signal, sys, greenprof as gp
def build(n):
    with open("log", "a") as log:
        log.write(str(n))
    if n == 2 and sys.argv[1] != "live":
        os.kill(os.getpid(), getattr(signal, sys.argv[1]))
    return int
signal.signal(signal.SIGINT, signal.default_int_handler)
gp.sweep(build, {"n": [1, 2, 3]}, objective="peak_rss_bytes", checkpoint="sweep.json", iterations=2)
"""


@linux_only
@pytest.mark.parametrize(
    ("lives", "log", "status"),
    [
        (["SIGKILL", "live", "live"], "1223", "ok"),
        (["SIGKILL"] * 3, "1223", "failed"),
        (["SIGINT", "SIGINT", "live"], "12223", "ok"),
    ],
)
def test_the_same_call_resumes(lives, log, status, tmp_path):
    for life in lives:
        subprocess.run([sys.executable, "-c", SCRIPT, life], cwd=tmp_path, capture_output=True)
    result = gp.load(tmp_path / "sweep.json")
    assert ((tmp_path / "log").read_text(), list(result.table.status), result.complete) == (
        log,
        ["ok", status, "ok"],
        True,
    )


def test_another_sweeps_checkpoint_or_another_file_is_left_alone(tmp_path):
    sweep(sleeper, {"ms": [1]}, checkpoint=(path := tmp_path / "sweep.json"))
    (notes := tmp_path / "notes.txt").write_text("mine")
    before = path.read_text()
    for build, space, options in [
        (sleeper, [2], {}),
        (lambda ms: int, [1], {}),
        (sleeper, [1], {"objective": "p95_s"}),
    ]:
        with pytest.raises(gp.GreenprofError, match="another sweep"):
            sweep(build, {"ms": space}, checkpoint=path, **options)
    with pytest.raises(gp.GreenprofError, match="left as it is"):
        sweep(sleeper, {"ms": [1]}, checkpoint=notes)
    assert (path.read_text(), notes.read_text()) == (before, "mine")


@linux_only
def test_in_isolation_a_crash_a_hang_or_a_kill_is_one_failed_row(tmp_path):
    def build(fate):
        if fate == "hangs":
            (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            time.sleep(600)
        elif fate == "raises":
            raise ValueError("no")
        elif fate != "works":
            os.kill(os.getpid(), getattr(signal, fate))
        return int

    space = {"fate": ["SIGSEGV", "hangs", "SIGKILL", "raises", "works"]}
    result = sweep(build, space, isolate=True, timeout_s=6)
    assert result.best == {"fate": "works"}
    for reason, words in zip(result.table.reason, ["Segmentation", "time limit", "memory", "ValueError"], strict=False):
        assert words in reason
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_notebooks_function_runs_in_isolation_and_the_panel_fills_in():
    kernel = Kernel()
    try:
        reply = kernel.run("""import time, greenprof as gp
def pause(ms): time.sleep(ms / 1e3)
result = gp.sweep(lambda ms: lambda: pause(ms), {"ms": [20, 2]}, isolate=True, iterations=3)""")
        assert kernel.value("result.best") == {"ms": 2}
    finally:
        kernel.close()
    live, final = reply.shown("text/html")[0], reply.shown("text/html")[-1]
    assert "so far" in live and "<svg" in live and "ms=2<" not in live and "ms=2<" in final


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


@pytest.fixture
def cluster(monkeypatch):
    """A scheduler with three worker processes, on two loopback addresses that stand for two hosts."""
    from distributed import Client, Nanny, Scheduler, SpecCluster

    monkeypatch.setattr(runners, "HOST_LOST_S", 1.0)
    scheduler = {
        "cls": Scheduler,
        "options": {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    workers = {
        n: {"cls": Nanny, "options": {"host": host, "nthreads": 2, "dashboard_address": f"{host}:0"}}
        for n, host in enumerate(["127.0.0.1", "127.0.0.1", "127.0.0.2"])
    }
    with SpecCluster(workers, scheduler) as made, Client(made) as client:
        client.wait_for_workers(3)
        yield client


@linux_only
def test_a_cluster_runs_one_trial_on_each_host_and_survives_a_lost_worker(cluster, tmp_path):
    def build(n):
        from distributed import get_worker

        if n == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        began = time.time()
        time.sleep(0.4)
        with (tmp_path / "log").open("a") as log:
            print(n, get_worker().ip, began, time.time(), file=log)
        if get_worker().ip.endswith("2"):  # this host is of another kind
            from greenprof.system import machine as system

            system._machine()["cpu"] = "another"
        return int

    result = sweep(build, {"n": range(6)}, objective="peak_rss_bytes", cluster=cluster)
    log = sorted(
        (host, float(a), float(b), int(n))
        for n, host, a, b in map(str.split, (tmp_path / "log").read_text().splitlines())
    )
    assert (sorted(n for *_, n in log), set(result.table.status)) == (list(range(6)), {"ok"})
    assert all(one[0] != two[0] or one[2] < two[1] for one, two in zip(log, log[1:], strict=False))  # noqa: RUF007
    assert (result.table.machine.nunique(), list(result.table["rank"]).count(1)) == (2, 2)
    assert "unlike machines" in result.notes[0]
    assert sweep(lambda ms: lambda: time.sleep(ms / 1e3), {"ms": [20, 2]}, cluster=cluster).best == {"ms": 2}
