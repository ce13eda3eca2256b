"""Energy above idle."""

import pytest

import greenprof as gp


def test_energy_above_idle(nvml, clock):
    card = nvml.add(50)
    result = gp.benchmark(lambda: nvml.work(card, 150, 0.02), idle=True)
    assert (result.idle_w, result.above_idle_j) == pytest.approx((50, 100 * 0.02), rel=0.2)
    with gp.profile(idle=True) as run:
        nvml.work(card, 250, 1)
    assert run.above_idle_j == pytest.approx(200, abs=45)
    assert "Above idle" in repr(run)


def test_idle_without_a_sensor_is_unknown(clock):
    with gp.profile(idle=True) as run:
        pass
    assert (run.idle_w, run.above_idle_j, "above idle is unknown" in run.notes[0]) == (None, None, True)
