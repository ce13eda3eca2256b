"""Apple silicon, through a fake of its binding."""

import sys
import time
import types

import pytest

import greenprof as gp
from greenprof._util import clocks
from greenprof.energy.meter import DeviceReader
from greenprof.energy.sensors import apple
from greenprof.energy.sensors import registry as energy_sensors
from tests.support.basics import powers, sleep_profiled, spin

WATTS = {"cpu_total_mj": 14, "performance_core_manager_mj": 5, "gpu_mj": 5, "dram_mj": 1}


class Monitor:
    """A reading takes `read_s` with the GIL held, and the counters move once in `period_s`."""

    period_s, read_s, reads = 0.001, 0, 0

    def get_cumulative_energy(self):
        self.reads += 1
        spin(self.read_s)
        shown_s = clocks.current.now() // self.period_s * self.period_s
        fields = {name: int(watts * 1000 * shown_s) for name, watts in WATTS.items()}
        return types.SimpleNamespace(**fields, gpu_sram_mj=None, ane_mj=70)  # the Neural Engine is powered down


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(apple, "_is_apple_silicon", lambda: True)
    monkeypatch.setattr(apple, "_is_virtual", lambda: False)
    monkeypatch.setattr(energy_sensors, "SENSORS", [*energy_sensors.SENSORS[:3], apple.Apple()])


@pytest.fixture
def monitor(mac, monkeypatch):
    fake = Monitor()
    monkeypatch.setitem(sys.modules, "zeus_apple_silicon", types.SimpleNamespace(AppleEnergyMonitor=lambda: fake))
    return fake


def test_apple_silicon_counts_each_part_once(monitor, clock):
    run = sleep_profiled(1)
    assert powers(run) == pytest.approx({"cpu": 14, "gpu": 5, "dram": 1, "neural-engine": 0}, rel=0.1)
    assert (run.energy_status, run.energy_estimate_j) == ("measured", None)


@pytest.mark.parametrize("seconds", [0.35, 1.1, 1.8, 3, 4.4])
def test_counters_that_update_seldom_give_a_short_block_no_figure(seconds, monitor, clock):
    monitor.period_s = 2.1
    assert [sleep_profiled(seconds).energy_j for _ in range(7)] == [None] * 7


def test_counters_that_update_seldom_still_measure_long_and_repeated_work(monitor, clock):
    monitor.period_s = 2.1
    run = sleep_profiled(20)
    assert run.energy_status == "measured"
    assert abs(run.energy_j - 20 * 20) <= run.energy.uncertainty_j.sum() < 50
    assert gp.benchmark(lambda: clock.sleep(0.25)).energy_per_call_j == pytest.approx(20 * 0.25, rel=0.02)


@pytest.mark.parametrize(("period_s", "energy_j"), [(0.001, pytest.approx(20 * 3, rel=0.01)), (2.1, None)])
def test_work_that_keeps_the_counters_from_being_read_gets_a_figure_only_from_quick_ones(
    period_s, energy_j, monitor, clock, monkeypatch
):
    monitor.period_s = period_s
    monkeypatch.setattr(DeviceReader, "poll", lambda _: None)
    assert sleep_profiled(3).energy_j == energy_j


def test_a_cpu_counter_that_stands_still_does_not_cost_the_gpu_its_figure(monitor, clock, monkeypatch):
    monkeypatch.setitem(WATTS, "cpu_total_mj", 0)
    run = sleep_profiled(10)
    assert (powers(run), run.energy_status) == (pytest.approx({"gpu": 5, "dram": 1}, rel=0.01), "partial")


@pytest.mark.slow
def test_all_parts_share_a_reading_and_timed_calls_see_few(monitor):
    monitor.read_s, seen = 0.002, []
    gp.benchmark(lambda: (time.sleep(0.03), seen.append((time.perf_counter(), monitor.reads))), seconds=3, warmup=0)
    (began, before), (ended, after) = seen[2], seen[-30]
    assert (after - before - 1) * monitor.read_s < 0.01 * (ended - began)


def test_a_virtual_mac_never_opens_the_binding(monitor, monkeypatch, clock):
    monkeypatch.setattr(apple, "_is_virtual", lambda: True)
    run = sleep_profiled(1)
    assert (monitor.reads, "virtual machine" in run.energy.reason[0], run.energy_estimate_j > 0) == (0, True, True)


def test_apple_silicon_without_its_package_gives_the_fix(mac, clock):
    assert list(sleep_profiled(0).energy.fix) == [
        "Run `pip install zeus-apple-silicon`. On Python 3.14, that needs a C++ compiler."
    ]
