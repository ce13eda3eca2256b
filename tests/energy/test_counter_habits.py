"""Counters that are slow to read, tick seldom, late or in batches, stall, or are wrong."""

import ctypes
import time

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.energy import domain_meter
from greenprof.energy.meter import DeviceReader, EnergyMeter
from greenprof.system.device_thread import Pace
from tests.fakes.layers import Draw
from tests.fakes.nvml import NOT_SUPPORTED
from tests.support.basics import by_domain, sleep_profiled


@pytest.mark.parametrize("period", [0.02, 0.093, 0.103, 0.25])
@pytest.mark.parametrize("start_s", [0, 0.37, 1.91, 7.3])
def test_steady_power_is_right_whatever_the_period(period, start_s, nvml, clock):
    card = nvml.add(10, period=period, late=period / 7, batched=0.15, power_status=NOT_SUPPORTED)
    clock.sleep(start_s)
    row = by_domain(gp.benchmark(lambda: nvml.work(card, 200, 0.05), layers=False)).loc["gpu0"]
    assert (row.power_w, row.method) == (pytest.approx(200, rel=0.02), "counter, from tick to tick")
    assert row.uncertainty_j < 0.05 * row.energy_j


def test_timed_calls_never_see_nvml_read_faster_than_every_50_ms(nvml, clock):
    card, seen = nvml.add(10), []
    gp.benchmark(lambda: (nvml.work(card, 200, 0.05), seen.append((clock.time, card.reads))), seconds=3, layers=False)
    (began, before), (ended, after) = seen[0], seen[-1]
    assert 10 < after - before <= (ended - began) / 0.05


@pytest.mark.slow
def test_slow_reads_take_under_one_percent_of_the_work(nvml):
    card = nvml.add(200, read_s=0.004)
    sleep_profiled(0.5)  # the first window looks twice, to see that the counter ticks as expected
    with gp.profile() as run:
        before_s = card.reading_s
        time.sleep(3)
        reading_s = card.reading_s - before_s
    assert 0 < reading_s < 0.01 * run.wall_s
    assert run.energy_j == pytest.approx(200 * run.wall_s, rel=0.25)


@pytest.mark.parametrize("has_instant_power", [0, 1])
@pytest.mark.parametrize("loads", [[(327, 3)], [(327, 4), (200, 4), (327, 4)]])
def test_a_counter_far_below_its_power_is_a_lower_bound(loads, has_instant_power, nvml, clock):
    card = nvml.add(327, counter_scale=0.5, has_instant_power=has_instant_power)
    with gp.profile() as run:
        for load in loads:
            nvml.work(card, *load)
    row, true_j = by_domain(run).loc["gpu0"], sum(watts * seconds for watts, seconds in loads)
    assert (row.energy_j, row.status) == (pytest.approx(true_j / 2, rel=0.05), "partial")
    assert "power readings" in row.reason and row.energy_j + row.uncertainty_j > 0.97 * true_j


