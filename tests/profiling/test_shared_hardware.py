"""Energy that is shared with other processes, and among layers."""

import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import greenprof as gp
from tests.fakes.layers import Sleep
from tests.support.basics import spin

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
