"""Trials in a process of their own, and on a cluster."""

import functools
import os
import signal
import subprocess
import time
from unittest import mock

import psutil
import pytest

import greenprof as gp
from greenprof.sweeps import runners
from tests.support.basics import linux_only
from tests.support.kernels import Kernel

sweep = functools.partial(gp.sweep, iterations=6, warmup=1)


@linux_only
@pytest.mark.slow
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


@pytest.mark.slow
def test_a_notebooks_function_runs_in_isolation_and_the_panel_fills_in():
    kernel = Kernel()
    try:
        reply = kernel.run("""import time, greenprof as gp
def pause(ms): time.sleep(ms / 1e3)
result = gp.sweep(lambda ms: lambda: pause(ms), {"ms": [20, 2]}, isolate=True, iterations=3)""")
        assert kernel.value("result.best") == {"ms": 2}
    finally:
        kernel.close()
    live, *_, final, _tabs = reply.shown("text/html")
    assert "so far" in live and "<svg" in live and "ms=2<" not in live and "ms=2<" in final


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
    # A nanny sets OMP_NUM_THREADS and the like in this process, where later tests' programs would inherit them.
    with mock.patch.dict(os.environ), SpecCluster(workers, scheduler) as made, Client(made) as client:
        client.wait_for_workers(3)
        yield client


@linux_only
@pytest.mark.slow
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
    assert "different kinds of machine" in result.notes[0]
    assert sweep(lambda ms: lambda: time.sleep(ms / 1e3), {"ms": [20, 2]}, cluster=cluster).best == {"ms": 2}