@pytest.fixture
def meter_with_biased_samples(clock):
    """An exact counter that ticks every 100 ms, whose power is only ever sampled between the layers."""

    class Meter:
        name, between_w = "meter", 10.0
        power_w, drawn_j, shown_j, at = 10.0, 0.0, 0.0, clock.time

        def follow(self):
            if (tick_at := clock.time // 0.1 * 0.1) > self.at:
                self.shown_j = self.drawn_j + self.power_w * (tick_at - self.at)
            self.drawn_j, self.at = self.drawn_j + self.power_w * (clock.time - self.at), clock.time

        def work(self, _, watts, seconds):
            self.power_w = watts
            clock.sleep(seconds)
            self.power_w = self.between_w

        def joules(self):
            return self.shown_j

        def watts(self):
            return self.between_w

    remove = gp.register_sensor(meter := Meter())
    with clock.follow(meter.follow):
        yield meter
    remove()


@pytest.mark.parametrize(("between_w", "status"), [(10, "measured"), (200, "partial")])
def test_biased_power_samples_never_overrule_a_counter_that_ticks(between_w, status, meter_with_biased_samples):
    meter = meter_with_biased_samples
    meter.between_w = between_w
    with gp.profile() as run:
        for watts in [20, 60, 100] * 50:
            meter.work(None, watts, 0.02)
    assert (run.energy_j, run.energy_status) == (pytest.approx(60 * 3, rel=0.05), status)


def test_biased_power_samples_leave_each_layers_energy_right(meter_with_biased_samples):
    model = nn.Sequential(*(Draw(meter_with_biased_samples, None, watts, 0.01) for watts in (20, 60, 100)))
    result = gp.benchmark(model, torch.ones(1), layer_energy=True)
    assert list(result.layers.energy_per_call_j[1:]) == pytest.approx([0.2, 0.6, 1.0], rel=0.02)
    assert (result.energy_per_call_j, result.energy_status) == (pytest.approx(1.8, rel=0.02), "measured")


@pytest.mark.slow
def test_work_that_holds_the_gil_is_measured_by_the_counter(nvml, nvml_library, monkeypatch):
    monkeypatch.setattr("pynvml.nvmlLib", ctypes.PyDLL(str(nvml_library)))  # so every reading falls between the work
    card = nvml.add(10, is_unaveraged=1, late=0, batched=0)
    nvml.millijoules(card)
    with gp.profile() as run:
        before_j = card.true_j
        for watts in [20, 60, 100] * 300:
            nvml.work_holding_the_gil(card, watts, 0.002)
        true_j = card.true_j - before_j
    assert (run.energy_j, by_domain(run).method["gpu0"]) == (pytest.approx(true_j, rel=0.2), "counter")


def test_biased_power_samples_do_not_replace_a_counter_that_has_a_small_gap(meter_with_biased_samples):
    meter = meter_with_biased_samples
    meter.work(None, 60, 1)
    with gp.profile() as run:
        meter.work(None, 60, 1.5)
        meter.drawn_j = 0  # a reset
        meter.work(None, 60, 1.5)
    assert (run.energy_j, run.energy_status) == (pytest.approx(180, rel=0.15), "partial")


@pytest.mark.parametrize("seconds", [0.5, 1.1, 2, 5])
@pytest.mark.parametrize("has_instant_power", [0, 1])
def test_power_that_lags_a_load_is_no_disagreement(seconds, has_instant_power, nvml, clock):
    card = nvml.add(20, has_instant_power=has_instant_power)
    with gp.profile() as run:
        nvml.work(card, 300, seconds)
    row = by_domain(run).loc["gpu0"]
    assert (row.method, row.status) == ("counter", "measured")
    assert row.energy_j == pytest.approx(300 * seconds, abs=300 * 2.2 * card.period)


@pytest.mark.parametrize("stalls_at", [0.5, 1.13, 2.4])
@pytest.mark.parametrize(("catches_up", "status"), [(False, "partial"), (True, "measured")])
def test_a_stall_is_a_gap_unless_the_counter_makes_up_for_it(stalls_at, catches_up, status, powercap, clock):
    began = clock.time

    def microjoules():
        stalled_s = min(max(0, clock.time - began - stalls_at), 0.6)
        is_over = stalled_s > 0.6 - 1e-6
        return round(50e6 * (clock.time - began - (0 if is_over and catches_up else stalled_s)))

    with powercap.following(microjoules):
        run = sleep_profiled(3)
    assert (run.energy_status, run.energy_j) == (status, pytest.approx(150 if catches_up else 120))


def test_a_stalled_gpu_counter_gives_way_to_its_power(nvml, clock):
    card = nvml.add(200)
    with gp.profile() as run:
        for card.is_stuck, seconds in [(0, 1), (1, 0.6), (0, 1)]:
            nvml.work(card, 200, seconds)
    assert (run.energy_j, by_domain(run).method["gpu0"]) == (pytest.approx(520), "integrated power")


@pytest.mark.parametrize("has_instant_power", [0, 1])
@pytest.mark.parametrize(
    ("idle_w", "before_s", "after_s"), [(600, 1.1, 1.3), (50, 1.5, 0.9), (50, 2.1, 3), (600, 5, 6)]
)
def test_a_stall_between_sparse_readings_is_not_measured(
    before_s, after_s, idle_w, has_instant_power, nvml, clock, monkeypatch
):
    monkeypatch.setattr(Pace, "gap_s", lambda _: 0.7)
    card = nvml.add(idle_w, has_instant_power=has_instant_power, batched=0)
    with gp.profile() as run:
        for card.is_stuck, seconds in [(0, before_s), (1, 0.6), (0, after_s)]:
            nvml.work(card, 600, seconds)
    row = by_domain(run).loc["gpu0"]
    assert (row.status, "stalled" in row.reason) == ("partial", True)
    assert row.energy_j == pytest.approx(600 * (before_s + after_s), abs=600 * 1.5 * card.period)


@pytest.mark.parametrize("stall_s", [0.6, 0.8])
@pytest.mark.parametrize("before_s", [1.7, 1.85, 2.0, 2.1, 2.25, 2.4])
def test_a_stall_is_found_wherever_it_falls_between_sparse_readings(before_s, stall_s, nvml, clock, monkeypatch):
    monkeypatch.setattr(Pace, "gap_s", lambda _: 0.7)
    card = nvml.add(50, has_instant_power=1, batched=0)
    with gp.profile() as run:
        for card.is_stuck, seconds in [(0, before_s), (1, stall_s), (0, 3)]:
            nvml.work(card, 600, seconds)
    row = by_domain(run).loc["gpu0"]
    assert row.status == "partial" or row.method == "integrated power"
    assert row.status == "partial" or abs(row.energy_j - 600 * (before_s + stall_s + 3)) <= row.uncertainty_j


@pytest.mark.parametrize("gap_s", [0.05, 0.7])
@pytest.mark.parametrize("has_instant_power", [0, 1])
@pytest.mark.parametrize("cycle", [[(600, 0.2), (50, 0.8)], [(300, 1.6), (60, 0.4)], [(300, 0.04), (60, 0.01)]])
def test_bursts_and_dips_of_power_are_no_stall(cycle, has_instant_power, gap_s, nvml, clock, monkeypatch):
    monkeypatch.setattr(Pace, "gap_s", lambda _: gap_s)
    card = nvml.add(50, has_instant_power=has_instant_power)
    with gp.profile() as run:
        while clock.time < 1012:
            for load in cycle:
                nvml.work(card, *load)
    assert by_domain(run).status["gpu0"] == "measured"


def test_a_burst_that_sparse_power_readings_miss_leaves_the_counter_trusted(nvml, clock, monkeypatch):
    monkeypatch.setattr(Pace, "gap_s", lambda _: 0.6)
    card = nvml.add(70, has_instant_power=1)
    with gp.profile() as run:
        for watts, seconds in [(70, 0.25), (600, 0.2), (70, 1.7)]:
            nvml.work(card, watts, seconds)
    assert (run.energy_j, by_domain(run).method["gpu0"]) == (pytest.approx(256.5, rel=0.07), "counter")


def test_where_a_long_call_has_its_burst_does_not_decide_a_comparison(nvml, clock):
    card = nvml.add(50)

    def with_burst_at(seconds):
        return lambda: [nvml.work(card, *load) for load in [(50, seconds), (600, 0.15), (50, 0.65 - seconds)]]

    table = gp.compare({str(at): with_burst_at(at) for at in (0, 0.3, 0.65)}, iterations=6, layers=False).table
    assert list(table.energy_per_call_j[:2]) == pytest.approx([122.5] * 2, rel=0.1)  # the third's last burst is cut
    assert not {"more", "less"} & set(table.energy_verdict)


def test_the_uncertainty_covers_a_load_that_ended_just_before_the_block(nvml, clock):
    card = nvml.add(50, batched=0, late=0)
    for _ in range(8):
        nvml.work(card, 600, 0.52)
        row = by_domain(sleep_profiled(0.5)).loc["gpu0"]
        assert abs(row.energy_j - 25) <= row.uncertainty_j


def test_a_counter_that_could_not_be_read_during_the_work_keeps_its_figure(nvml, clock, monkeypatch):
    for method in ("poll", "_wait_s"):  # as when one call holds the GIL throughout
        monkeypatch.setattr(DeviceReader, method, lambda _: None)
    card = nvml.add(70, batched=0)
    with gp.profile() as run:
        nvml.work(card, 400, 3)
    assert (run.energy_j, by_domain(run).method["gpu0"]) == (pytest.approx(1200, rel=0.05), "counter")


def test_a_period_that_one_window_learned_keeps_a_short_one_honest(powercap, clock):
    with powercap.following(lambda: int(clock.time * 2) * 25_000_000):  # 50 W, shown twice a second
        assert sleep_profiled(5.2).energy_j == pytest.approx(260, abs=25)
        assert sleep_profiled(0.4).energy_j is None


@pytest.mark.parametrize(("period_s", "is_measured"), [(0.103, True), (0.7, False)])
def test_a_first_block_with_few_readings_finds_out_how_often_the_counter_ticks(period_s, is_measured, nvml, clock):
    nvml.add(200, period=period_s, batched=0.05 * is_measured, power_status=NOT_SUPPORTED)
    measured = []
    for _ in range(60):
        domain_meter.known_periods_s.clear()
        (meter := EnergyMeter(clock, is_attended=False)).start()
        clock.sleep(0.9)
        meter.close()
        measured.append(meter.use(0.9).energy_j is not None)
    assert set(measured) == {is_measured}
