"""Users' own sensors, and sensors that fail."""

import threading
import time
import types

import pytest

import greenprof as gp
from tests.support.basics import by_domain, sleep_profiled


@pytest.fixture
def register():
    removers = []
    yield lambda **members: removers.append(gp.register_sensor(types.SimpleNamespace(**{"name": "wall"} | members)))
    for remove in removers:
        remove()


@pytest.mark.parametrize(("covers", "watts"), [("machine", 300), ("extra", 400)])
def test_a_wall_meter_is_the_total_and_an_extra_device_adds_to_it(covers, watts, register, powercap, clock):
    register(watts=lambda: 300, covers=covers)
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 100}):
        run = sleep_profiled(1)
    assert (run.energy_j, run.energy_status) == (pytest.approx(watts * run.wall_s, rel=0.1), "measured")


@pytest.mark.slow
def test_a_slow_meter_does_not_lengthen_the_others_window(register):
    register(watts=lambda: time.sleep(0.5) or 10, covers="extra")
    register(name="prompt", joules=lambda: 100 * time.monotonic(), covers="extra")
    run = sleep_profiled(0.6)
    assert by_domain(run).power_w["prompt"] == pytest.approx(100, rel=0.25)


@pytest.mark.parametrize("members", [{}, {"watts": 3}, {"watts": float, "covers": "gpu"}, {"watts": float, "name": 1}])
def test_what_is_no_sensor_is_refused(members, register):
    with pytest.raises(gp.GreenprofError, match="sensor"):
        register(**members)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda: open("/no/such/meter"), "FileNotFoundError"),  # noqa: SIM115
        (lambda: 1.0, "stepped back"),
        (lambda: float("nan"), "nonsense"),
        (lambda: "many", "ValueError"),
        (lambda: 1e15, "jumped"),
    ],
    ids=["vanishes", "resets", "nan", "text", "jumps"],
)
def test_a_failing_sensor_spoils_its_own_figure_only(fault, reason, register, powercap, clock):
    zone, broken = powercap.zone("intel-rapl:0", "package-0"), threading.Event()
    register(joules=lambda: fault() if broken.is_set() else 100 * clock.time)
    with gp.profile() as run:
        clock.sleep(0.4)
        broken.set()
        clock.sleep(0.3)
        zone.add(7)
    wall = by_domain(run).loc["wall"]
    assert (run.energy_j, run.energy_status, wall.status, wall.counted) == (7, "partial", "partial", False)
    assert reason in wall.reason


@pytest.mark.slow
def test_a_sensor_that_hangs_spoils_its_own_figure_only(register, powercap):
    zone, broken, release = powercap.zone("intel-rapl:0", "package-0"), threading.Event(), threading.Event()
    register(joules=lambda: release.wait() if broken.is_set() else 100 * time.monotonic())
    try:
        with gp.profile() as run:
            time.sleep(0.6)
            broken.set()
            zone.add(7)
    finally:
        release.set()
    wall = by_domain(run).loc["wall"]
    assert (run.energy_j, run.energy_status, wall.status, "hung" in wall.reason) == (7, "partial", "partial", True)
