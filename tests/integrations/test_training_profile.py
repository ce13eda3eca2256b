"""The figures that both callbacks log, without a framework."""

import pytest

from greenprof.energy import estimate
from greenprof.integrations.callback import TrainingProfile
from greenprof.profiling.instruments import ProfileOptions
from tests.fakes.cuda import FakeGpu, Kernel
from tests.support.basics import MIB, fresh_pages, linux_only, spin


@pytest.fixture
def start(clock):
    profile = TrainingProfile()

    def started(**options):
        profile.start(None, ProfileOptions(**options))
        return profile

    yield started
    profile.finish()


def named(figures):
    return {key.removeprefix("greenprof/"): value for key, value in figures.items()}


def test_step_time_and_power_are_means_since_the_last_log(start, clock, nvml):
    card = nvml.add(100, used_bytes=3 << 30, has_instant_power=1)
    nvml.add(10, used_bytes=1 << 30)
    profile, joules = start(), 0
    for watts, steps_s in [(100, [2, 4]), (300, [5, 5, 2])]:
        card.watts = watts
        for step_s in steps_s:
            nvml.work(card, watts, step_s)
            profile.steps.end_step()
        joules += (watts + 10) * sum(steps_s)
        figures = named(profile.figures_so_far())
        assert figures["step_s"] == pytest.approx(sum(steps_s) / len(steps_s))
        assert figures["power_w"] == pytest.approx(watts + 10, rel=0.03)
        assert figures["energy_j"] == pytest.approx(joules, rel=0.05)
        assert figures["gpu_memory_bytes"] == 3 << 30
    assert "step_s" not in named(profile.figures_so_far())
    assert named(profile.finish())["power_w"] == pytest.approx(joules / 18, rel=0.02)


def test_without_a_sensor_energy_is_logged_only_as_an_estimate(start, clock, monkeypatch):
    monkeypatch.setenv("GREENPROF_CPU_WATTS", "40, 40")
    monkeypatch.setattr(estimate, "usable_cores", estimate.logical_cores)
    profile = start()
    clock.sleep(0.5)
    for figures in map(named, [profile.figures_so_far(), profile.finish()]):
        assert figures.keys().isdisjoint({"energy_j", "carbon_g", "power_w"})
        assert figures["energy_estimate_j"] == pytest.approx(40 * 0.5)
        intensity = profile.run.grid["intensity"]
        assert figures["carbon_estimate_g"] == pytest.approx(figures["energy_estimate_j"] / 3.6e6 * intensity)


def test_a_cpu_with_a_sensor_gets_no_estimate_before_its_first_reading(start, clock, cpu_sensor):
    profile = start()
    spin(0.01)
    clock.sleep(0.01)
    assert named(profile.figures_so_far()).keys() == {"rss_bytes", "peak_rss_bytes"}


def test_with_energy_off_only_time_and_memory_are_logged(start, clock, cpu_sensor):
    profile = start(energy=False)
    clock.sleep(0.5)
    profile.steps.end_step()
    assert named(profile.figures_so_far()).keys() == {"step_s", "rss_bytes", "peak_rss_bytes"}


@linux_only
def test_memory_falls_again_after_a_spike_and_its_peak_does_not(start, clock):
    profile = start()
    first = named(profile.figures_so_far())
    with fresh_pages(40 * MIB):
        with fresh_pages(100 * MIB):
            clock.sleep(1)
        clock.sleep(1)
        later = named(profile.figures_so_far())
    assert later["rss_bytes"] - first["rss_bytes"] == pytest.approx(40 * MIB, abs=15 * MIB)
    assert later["peak_rss_bytes"] - first["rss_bytes"] == pytest.approx(140 * MIB, abs=15 * MIB)


def test_logging_never_waits_for_the_gpu(start, clock, monkeypatch):
    gpu = FakeGpu(clock, monkeypatch)
    model, profile = Kernel(gpu, 1.0), start()
    waits = gpu.waits
    for _ in range(5):
        model(gpu.batch())
        clock.sleep(0.1)
        profile.steps.end_step()
        assert "step_s" in named(profile.figures_so_far())
    assert gpu.waits == waits
    profile.finish()
    assert gpu.waits > waits
