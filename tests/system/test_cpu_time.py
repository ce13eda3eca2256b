"""CPU time, with that of child processes."""

import subprocess
import sys

import psutil
import pytest

import greenprof as gp
from tests.support.basics import MIB, spin

BUSY_CHILD = "import time\nwhile time.process_time() < 0.4: pass\n"


def test_cpu_time_is_the_work_done():
    with gp.profile() as run:
        spin(0.3)
    assert run.cpu_s == pytest.approx(0.3, abs=0.05)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps no totals for ended children")
def test_cpu_time_includes_a_child_that_has_ended():
    with gp.profile() as run:
        subprocess.run([sys.executable, "-c", BUSY_CHILD], check=True)
    assert run.children_cpu_s == pytest.approx(0.4, abs=0.1)
    assert run.cpu_s >= run.children_cpu_s


def test_a_child_that_lives_on_has_its_time_counted_and_its_memory_shown_apart():
    script = BUSY_CHILD + f"held = b'x' * {100 * MIB}\nprint(flush=True)\ninput()"
    with gp.profile() as run:
        child = subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        child.stdout.readline()
    used = sum(psutil.Process(child.pid).cpu_times()[:2])
    child.communicate(b"\n")
    assert run.children_cpu_s == pytest.approx(used, abs=0.05)
    assert run.children_peak_rss_bytes >= 100 * MIB
    assert run.peak_rss_delta_bytes < 20 * MIB
