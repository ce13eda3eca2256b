"""Energy that is shared with other processes, and among layers."""

import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.system.cpu_time import CpuTime
from tests.fakes.layers import Sleep
from tests.support.basics import by_domain, linux_only, run_python, sleep_profiled, spin

X = torch.ones(4, 4)


def test_a_run_shares_its_total_out_by_time(powercap):
    zone = powercap.zone("intel-rapl:0", "package-0")
    with gp.profile() as run:
        nn.Sequential(Sleep(0.05), Sleep(0.1))(X)
        zone.add(12)
        time.sleep(0.05)
    assert list(run.layers.attributed_energy_j) == pytest.approx(list(12 * run.layers.self_s / run.wall_s))
    with gp.profile(energy=False) as unread:
        nn.ReLU()(X)
    assert unread.layers.attributed_energy_j.isna().all()


def test_a_busy_neighbour_lowers_the_share_and_is_warned_of(powercap):
    # Its parent exits, so that it is no descendant of this process.
    source = "import os, time\nif not os.fork():\n end = time.time() + 2\n while time.time() < end: pass"
    subprocess.run([sys.executable, "-c", source], check=True)
    zone = powercap.zone("intel-rapl:0", "package-0")
    with gp.profile() as run:
        spin(0.3)
        zone.add(5)
        time.sleep(0.7)
    assert 0 < run.cpu_share < 0.6
    assert "Other processes" in run.notes[0]
    assert (run.energy_j, run.process_energy_j) == pytest.approx((5, 5 * run.cpu_share))


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"process": os.getpid(), "throttles": 0x1}, None),  # 0x1 only says that it is idle
        ({"process": os.getppid()}, "Other processes were on gpu0"),
        ({"throttles": 0x4 | 0x40}, "throttling (heat, power cap)"),
    ],
)
def test_a_shared_or_throttled_gpu_is_warned_of(nvml, settings, warning):
    nvml.add(100, **settings)
    with gp.profile() as run:
        pass
    assert [warning in note for note in run.notes] == [True] * bool(warning)


def test_our_own_process_under_a_sandboxs_id_is_no_other(nvml, clock):
    nvml.add(100, process=1)
    run = sleep_profiled(1)
    assert (run.notes, run.process_energy_j) == ([], run.energy_j)


@pytest.mark.parametrize(
    ("settings", "gpu_share"),
    [
        ({"process": os.getpid(), "percent": 90}, 1),
        ({"process": os.getpid(), "second_process": os.getppid(), "percents": (20, 60)}, 0.25),
        ({"process": os.getppid(), "percent": 90}, 0),
        ({}, 0),
        ({"process": os.getpid(), "second_process": os.getppid()}, None),
        ({"percent": 90}, None),
    ],
)
def test_the_process_gets_its_share_of_each_device(nvml, powercap, monkeypatch, settings, gpu_share, clock):
    nvml.add(100, **settings)
    monkeypatch.setattr(CpuTime, "share", lambda _: 0.4)
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}):
        run = sleep_profiled(2)
    summary = run.summary.loc["process_energy_j"]
    if gpu_share is None:
        assert (run.process_energy_j, "gpu0" in summary.note) == (None, True)
    else:
        assert run.process_energy_j == pytest.approx(0.4 * 100 + gpu_share * by_domain(run).energy_j["gpu0"])
        assert summary.source == "attributed"


@linux_only
@pytest.mark.slow
def test_starved_work_is_warned_of_without_a_sensor():
    printed = run_python("""
        import os, time, greenprof as gp
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        profiler = gp.profile()
        if not os.fork():  # its children outlive it, so that they are no descendants of this process
            if not os.fork():
                os.fork()
                end = time.time() + 4
                while time.time() < end:
                    pass
            os._exit(0)
        os.wait()
        with profiler as run:
            end = time.time() + 1
            while time.time() < end:
                pass
        print(run.energy_j, run.process_energy_j, run.notes)
    """)
    assert printed.startswith("None None") and "waited for a free core" in printed
