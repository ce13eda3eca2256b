"""`benchmark`. Where times matter, the work sleeps on a simulated clock."""

import itertools
import types

import numpy as np
import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.analysis import latency
from tests.support.basics import MIB, by_domain, linux_only
from tests.support.simulated_work import WorkClock


def test_statistics_are_those_of_the_samples_and_the_first_call_is_apart(clock):
    delays = itertools.chain([0.2], itertools.cycle([0.001, 0.002, 0.004]))
    result = gp.benchmark(lambda: clock.sleep(next(delays)), warmup=3, iterations=30, items=8)
    times = result.samples.latency_s
    assert (len(times), result.calls, result.warmup_calls) == (30, 30, 3)
    assert (result.first_call_s, result.median_s) == pytest.approx((0.2, 0.002))
    assert [result.median_s, result.p90_s, result.p95_s, result.p99_s] == pytest.approx(
        np.percentile(times, [50, 90, 95, 99])
    )
    assert (result.mean_s, result.std_s, result.items_per_s) == pytest.approx(
        (times.mean(), times.std(), 8 / times.mean())
    )
    # Tables of the sign test give the 10th and 21st of 30.
    assert (result.median_low_s, result.median_high_s) == (sorted(times)[9], sorted(times)[20])


def test_warm_up_lasts_until_times_settle(clock):
    delays = itertools.chain((0.04 * 0.8**n for n in range(12)), itertools.repeat(0.002))
    assert gp.benchmark(lambda: clock.sleep(next(delays)), iterations=5).warmup_calls > 12


def test_very_fast_calls_are_batched():
    result = gp.benchmark(lambda: None, seconds=0.1)
    assert result.samples.calls.min() > 10
    assert result.calls == result.samples.calls.sum()


def test_noise_and_drift_are_warnings():
    assert latency.warnings([1.0, 1.01] * 30) == []
    assert [note.code for note in latency.warnings([1.0, 2.0] * 30)] == ["noisy_times"]
    assert [note.code for note in latency.warnings([1 + n / 300 for n in range(60)])] == ["drifting_times"]


def test_energy_comes_from_the_timed_calls_alone(powercap, clock):
    zone, joules = powercap.zone("intel-rapl:0", "package-0"), itertools.chain([9] * 10, itertools.repeat(2))
    result = gp.benchmark(lambda: (clock.sleep(0.002), zone.add(next(joules))), warmup=10, iterations=50, items=4)
    assert (result.energy_per_call_j, result.energy_per_item_j) == pytest.approx((2, 0.5))
    assert result.energy_delay_js == pytest.approx(2 * result.mean_s)


def test_a_slow_sensor_gets_a_long_window_and_an_idle_gpu_is_pointed_out(nvml, powercap, clock):
    clock.tick_s = 0.001
    nvml.add(watts=200)
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}):
        result = gp.benchmark(nn.Linear(8, 8), torch.ones(1, 8))
    assert by_domain(result).power_w.to_dict() == pytest.approx({"package-0": 50, "gpu0": 200}, rel=0.01)
    assert result.gpus.power_w[0] == by_domain(result).power_w["gpu0"]
    assert any("gpu0 was not used" in note for note in result.notes)


def test_too_few_iterations_give_no_joules(nvml):
    nvml.add(watts=200)
    result = gp.benchmark(lambda: None, iterations=3)
    assert result.energy_per_call_j is None
    assert "more iterations" in result.summary.note["energy_per_call_j"]


@linux_only
def test_memory_that_the_allocator_kept_from_warm_up_still_shows():
    result = gp.benchmark(lambda: [bytearray(b"x" * 60_000) for _ in range(1000)], iterations=3)
    assert result.peak_rss_delta_bytes == pytest.approx(60e6, abs=8 * MIB)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (3, {}, "cannot run"),
        (int, {"iterations": 0}, "iterations"),
        (int, {"seconds": -1}, "seconds"),
        (nn.ReLU(), {"device": "nowhere"}, "cannot use the device"),
        ("missing.onnx", {}, "Cannot read"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(gp.GreenprofError, match=message):
        gp.benchmark(model, **options)


def test_timing_waits_for_spinning_threads_to_rest(monkeypatch):
    """On a clock of its own, since a busy machine may give a real thread no core to spin on."""
    clock, overlaps = WorkClock(), []
    rests_at = clock.now() + 0.1
    times = {"perf_counter": clock.now, "sleep": clock.sleep, "process_time": lambda: min(clock.now(), rests_at)}
    monkeypatch.setattr("greenprof.benchmarking.rounds.time", types.SimpleNamespace(**times))
    gp.benchmark(lambda: overlaps.append(clock.now() < rests_at), iterations=3)
    assert not any(overlaps)
