"""Apple silicon, through a fake of its binding."""

import sys
import types

import pytest

from greenprof.energy.sensors import apple
from greenprof.energy.sensors import registry as energy_sensors
from tests.support.basics import powers, sleep_profiled


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(apple, "_is_apple_silicon", lambda: True)
    monkeypatch.setattr(energy_sensors, "SENSORS", [*energy_sensors.SENSORS[:3], apple.Apple()])


def test_apple_silicon_counts_each_part_once(mac, monkeypatch, clock):
    def reading():
        watts = {"cpu_total_mj": 8, "performance_core_manager_mj": 5, "gpu_mj": 3, "dram_mj": 1}
        fields = {name: int(w * 1000 * clock.time) for name, w in watts.items()}
        return types.SimpleNamespace(**fields, gpu_sram_mj=None, ane_mj=70)  # the Neural Engine is powered down

    monitor = types.SimpleNamespace(get_cumulative_energy=reading)
    monkeypatch.setitem(sys.modules, "zeus_apple_silicon", types.SimpleNamespace(AppleEnergyMonitor=lambda: monitor))
    run = sleep_profiled(1)
    assert powers(run) == pytest.approx({"cpu": 8, "gpu": 3, "dram": 1, "neural-engine": 0}, rel=0.1)
    assert (run.energy_status, run.energy_estimate_j) == ("measured", None)


def test_apple_silicon_without_its_package_gives_the_fix(mac, clock):
    assert list(sleep_profiled(0).energy.fix) == ["Run `pip install zeus-apple-silicon`."]
